"""Which files of a Hugging Face data set make up a split: by its card first, and else by the files' names."""

import functools
import glob
import logging
import posixpath
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torchtrain.addresses import masked
from torchtrain.datasets.sources.names import format_of, split_of, splits_in, without_split
from torchtrain.errors import UserError

logger = logging.getLogger(__name__)

Subset = Mapping[str, Any]  # an entry of a card's `configs`

_SHARD = re.compile(r"data/(?P<split>[^/]+)-\d{5}-of-\d{5}[^/]*")  # as `push_to_hub` names files


def files_of_split(files: list[str], subsets: Sequence[Subset], split: str, repo: str, key: str) -> list[str]:
    """`split` is train or validation, for which the test split stands in. `key` is the config key, for messages."""
    mend = f'Name the files: {key} = "hf://datasets/{repo}/GLOB"'
    default = [subset for subset in subsets if subset.get("default") or subset.get("config_name") == "default"]
    if len(subsets) > 1 and not default:
        names = ", ".join(str(subset.get("config_name")) for subset in subsets[:10])
        raise UserError(f"{repo} has several subsets ({names}). {mend}.")
    splits = _splits(files, (default or subsets or [{}])[0])
    names_found = _names_for(split, splits)
    if len(names_found) > 1:
        raise UserError(f"{repo} has several splits that could be meant ({', '.join(names_found)}). {mend}.")
    chosen = splits[names_found[0]] if names_found else []
    if not chosen:
        instead = ", or set validation.fraction" if split == "validation" else ""
        raise UserError(f"{repo} has no {split} files in a format that is read. {mend}{instead}.")
    if len({format_of(file) for file in chosen}) > 1:
        raise UserError(f"{repo} has {split} files in several formats, which may be copies. {mend}.")
    return chosen


def saved_data_sets(paths: Sequence[str], name: str, key: str) -> list[str]:
    """`paths` without what `datasets.save_to_disk` wrote beside its rows, and with one split where it wrote several."""
    names = {path: posixpath.split(path) for path in paths}
    saved = {folder for folder, base in names.values() if base == "state.json"}
    saved &= {folder for folder, base in names.values() if base.endswith(".arrow")}
    wanted, unwanted = "validation" if key == "validation.dataset" else "train", set()
    for top in (folder for folder, base in names.values() if base == "dataset_dict.json"):
        splits = {posixpath.basename(folder): [folder] for folder in sorted(saved) if posixpath.dirname(folder) == top}
        chosen = _names_for(wanted, splits)
        if splits and len(chosen) != 1:
            raise UserError(f"{top} has the splits {', '.join(splits)}. Set {key} to the folder of the one to read.")
        if len(splits) > 1:
            logger.info("%s: reading the split %s, of %s", masked(name), chosen[0], ", ".join(splits))
        unwanted |= {folder for split, (folder,) in splits.items() if split not in chosen}
    return [
        path
        for path, (folder, base) in names.items()
        # `map` and `filter` leave their results in a data set's folder too.
        if folder not in unwanted and not (folder in saved and (base == "state.json" or base.startswith("cache-")))
    ]


def one_split(paths: Sequence[str], top: str, name: str, key: str) -> list[str]:
    """Of each folder from `top` down that has splits, only the one that `key` means, as in a hub data set."""
    entries: dict[str, dict[str, str]] = {}  # by folder: its files and folders that are named for a split
    for path in paths:
        for folder, entry, is_file in _steps(path, top):
            splits = _splits_named(entry)
            if len(splits) == 1 and (not is_file or format_of(entry)):  # train.py is no split, nor is train_test/
                entries.setdefault(folder, {})[entry] = splits[0]
    chosen: dict[str, set[str]] = {}
    for folder, named in entries.items():
        if _are_splits(named):
            wanted = "validation" if "validation" in named.values() else "test"
            wanted = wanted if key == "validation.dataset" else "train"
            chosen[folder] = {entry for entry, split in named.items() if split == wanted}
    if not chosen:
        return list(paths)

    def is_wanted(path: str) -> bool:
        # The first folder with splits decides: what lies in train/ is for training, whatever its name.
        verdicts = (entry in chosen[folder] for folder, entry, _ in _steps(path, top) if folder in chosen)
        return next(verdicts, key != "validation.dataset")

    kept = list(filter(is_wanted, paths))
    split = "held-out" if key == "validation.dataset" else "training"
    logger.info(
        "%s has splits, so %s takes the %s one: %d of %d files", masked(name), key, split, len(kept), len(paths)
    )
    return kept


