"""Stored configs and manifests of earlier versions, upgraded to today's one version at a time, as they are read.

The rest of the package sees only today's keys, and in `earlier_readers` whether other code read a run's data. To change
a format, raise its number here, add the step from the one before, and make a sample with test/stored/make.py.
"""

from collections.abc import Callable
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from torchtrain.config.flavors import FLAVORS

if TYPE_CHECKING:
    from torchtrain.config.schema import JobConfig

CONFIG_VERSION = 3
CHECKPOINT_VERSION = 3


def upgrade_config(keys: dict[str, Any]) -> dict[str, Any]:
    """`keys` are one file's or one manifest's, by `section.key`. A config that states no version is today's."""
    keys = dict(keys)
    if keys.get("job.config_version") == 1 and keys.get("data.packing", "auto") == "auto":
        keys["data.packing"] = "split"  # version 2 began to keep examples whole
        if keys.get("data.mask_documents") is False:  # which was the default, and is what unset means when split
            del keys["data.mask_documents"]
    earlier: dict[str, Any] = {}
    is_olmo3 = keys.get("model.flavor") == "olmo3-7B" and keys.get("model.init_from") is None
    if keys.get("job.config_version") == 2 and is_olmo3:
        earlier["model.rope_scaling"] = False  # version 3 gave that flavour its YaRN
    if keys.get("job.config_version") in (1, 2):
        earlier["data.ignore"] = ["*"]  # what went unused was only warned of
        earlier |= {"data.parse_special_tokens": False, "tokenizer.add_missing_tokens": False}
    return keys | {key: value for key, value in earlier.items() if keys.get(key) is None}


def with_earlier_defaults(config: "JobConfig") -> "JobConfig":
    """What unset keys meant up to version 2. This needs the whole config, with the files that it extends."""
    if config.job.config_version > 2:
        return config
    model, data = config.model, config.data
    earlier: dict[str, Any] = {}
    if model.dim and model.hidden_dim is None and model.init_from is None:
        earlier["model.hidden_dim"] = FLAVORS[model.flavor].hidden_dim
    if data.overlong in (None, "drop"):
        earlier["data.overlong"] = "drop_or_split" if data.packing == "auto" else "drop"
    return config.replace(earlier)


def has_fine_tuning_defaults(config_version: int) -> bool:
    return config_version > 2


def upgrade_manifest(content: dict[str, Any]) -> None:
    """Change the content of a torchtrain.json in place. Its config has a version of its own."""
    for version in range(content["format_version"], CHECKPOINT_VERSION):
        _MANIFEST_STEPS[version](content)


def former_class(module: str, name: str) -> type | None:
    """A stand-in for a class that only earlier indexes name. Version 1's has the path where it was saved."""
    return PurePosixPath if module.startswith("pathlib") and name == "PosixPath" else None


def _manifest_1_to_2(content: dict[str, Any]) -> None:
    content.setdefault("inherited", {})
    content |= {"optimizer": {}, "own_model": None}
    content["progress"]["batch_sizes"] = []


def _manifest_2_to_3(content: dict[str, Any]) -> None:
    content |= {"own_objective": None, "owner": None, "probe": {}}
    if content["config"]["model"].get("init_from"):  # there is no record of what that was, so take the usual case
        content["inherited"]["published"] = True
    content["earlier_readers"] = True
    content["shape"]["head_dim"] = content["shape"].pop("head_size", None)
    # A run that version 1 began has no record of its first batch sizes. They are known if they add up with the next:
    # if batches of 8 began at step 11, after 80 sequences, the ten steps before had 8 too.
    progress, training = content["progress"], content["config"]["training"]
    batch_sizes = progress["batch_sizes"]
    if not batch_sizes:
        batch_sizes.append([progress["step"] + 1, progress["samples"], training["global_batch_size"]])
    from_step, position, batch_size = batch_sizes[0]
    if position == (from_step - 1) * batch_size:
        batch_sizes[0] = [1, 0, batch_size]


_MANIFEST_STEPS: dict[int, Callable[[dict[str, Any]], None]] = {1: _manifest_1_to_2, 2: _manifest_2_to_3}
