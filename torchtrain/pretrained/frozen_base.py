"""A checkpoint that holds only what its run trained: the record of its base, and that base's fingerprint."""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from torchtrain.checkpoint.manifest import BASE, Manifest
from torchtrain.datasets.sources.downloads import is_hub_name
from torchtrain.hub import Address

_VALUES_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class BaseRecord:
    """What a checkpoint says of the model whose frozen weights it leaves out."""

    name: str  # `model.init_from`, as it was written
    folder: str  # where that was: the very checkpoint of a run, or the very commit of a hub model
    hub_name: str | None
    fingerprint: str
    backend: str = "native"

    @classmethod
    def new(cls, name: str, folder: Path, fingerprint: str, backend: str) -> "BaseRecord":
        hub_name = f"hf://{Address(name).repo}@{folder.name}" if is_hub_name(name) else None
        return cls(name, str(folder.absolute()), hub_name, fingerprint, backend)

    @classmethod
    def of(cls, manifest: Manifest) -> "BaseRecord | None":
        return cls(**manifest.inherited[BASE]) if BASE in manifest.inherited else None

    @property
    def kept_name(self) -> str:
        """Of the run's own link or copy, which lies beside its checkpoints."""
        return f"base-{self.fingerprint[:16]}"

    def places(self, checkpoint: Path) -> list[str]:
        """Where to look, in order. The name may be relative, and then moves with its project."""
        kept = map(str, beside(checkpoint, self.kept_name))
        return list(dict.fromkeys([*kept, self.folder, self.hub_name or self.name]))


def beside(checkpoint: Path, name: str) -> list[Path]:
    """The folders of that name which the checkpoint's run has kept. The checkpoint may be a link, or set aside."""
    nearby = (checkpoint.absolute().parent, *checkpoint.resolve().parents[:2])
    return [folder / name for folder in nearby if (folder / name).is_dir()]


def checksums(sizes: Mapping[str, torch.Size], fill: Callable[[dict[str, Tensor]], None]) -> dict[str, int]:
    """Of the values in float32 and not of the files, so that a model stays the same in other shards or exported."""
    found: dict[str, int] = {}
    for names in _groups(sizes):
        tensors = {name: torch.empty(sizes[name], dtype=torch.float32) for name in names}
        fill(tensors)
        found |= {name: zlib.crc32(tensors.pop(name).numpy().data) for name in names}
    return found


def fingerprint_of(parts: list[dict[str, int]]) -> str:
    """From all ranks' `checksums`."""
    return hashlib.sha256(json.dumps(sorted(item for part in parts for item in part.items())).encode()).hexdigest()


def _groups(sizes: Mapping[str, torch.Size]) -> Iterator[list[str]]:
    group, total = [], 0
    for name, size in sizes.items():
        group.append(name)
        total += size.numel()
        if total >= _VALUES_AT_ONCE:
            yield group
            group, total = [], 0
    yield group
