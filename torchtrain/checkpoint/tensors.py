"""Sharded tensors to and from a PyTorch distributed checkpoint. Each rank touches only its own shards."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from torchtrain.errors import TorchtrainError, UserError
from torchtrain.runtime.peers import Peers

State = dict[str, Any]  # nested dictionaries of tensors


def model_state(model: nn.Module) -> dict[str, Tensor]:
    """The live parameters and persistent buffers, by name. A tied tensor is there once, under its first name."""
    persistent = model.state_dict().keys()
    return dict(model.named_parameters()) | {name: x for name, x in model.named_buffers() if name in persistent}


def host_copy(state: State) -> State:
    """A copy in host memory, which training cannot change while it is written."""
    return {
        key: value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else host_copy(value)
        for key, value in state.items()
    }


class _Writer(dcp.FileSystemWriter):
    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        """torch.save hides the system's error, such as a full disk, behind one about its zip file's offsets."""
        try:
            return super().write_data(*args, **kwargs)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def write_tensors(state: State, folder: Path, peers: Peers) -> None:
    # Copying ahead uses a CUDA stream, which in a new thread would be one of GPU 0's.
    writer = _Writer(folder, sync_files=True, per_thread_copy_ahead=0)
    with _explained(f"write the checkpoint {folder}"):
        dcp.save(state, storage_writer=writer, process_group=peers.group)


def read_tensors(state: State, folder: Path, peers: Peers | None, *, strict: bool = True) -> None:
    """Fill the tensors of `state`, however they and the checkpoint are sharded. With no `peers`, this rank is alone.

    With `strict`, the checkpoint must have these tensors, and no others under the top-level keys of `state`.
    """
    ours, saved = set(_names(state)), {name for name in saved_names(folder) if name.partition(".")[0] in state}
    if faults := listed("lacks", ours - saved) + listed("also has", saved - ours if strict else set()):
        raise UserError(f"{folder} {', and '.join(faults)}. Load it with the model and optimizer that saved it.")
    with _explained(f"read the checkpoint {folder}"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # it warns of what no_dist asks for
        dcp.load(state, checkpoint_id=folder, process_group=peers.group if peers else None, no_dist=peers is None)


def saved_names(folder: Path) -> list[str]:
    """Of a checkpoint's tensors, with a dot between nested keys."""
    try:
        return list(dcp.FileSystemReader(folder).read_metadata().state_dict_metadata)
    except OSError as error:  # a run that still trains may have pruned it by now
        raise UserError(f"cannot read the checkpoint {folder}: {error}. Try again.") from None


def listed(verb: str, names: set[str]) -> list[str]:
    """Such as ["lacks a, b, c and 2 more"], or an empty list."""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return [f"{verb} {', '.join(sorted(names)[:3])}{more}"] if names else []


def _names(state: State, prefix: str = "") -> Iterator[str]:
    for key, value in state.items():
        yield from _names(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]


@contextmanager
def _explained(task: str) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:  # raised on every rank, and not an Exception
        rank, (cause, _) = min(error.failures.items())
        raise TorchtrainError(f"rank {rank} cannot {task}: {cause}") from error
