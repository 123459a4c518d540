"""Models that exist already, as `model.init_from` and the commands name them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torchtrain.checkpoint.find import verified
from torchtrain.checkpoint.manifest import MANIFEST, TOKENIZER_FOLDER, DamagedCheckpoint
from torchtrain.checkpoint.store import Store
from torchtrain.checkpoint.tensors import read_tensors
from torchtrain.config import load_config
from torchtrain.errors import UserError
from torchtrain.models import Llama, LlamaConfig
from torchtrain.runtime.peers import Peers


@dataclass(frozen=True)
class ModelSource:
    shape: LlamaConfig
    tokenizer_path: Path | None
    load_into: Callable[[Llama], None]  # fills this rank's shards; all ranks call it


def open_source(name: str, peers: Peers) -> ModelSource:
    """A dump folder's newest checkpoint, or one checkpoint's folder. All ranks call this."""
    with peers.together(f"read {name}"):
        checkpoint = checkpoint_in(name)
    try:
        manifest = verified(checkpoint, peers)
    except DamagedCheckpoint as damage:
        raise UserError(f"{checkpoint} is damaged: {damage}. Name another checkpoint's folder.") from None
    return ModelSource(
        manifest.shape,
        checkpoint / TOKENIZER_FOLDER,
        lambda model: read_tensors({"model": dict(model.named_parameters())}, checkpoint, peers),
    )


def tokenizer_of(name: str) -> Path:
    """The model's tokenizer, found with no process group."""
    return checkpoint_in(name) / TOKENIZER_FOLDER


def checkpoint_in(name: str) -> Path:
    """`name` if it is a checkpoint, else the newest one of that dump folder or folder of checkpoints."""
    run = Path(name).expanduser()
    if (run / MANIFEST).exists() or (run / ".metadata").exists():
        return run
    config = load_config(run / "config.toml" if (run / "config.toml").is_file() else None)
    for store in (Store(run / config.checkpoint.folder), Store(run)):
        if steps := store.steps():
            return store.path(steps[-1])
    raise UserError(f"{name} is neither a checkpoint nor a dump folder that has one.")
