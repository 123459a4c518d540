"""A tokenizer from a file, a folder or a Hugging Face name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchtrain.datasets import hub_files as hub
from torchtrain.datasets.readers.faults import LFS_POINTER
from torchtrain.datasets.tokenizer.base import Tokenizer
from torchtrain.datasets.tokenizer.hugging_face import HuggingFaceTokenizer
from torchtrain.datasets.tokenizer.sentencepiece import SentencePieceTokenizer
from torchtrain.datasets.tokenizer.settings import SETTINGS_FILES, read_settings, warn_of_missing_tokens
from torchtrain.errors import UserError

_MODELS = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_MOST_BYTES = 1 << 28  # in case the path is that of a model's weights
_MEND = "Set tokenizer.path to a SentencePiece .model, a tokenizer.json, a folder with either, or a model's hub name."


def load_tokenizer(path: str | Path) -> Tokenizer:
    """A SentencePiece model or a tokenizer.json, by its path, its folder or a hub name. Raises UserError."""
    place = Path(path).expanduser()
    if hub.is_hub_name(str(path)):
        place = hub.download_tokenizer(str(path), _MODELS, SETTINGS_FILES)
    try:
        if place.is_dir():
            models = [place / name for name in _MODELS if (place / name).exists()] or list(place.glob("*.model"))[:2]
            if not models or (len(models) > 1 and models[0].name not in _MODELS):
                raise UserError(f"{path} has no {' or '.join(_MODELS[:2])}. {_MEND}")
            place = models[0]
        with place.open("rb") as file:
            model = file.read(_MOST_BYTES)
        # Settings in the folder belong to the tokenizer that has a standard name, not to any file that lies there.
        beside = [place.with_name(name) for name in SETTINGS_FILES if place.name in _MODELS]
        files = {file.name: file.read_bytes() for file in beside if file.exists()}
    except OSError as error:
        raise UserError(f"cannot read the tokenizer {error.filename or path}: {error.strerror}. {_MEND}") from None
    if model.startswith(LFS_POINTER):
        raise UserError(f"{place} is a Git LFS pointer, not a tokenizer. Run git lfs pull, or change tokenizer.path.")
    settings = read_settings(files, place.parent)
    tokenizer = _construct(place, model, files, settings.config)
    warn_of_missing_tokens(tokenizer, settings, place)
    return tokenizer


def _construct(place: Path, model: bytes, files: dict[str, bytes], config: Mapping[str, Any]) -> Tokenizer:
    try:
        if place.suffix.lower() == ".json":
            return HuggingFaceTokenizer(files | {"tokenizer.json": model}, config)
        return SentencePieceTokenizer(files | {"tokenizer.model": model}, config)
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        if model.startswith(b"IQ== 0"):
            raise UserError(f"{place} is a tiktoken file. Set tokenizer.path to the model's tokenizer.json.") from None
        detail = f" ({error})" if place.suffix.lower() == ".json" else ""
        raise UserError(f"{place} is not a tokenizer, or is damaged{detail}. {_MEND}") from None
