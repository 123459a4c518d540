"""Data sets and tokenizers from the Hugging Face hub, downloaded into its client's own cache."""

import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from torchtrain.datasets.cache import Cache, key_of, recall, remembered
from torchtrain.datasets.files.names import format_of, is_beside_data
from torchtrain.datasets.files.splits import converted_subsets, files_of_split, matching
from torchtrain.errors import UserError, import_extra
from torchtrain.files import replace_text

logger = logging.getLogger(__name__)

_ALIASES = {"alpaca": "tatsu-lab/alpaca", "c4": "hf://datasets/allenai/c4/en/c4-{split}.*"}
_PARQUET_BRANCH = "refs/convert/parquet"
_REVISION = r"refs/(?:convert/[\w.-]+|pr/\d+)|[^/]+"  # a slash in any other is written %2F
_NAME = re.compile(rf"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>{_REVISION}))?(/(?P<files>.+))?", re.ASCII)
_PREFIX = re.compile(r"^(hf://|https://huggingface\.co/)(datasets/)?")
_PAGE = re.compile(r"([^/]+/[^/]+)/(?:tree|blob|resolve)/([^/?]+)([^?]*).*")  # as copied from a browser


def is_hub_name(name: str, *, data_set: bool = False) -> bool:
    """A mistyped path should be reported as one, and not be sent to the hub."""
    if _PREFIX.match(name):
        return True
    if os.path.exists(name):
        return False
    if data_set and name in _ALIASES:
        return True
    match = _NAME.fullmatch(name)
    is_file = format_of(name) or name.lower().endswith((".model", ".md"))
    return bool(match and not match["files"] and not is_file and not os.path.isdir(name.split("/")[0]))


def download_tokenizer(name: str, models: Sequence[str], settings: Sequence[str]) -> Path:
    """The file of the first of `models` that the repository has, with its `settings` beside it."""
    client = _client(name)
    repo, revision, path = _parse(name, "tokenizer.path")
    folder = f"{path}/" if path else ""

    def fetch(file: str, revision: str | None) -> str | None:
        try:
            return client.hf_hub_download(repo, folder + file, revision=revision)
        except client.errors.EntryNotFoundError as error:
            # A failed connection must not pass for a file that is not there, or a chat template would go missing.
            is_absent = answer_in(error)[0] == 404 or client.constants.HF_HUB_OFFLINE
            if not is_absent and not client.try_to_load_from_cache(repo, folder + file, revision=revision):
                raise
            return None

    with _explained("tokenizer.path", name):
        model = next((Path(found) for file in models if (found := fetch(file, revision))), None)
        if model is not None:
            # Each commit has a folder of its own, so settings from a newer one would not lie beside the model.
            commit = model.parents[folder.count("/")].name
            for file in settings:
                if not client.try_to_load_from_cache(repo, folder + file, revision=commit):  # nor known to be absent
                    fetch(file, commit)
            return model
    raise UserError(f"tokenizer.path = {name!r}: the repository, or offline its cached copy, has no {models[0]}.")


def download_data_set(name: str, key: str, max_files: int | None, cache: Cache) -> list[str]:
    """The files' paths here. `key` named the data set; any but data.dataset takes its validation split."""
    client = _client(name)
    repo, commit, files = _listing(name, key, cache)
    wanted = files[:max_files]
    hint = "; data.max_files takes fewer" if len(wanted) > 16 else ""
    logger.info("%s: taking %d of %d files from the hub%s", name, len(wanted), len(files), hint)

    def fetch(i: int) -> tuple[int, str]:
        return i, client.hf_hub_download(repo, wanted[i], repo_type="dataset", revision=commit)

    with _explained(key, name), ThreadPoolExecutor(4) as pool:
        return [path for _, path in sorted(pool.map(fetch, cache.staggered(len(wanted))))]


def _listing(name: str, key: str, cache: Cache) -> tuple[str, str, list[str]]:
    """The repository, its commit and the files to take. One rank lists a commit, once; the last serves offline."""
    api = _client(name).HfApi()
    split = "train" if key == "data.dataset" else "validation"
    repo, revision, pattern = _parse(_ALIASES.get(name, name).replace("{split}", split), key)
    latest = cache.root / "hub" / f"{key_of(repo, revision, pattern, split)}.json"

    def choose(info: Any) -> list[str]:
        # `info.siblings` would save these requests, but the hub cuts that list short for a large repository.
        folder = re.split(r"[*?\[]", pattern or "")[0].rpartition("/")[0]
        with _explained(key, name):
            tree = api.list_repo_tree(repo, folder or None, recursive=True, revision=info.sha, repo_type="dataset")
            files = sorted(entry.path for entry in tree if hasattr(entry, "size") and not is_beside_data(entry.path))
        if pattern is None:
            card = info.card_data.to_dict() if info.card_data else {}
            subsets = converted_subsets(files) if revision == _PARQUET_BRANCH else card.get("configs") or []
            return files_of_split(files, subsets, split, repo + f"@{revision}" * bool(revision), key)
        if not (chosen := matching(files, [pattern, f"{pattern}/**"])):
            raise UserError(f"{key} = {name!r} matches no file. {repo} has {', '.join(files[:5]) or 'none'}, ...")
        return chosen

    known = recall(latest)
    try:
        info = api.dataset_info(repo, revision=revision, timeout=60)
    except Exception as error:
        if known is None:
            raise _failed(key, name, error) from None
        logger.warning("The hub did not list %s (%s), so its last known version is used", repo, type(error).__name__)
    else:
        if known is None or known["commit"] != info.sha:
            files = remembered(latest.with_suffix(f".{info.sha}.json"), lambda: choose(info))
            known = {"commit": info.sha, "files": files}
            replace_text(latest, json.dumps(known))
    return repo, known["commit"], known["files"]


def _client(name: str) -> Any:
    return import_extra("huggingface_hub", "hf", f"{name}, which is not a file or folder here,")


def _parse(name: str, key: str) -> tuple[str, str | None, str | None]:
    """The repository, the revision and the path within it."""
    rest = _PREFIX.sub("", name)
    if name.startswith("https:") and (page := _PAGE.fullmatch(rest)):
        rest = f"{page[1]}@{page[2]}{unquote(page[3])}"
    if not (match := _NAME.fullmatch(rest.rstrip("/"))):
        raise UserError(f"{key} = {name!r} should read owner/name or hf://datasets/owner/name[@revision][/glob].")
    return match["repo"], match["revision"] and unquote(match["revision"]), match["files"]


@contextmanager
def _explained(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors have no base in common with those of its HTTP library
        raise _failed(key, name, error) from None


def _failed(key: str, name: str, error: Exception) -> UserError:
    if (status := answer_in(error)[0]) in (401, 403, 404):
        reason = f"the hub answered {status}. Check the name; for a gated or private repository, set HF_TOKEN"
    else:
        reason = (
            f"it could not be fetched from the hub: {(str(error) or repr(error)).splitlines()[0].rstrip('.')}. "
            "Try again, or first run torchtrain prepare where there is a network"
        )
    return UserError(f"{key} = {name!r} is not a file or folder here, and {reason}.")


def answer_in(error: Exception) -> tuple[int | None, str]:
    """The hub's status and words. The client wraps some, such as a token's missing permission, as a lost connection."""
    for each in (error, error.__cause__):
        if (response := getattr(each, "response", None)) is not None:
            return response.status_code, getattr(each, "server_message", None) or ""
    return None, str(error) or repr(error)
