"""torchtrain.json: all of a checkpoint that is not a tensor or the tokenizer, and each file's checksum."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any, get_args

from torchtrain.config import JobConfig, load_config
from torchtrain.config.any_shape import Shape, shape_from_json, shape_to_json
from torchtrain.config.keys import KEYS
from torchtrain.config.migrate import CHECKPOINT_VERSION, upgrade_manifest
from torchtrain.config.section import dotted_keys
from torchtrain.errors import NeedsScript, TorchtrainError, UserError
from torchtrain.files import flush

MANIFEST = "torchtrain.json"
INDEX = ".metadata"
TOKENIZER_FOLDER = "tokenizer"
BASE = "base"  # the key of a frozen base in a manifest's `inherited`
_PLAIN = (
    "fingerprints",
    "files",
    "inherited",
    "optimizer",
    "own_model",
    "own_objective",
    "owner",
    "earlier_readers",
    "probe",
)
# A stored config leaves out its unset keys. They stay unset, even if they have a default by now.
_UNSET = {key: None for key, info in KEYS.items() if NoneType in get_args(info.annotation)}


class DamagedCheckpoint(TorchtrainError):
    """A file of a checkpoint is missing, or is not as it was written. The message starts with its path."""

    def concerns(self, checkpoint: Path) -> bool:
        return self.args[0].startswith(f"{checkpoint}/")


@dataclass
class Progress:
    """How far a run has come. With the weights and the optimizer's tensors, this is all of its state."""

    run_name: str  # the time of its first start, which names its TensorBoard folder and its metrics
    step: int = 0
    samples: int = 0  # sequences consumed, which is the position in the data
    tokens: int = 0  # targets trained on
    skipped_in_a_row: int = 0
    unwritten_row: dict[str, Any] | None = None  # this step's metrics, if a signal cut its validation short
    last_row: dict[str, Any] = field(default_factory=dict)
    validation_data: str = ""  # the fingerprint of the data that the last validation measured
    validation_since: int = 0  # the first step that was measured on that data
    peaks: dict[str, Any] = field(default_factory=dict)  # the highest loss and gradient norm since the last row
    # For each change of the batch size: its first step, the sequences before that step, and the size.
    batch_sizes: list[list[int]] = field(default_factory=list)
    corrected_after: int = 0  # the steps up to this one had tokens that a corrected reader no longer gives

    def advance(self, batch_size: int) -> None:
        self.step += 1
        if not self.batch_sizes or self.batch_sizes[-1][2] != batch_size:  # a new list, since copies share the old one
            self.batch_sizes = [*self.batch_sizes, [self.step, self.samples, batch_size]]
        self.samples += batch_size

    def has_finished(self, steps: int) -> bool:
        return self.step >= steps and self.unwritten_row is None


@dataclass(frozen=True)
class Manifest:
    progress: Progress
    config: JobConfig
    shape: Shape
    fingerprints: dict[str, str]  # of the tokenizer, each stage's data, and any teacher or reference
    files: dict[str, dict[str, int]] = field(default_factory=dict)
    inherited: dict[str, Any] = field(default_factory=dict)  # what an export needs to know of `model.init_from`
    optimizer: dict[str, Any] = field(default_factory=dict)  # its state that is no tensor
    own_model: str | None = None  # the class of a user's own model: for messages, and never imported
    own_objective: str | None = None  # likewise, the name of a user's objective
    owner: str | None = None  # the absolute dump folder, if the checkpoint lies outside it
    earlier_readers: bool = False  # whether a reader may have been corrected since the data's fingerprints were taken
    probe: dict[str, Any] = field(default_factory=dict)  # what its model computes: see startup/probes.py

    def shape_for(self, checkpoint: Path, *, own_model: bool) -> Shape:
        """`own_model` says whether the caller has a user's function to build the model with."""
        if self.own_model and not own_model:
            raise NeedsScript(
                f"{checkpoint} holds a user's own model, {self.own_model}, which only its script can build. "
                "Use the script that trained it, ending in torchtrain.main(model=...)."
            )
        return self.shape

    def to_json(self) -> str:
        content = {
            "format_version": CHECKPOINT_VERSION,
            "progress": asdict(self.progress),
            "config": self.config.model_dump(exclude_none=True),
            "shape": shape_to_json(self.shape),
            **{name: getattr(self, name) for name in _PLAIN},
        }
        return json.dumps(content | {"crc32": _crc_of(content)}, indent=1)


def read_manifest(checkpoint: Path) -> Manifest:
    path = checkpoint / MANIFEST
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{path} is missing") from None
    except (ValueError, KeyError, TypeError):
        raise DamagedCheckpoint(f"{path} is cut short or garbled") from None
    # Every version has this checksum, so a damaged version number is not taken for a newer format.
    if content.pop("crc32", None) != _crc_of(content):
        raise DamagedCheckpoint(f"{path} does not match its checksum")
    if version > CHECKPOINT_VERSION:
        raise UserError(
            f"{checkpoint} has format version {version}, but this torchtrain reads up to version {CHECKPOINT_VERSION}. "
            "Upgrade torchtrain."
        )
    for name in content["files"]:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise DamagedCheckpoint(f"{path} names {name}, which is outside the checkpoint")
    upgrade_manifest(content)
    return Manifest(
        Progress(**content["progress"]),
        load_config(overrides=_UNSET | dotted_keys(content["config"])),
        shape_from_json(content["shape"]),
        **{name: content[name] for name in _PLAIN},
    )


def describe_file(path: Path) -> dict[str, int]:
    """What the manifest records of a file."""
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return {"bytes": size, "crc32": crc}


def write_described(path: Path, content: bytes) -> dict[str, int]:
    """Write a file through to the disk. Returns what the manifest records of it."""
    path.write_bytes(content)
    flush(path)
    return {"bytes": len(content), "crc32": zlib.crc32(content)}


def read_verified(checkpoint: Path, manifest: Manifest, name: str) -> bytes:
    content = _of_written_size(checkpoint, manifest, name).read_bytes()
    if zlib.crc32(content) != manifest.files[name]["crc32"]:
        raise DamagedCheckpoint(f"{checkpoint / name} does not match its checksum")
    return content


def verify_files(
    checkpoint: Path, manifest: Manifest, rank: int = 0, size: int = 1, *, names: Iterable[str] | None = None
) -> None:
    """Read and check this rank's share of the files, or of those in `names`."""
    for name in sorted(manifest.files if names is None else names)[rank::size]:
        if describe_file(_of_written_size(checkpoint, manifest, name))["crc32"] != manifest.files[name]["crc32"]:
            raise DamagedCheckpoint(f"{checkpoint / name} does not match its checksum")


def verify_unloaded(checkpoint: Path, manifest: Manifest, rank: int, size: int) -> None:
    """Check all that loading the tensors does not: every file's size, and the tokenizer's content."""
    for name in sorted(manifest.files)[rank::size]:
        _of_written_size(checkpoint, manifest, name)
    others = [name for name in manifest.files if name != INDEX and not name.endswith(".distcp")]
    verify_files(checkpoint, manifest, rank, size, names=others)


def _of_written_size(checkpoint: Path, manifest: Manifest, name: str) -> Path:
    path = checkpoint / name
    if name not in manifest.files or not path.is_file():
        raise DamagedCheckpoint(f"{path} is missing")
    length, written = path.stat().st_size, manifest.files[name]["bytes"]
    if length != written:
        raise DamagedCheckpoint(f"{path} has {length} bytes, not the {written} that were written")
    return path


def _crc_of(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
