"""The names of the files in a model's folder, and reading and writing those that are JSON."""

import json
from pathlib import Path
from typing import Any

from torchtrain.datasets.tokenizer.settings import MORE_TEMPLATES
from torchtrain.errors import UserError

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER, SENTENCEPIECE, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer.model", "tokenizer_config.json"
SPECIAL_TOKENS, ADDED_TOKENS, CHAT_TEMPLATE = "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"
TOKENIZER_CODE = "tokenization_as_written.py"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MERGED_INTO = "adapters_merged_into"  # a key of ours in config.json

_TOKENIZER_FILES = [TOKENIZER, SENTENCEPIECE, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, CHAT_TEMPLATE]
PROCESSOR_TEMPLATE = "chat_template.json"
PROCESSOR_FILES = [PROCESSOR_TEMPLATE, *(f"{kind}processor_config.json" for kind in ("", "pre", "video_pre"))]
# All but the weights.
SMALL_FILES = [CONFIG, GENERATION_CONFIG, INDEX, *_TOKENIZER_FILES, f"{MORE_TEMPLATES}/*.jinja", *PROCESSOR_FILES]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # given bytes, it finds the encoding and drops a byte-order mark
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Fix it, or copy the model again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Fix it, or copy the model again.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def has_weights(folder: Path) -> bool:
    return (folder / WEIGHTS).exists() or (folder / INDEX).exists()


def is_by_transformers(folder: Path) -> bool:
    """transformers states its version in each config.json that it writes, and no export does."""
    return (folder / CONFIG).exists() and b'"transformers_version"' in (folder / CONFIG).read_bytes()


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
