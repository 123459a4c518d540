"""A model from the hub, into its client's own cache. Processes may call this at once: the client locks each file."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from torchtrain.errors import UserError
from torchtrain.hub import Address, answer_in
from torchtrain.pretrained.backend_choice import read_shape
from torchtrain.pretrained.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    INDEX,
    SMALL_FILES,
    WEIGHTS,
    has_weights,
)
from torchtrain.pretrained.weight_files import no_safetensors, weight_files


class _NoBar(tqdm):
    """The client's bars would show even when all is cached."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def cached_folder(name: str) -> Path | None:
    """Where the client's cache has a hub model's config, found with no network."""
    with suppress(UserError, ValueError):  # no client, or a name that the hub would not take
        address = Address(name)
        for file in (CONFIG, ADAPTER_CONFIG):
            found = address.client.try_to_load_from_cache(address.repo, file, revision=_revision(address))
            if isinstance(found, str):
                return Path(found).parent
    return None


def _revision(address: Address) -> str | None:
    """A model has no path, so what looks like one is the rest of a branch's name."""
    return "/".join(filter(None, [address.revision, address.path])) or None


def download_model(name: str, *, weights: bool) -> Path:
    """The folder of `owner/name[@revision]` or of a page's address: settings, tokenizer and, if asked, `weights`."""
    address = Address(name)
    client, repo = address.client, address.repo
    with address.explained():
        small = client.snapshot_download(
            repo, revision=_revision(address), allow_patterns=[*SMALL_FILES, ADAPTER_CONFIG], tqdm_class=_NoBar
        )
    folder = Path(small)
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    if not ((folder / CONFIG).exists() or is_adapter):
        raise UserError(f"{name}, or offline its cached copy, has no {CONFIG}. Name a model in transformers' format.")
    if weights and not is_adapter:
        read_shape(folder)  # another architecture is refused before its gigabytes are fetched

    def fetch(file: str) -> bool:
        """Whether the repository has it."""
        with address.explained():
            try:
                client.hf_hub_download(repo, file, revision=folder.name)  # a snapshot's folder is named for its commit
            except Exception as error:
                if answer_in(error)[0] != 404:
                    raise
                return False
        return True

    if weights and is_adapter:
        if not (folder / ADAPTER_WEIGHTS).exists():
            fetch(ADAPTER_WEIGHTS)
        if not ((folder / CONFIG).exists() and (has_weights(folder) or fetch(WEIGHTS))):  # no model lies beside it
            return folder
    # The single file comes first, as in transformers: an upload leaves an earlier one's index and shards beside it.
    if weights and not all((folder / file).exists() for file in weight_files(folder)) and not fetch(WEIGHTS):
        if not (folder / INDEX).exists():
            raise no_safetensors(name)
        for file in weight_files(folder):
            if not fetch(file):
                raise UserError(f"{name} lacks {file}, which its {INDEX} lists. Name another revision.")
    return folder