_splits_named = functools.lru_cache(maxsize=1024)(splits_in)  # a folder's name comes up for each file in it


def _steps(path: str, top: str) -> list[tuple[str, str, bool]]:
    """From `top` down: each folder, the name in it that leads to `path`, and whether that is the file's."""
    parts = path.removeprefix(top).strip("/").split("/")
    return [("/".join(parts[:i]), part, i == len(parts) - 1) for i, part in enumerate(parts)]


def _are_splits(named: Mapping[str, str]) -> bool:
    """Prose has titles, and night_train.txt beside driving_test.txt are no splits: their names must be alike."""
    train: set[str] = set()
    others: set[str] = set()
    for entry, split in named.items():
        rest = without_split(entry) if format_of(entry) in (None, "text") else ""
        (train if split == "train" else others).add(rest)
    return bool(train and others) and ("" in train | others or not train.isdisjoint(others))


def converted_subsets(files: list[str]) -> list[Subset]:
    """The subsets on the hub's branch of Parquet copies, which has no card: its paths are SUBSET/SPLIT/FILE."""
    entries: dict[str, list[dict[str, str]]] = {}
    for subset, split in sorted({tuple(file.split("/")[:2]) for file in files if file.count("/") == 2}):
        entries.setdefault(subset, []).append({"split": split, "path": f"{subset}/{split}/*"})
    return [{"config_name": subset, "data_files": data_files} for subset, data_files in entries.items()]


def matching(files: list[str], patterns: Sequence[str]) -> list[str]:
    """As in a shell, `*` stays within a folder and `**` is any depth of folders."""
    exact = set(map(posixpath.normpath, patterns))
    globs = [pattern.split("/") for pattern in exact if glob.escape(pattern) != pattern]
    return [file for file in files if file in exact or any(_matches(file.split("/"), each) for each in globs)]


def _matches(path: list[str], pattern: list[str]) -> bool:
    if not path or not pattern:
        return not path and not pattern
    name, wanted = path[0], pattern[0]
    if wanted == "**" and _matches(path, pattern[1:]):
        return True
    is_hidden = name.startswith(".") or (name.startswith("__") and len(path) > 1)
    if not fnmatchcase(name, wanted) or (is_hidden and wanted[0] != name[0]):
        return False
    return _matches(path[1:], pattern[1:]) or (wanted == "**" and _matches(path[1:], pattern))


def _names_for(split: str, splits: Mapping[str, list[str]]) -> list[str]:
    """`train` itself; else those like `train_sft`; else, for training, any whose name says nothing."""
    if split in splits:
        return [split]
    alike = [name for name in splits if split_of(name) == split]
    if split == "validation" and not alike:
        return _names_for("test", splits)
    return list(splits) if split == "train" and not any(map(split_of, splits)) else alike


def _splits(files: list[str], subset: Subset) -> dict[str, list[str]]:
    folder = posixpath.normpath(subset.get("data_dir") or ".")

    def find(patterns: str | list[str]) -> list[str]:
        found = matching(files, [f"{folder}/{pattern}" for pattern in _as_list(patterns)])
        return list(filter(format_of, found)) or found

    entries = _as_list(subset.get("data_files") or [])
    if entries:
        if isinstance(entries[0], dict):
            return {str(entry["split"]): find(entry["path"]) for entry in entries}
        return {"train": find(entries)}
    data = [file for file in find("**") if format_of(file) and posixpath.basename(file) != "config.json"]
    shards: dict[str, list[str]] = {}
    by_folder: dict[str, list[str]] = {}
    by_name: dict[str, list[str]] = {}
    for file in data:
        path = file.removeprefix(f"{folder}/")
        shard, of_folder = _SHARD.fullmatch(path), splits_in(posixpath.dirname(path))
        of_name = split_of(posixpath.basename(path))
        if shard:
            shards.setdefault(shard["split"], []).append(file)
        elif len(of_folder) == 1:  # train_test_split/ tells nothing
            by_folder.setdefault(of_folder[0], []).append(file)
        elif of_name:
            by_name.setdefault(of_name, []).append(file)
    return shards or by_name | by_folder or {"train": data}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
