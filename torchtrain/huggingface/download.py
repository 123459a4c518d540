"""A model from the hub, into its client's own cache. Ranks may call this at once: the client locks each file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchtrain.errors import UserError, import_extra
from torchtrain.huggingface.config import CONFIG, GENERATION_CONFIG, read_config
from torchtrain.huggingface.tokenizer import MODEL, SETTINGS
from torchtrain.huggingface.weights import INDEX, SINGLE, no_safetensors, weight_files

_TOKENIZER_FILES = [MODEL, SETTINGS, "tokenizer.model", "special_tokens_map.json", "chat_template.jinja"]
SMALL_FILES = [CONFIG, GENERATION_CONFIG, INDEX, *_TOKENIZER_FILES]  # all of a model's folder but its weights


def download_model(name: str, *, weights: bool) -> Path:
    """The folder of `owner/name[@revision]`, with its settings and tokenizer, and with its `weights` if asked."""
    client = import_extra("huggingface_hub", "hf", f"{name}, which is not a folder here,")
    from huggingface_hub.utils import disable_progress_bars

    repo, _, revision = re.sub(r"^(hf://|https://huggingface\.co/)", "", name).rstrip("/").partition("@")
    with _explained(name, repo), disable_progress_bars():  # its bar would show even when all is cached
        folder = Path(client.snapshot_download(repo, revision=revision or None, allow_patterns=SMALL_FILES))
    if not (folder / CONFIG).exists():
        raise UserError(f"{name}, or offline its cached copy, has no {CONFIG}. Name a model in transformers' format.")
    read_config(folder)  # another architecture is refused before its gigabytes are fetched
    for file in weight_files(folder) if weights else []:
        with _explained(name, repo, file):
            client.hf_hub_download(repo, file, revision=folder.name)  # a snapshot's folder is named for its commit
    return folder


@contextmanager
def _explained(name: str, repo: str, file: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors have no base in common with those of its HTTP library
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        status = next((response.status_code for response in responses if response is not None), None)
        if status == 404 and file == SINGLE:
            raise no_safetensors(name) from None
        if status in (401, 403, 404):
            reason = (
                f"the hub answered {status}. Check the name. For a gated or private model, ask for access at "
                f"https://huggingface.co/{repo}, then set HF_TOKEN or run hf auth login"
            )
        else:
            reason = (
                f"it could not be fetched from the hub: {(str(error) or repr(error)).splitlines()[0].rstrip('.')}. "
                f"Try again, or run hf download {repo} --local-dir FOLDER where there is a network, and name FOLDER"
            )
        raise UserError(f"{name} is not a folder here, and {reason}.") from None
