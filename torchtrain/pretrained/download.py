"""A model from the hub, into its client's own cache. Processes may call this at once: the client locks each file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tqdm import tqdm

from torchtrain.datasets.hub_files import answer_in
from torchtrain.errors import UserError, import_extra
from torchtrain.pretrained.config_json import read_config
from torchtrain.pretrained.folder import CONFIG, INDEX, SMALL_FILES, WEIGHTS
from torchtrain.pretrained.weight_files import no_safetensors, weight_files


class _NoBar(tqdm):
    """The client's bars would show even when all is cached."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def download_model(name: str, *, weights: bool) -> Path:
    """The folder of `owner/name[@revision]` or of a page's address: settings, tokenizer and, if asked, `weights`."""
    client = import_extra("huggingface_hub", "hf", f"{name}, which is not a folder here,")
    address = re.sub(r"^(hf://|https://huggingface\.co/)", "", name).rstrip("/")
    repo, _, revision = re.sub(r"^([^/@]+/[^/@]+)/tree/", r"\1@", unquote(address)).partition("@")
    with _explained(name, repo):
        small = client.snapshot_download(repo, revision=revision or None, allow_patterns=SMALL_FILES, tqdm_class=_NoBar)
    if not ((folder := Path(small)) / CONFIG).exists():
        raise UserError(f"{name}, or offline its cached copy, has no {CONFIG}. Name a model in transformers' format.")
    read_config(folder)  # another architecture is refused before its gigabytes are fetched

    def fetch(file: str) -> bool:
        """Whether the repository has it."""
        with _explained(name, repo):
            try:
                client.hf_hub_download(repo, file, revision=folder.name)  # a snapshot's folder is named for its commit
            except Exception as error:
                if answer_in(error)[0] != 404:
                    raise
                return False
        return True

    # The single file comes first, as in transformers: an upload leaves an earlier one's index and shards beside it.
    if weights and not all((folder / file).exists() for file in weight_files(folder)) and not fetch(WEIGHTS):
        if not (folder / INDEX).exists():
            raise no_safetensors(name)
        for file in weight_files(folder):
            if not fetch(file):
                raise UserError(f"{name} lacks {file}, which its {INDEX} lists. Name another revision.")
    return folder


@contextmanager
def _explained(name: str, repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors have no base in common with those of its HTTP library
        status, said = answer_in(error)
        reason = f"the hub answered {status}" if status else "it could not be fetched from the hub"
        if said := said.strip().partition("\n")[0].rstrip("."):
            reason += f": {said}"
        if status in (401, 403, 404):
            mend = (
                "Check the name and revision. For a gated or private model, ask for access at "
                f"https://huggingface.co/{repo}, then set HF_TOKEN or run hf auth login"
            )
        else:
            mend = f"Try again, or run hf download {repo} --local-dir FOLDER where there is a network, and name FOLDER"
        raise UserError(f"{name} is not a folder here, and {reason}. {mend}.") from None
