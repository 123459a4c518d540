"""What `data.dataset` names, as lists of files."""

import difflib
import glob
import io
import logging
import os
import re
import stat
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torchtrain.config.data import DataSection, SourceTable
from torchtrain.config.reading import ReadOptions
from torchtrain.datasets import hub_files as hub
from torchtrain.datasets.cache import Cache
from torchtrain.datasets.files.names import format_of, is_beside_data, split_of, unpacked
from torchtrain.errors import UserError

logger = logging.getLogger(__name__)

_NOT_STDLIB = re.compile(r"tests?|idle_test|(site|dist)-packages|config-.*|__pycache__|_sysconfig.*|sitecustomize.py")


class DataFile(NamedTuple):
    path: str
    format: str
    size: int
    changed_ns: int
    modified_ns: int
    inode: int

    @classmethod
    def at(cls, path: str, format: str) -> "DataFile":
        try:
            status = os.stat(path)
        except OSError as error:
            raise _unreadable(error) from None
        if not stat.S_ISREG(status.st_mode):
            raise UserError(f"{path} is a pipe or a device, and data is read more than once. Write it to a file.")
        return cls(path, format, status.st_size, status.st_ctime_ns, status.st_mtime_ns, status.st_ino)

    def open(self) -> io.BufferedReader:
        try:
            return open(self.path, "rb")
        except OSError as error:
            raise _unreadable(error) from None


@dataclass(frozen=True)
class Source:
    name: str
    weight: float | None
    options: ReadOptions
    files: list[DataFile]

    @property
    def holds_tokens(self) -> bool:
        return self.files[0].format == "tokens"

    @property
    def recipe(self) -> dict[str, Any]:
        """The options that decide what is read from given files."""
        return self.options.model_dump(exclude={"max_files"})


def find_sources(dataset: str | Sequence[str | SourceTable], data: DataSection, key: str, cache: Cache) -> list[Source]:
    """`key` is the config key that named the data set."""
    sources = []
    for entry in [dataset] if isinstance(dataset, str) else dataset:
        table = SourceTable(path=entry) if isinstance(entry, str) else entry
        given = {
            name: getattr(table if name in table.model_fields_set else data, name) for name in ReadOptions.model_fields
        }
        options, name = ReadOptions(**given), table.path
        if name == "stdlib":
            sources.append(Source(name, table.weight, ReadOptions(), _stdlib()))
            continue
        if hub.is_hub_name(name, data_set=True):
            paths = hub.download_data_set(name, key, options.max_files, cache)
        else:
            paths = _local_paths(name, key, options.format, cache.root)
        files = [DataFile.at(path, _format(path, options.format)) for path in paths]
        if len(kinds := {file.format == "tokens": file.path for file in files}) > 1:
            raise UserError(f"{name} has both token ids ({kinds[True]}) and text ({kinds[False]}). Narrow {key}.")
        sources.append(Source(name, table.weight, options, files))
    return sources


def _format(path: str, configured: str) -> str:
    return (format_of(path) or "text") if configured == "auto" else configured


def _stdlib() -> list[DataFile]:
    """The running Python's library without its tests, and the language reference that `help()` shows."""
    paths = _walk(sysconfig.get_path("stdlib"), lambda entry: bool(_NOT_STDLIB.fullmatch(entry.name)), set())
    reference = os.path.join("pydoc_data", "topics.py")
    files = [
        DataFile.at(path, "topics" if path.endswith(reference) else "text") for path in paths if path.endswith(".py")
    ]
    if not files:
        raise UserError("this Python was installed without its library's sources. Set data.dataset to your own text.")
    return [file for file in files if file.size > 1]  # an empty __init__.py is no cause for a warning


def _local_paths(name: str, key: str, configured_format: str, cache_root: Path) -> list[str]:
    place = os.path.expanduser(name)
    if os.path.exists(place) and not os.path.isdir(place):
        return [place]
    matches = [place] if os.path.isdir(place) else sorted(glob.glob(place, recursive=True))
    if not matches:
        folder, base = os.path.split(place)
        close = difflib.get_close_matches(base, os.listdir(folder or ".") if os.path.isdir(folder or ".") else [], 1)
        hint = f"Did you mean {os.path.join(folder, close[0])}?" if close else f"Paths start at {os.getcwd()}."
        raise UserError(f"{key} = {name!r}: there is no such file or folder. {hint}")

    def is_hidden(entry: os.DirEntry[str]) -> bool:
        return entry.name.startswith((".", "__MACOSX", "__pycache__")) or os.path.abspath(entry) == str(cache_root)

    seen: set[str] = set()
    found = (path for match in matches for path in (_walk(match, is_hidden, seen) if os.path.isdir(match) else [match]))
    everything = list(dict.fromkeys(found))  # `folder/**` matches a file and the folders above it
    formats = {path: format_of(path) for path in everything if not is_beside_data(path)}
    # Beside tables, a script or a picture is not a document.
    has_tables = configured_format == "auto" and not {None, "text"}.issuperset(formats.values())
    paths = [path for path, format in formats.items() if format or not has_tables]
    if not paths:
        raise UserError(f"{key} = {name!r} has no data files{_list(everything, ', only ')}. Name a file to read it.")
    if left_out := sorted(set(everything) - set(paths)):
        level = logging.INFO if all(map(is_beside_data, left_out)) else logging.WARNING
        logger.log(level, "%s: left out as not being data%s", name, _list(left_out, ": "))
    if twice := [path for path in paths if unpacked(path) != path and unpacked(path) in formats]:
        logger.warning("%s = %r takes in both %s and its unpacked copy. A glob can leave one out.", key, name, twice[0])
    splits = {split_of(os.path.basename(path)): path for path in paths if formats[path] not in (None, "text")}
    if "train" in splits and (other := splits.get("validation") or splits.get("test")):
        logger.warning("%s = %r takes in %s beside the training files. A glob can leave it out.", key, name, other)
    return paths


def _walk(folder: str, skip: Callable[[os.DirEntry[str]], bool], seen: set[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in seen:  # links can form a loop
        return
    seen.add(real)
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise _unreadable(error) from None
    for entry in entries:
        if not skip(entry):
            yield from _walk(entry.path, skip, seen) if entry.is_dir() else [entry.path]


def _list(paths: Sequence[str], lead: str) -> str:
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return lead + ", ".join(paths[:3]) + more if paths else ""


def _unreadable(error: OSError) -> UserError:
    return UserError(f"cannot read {error.filename}: {error.strerror}.")
