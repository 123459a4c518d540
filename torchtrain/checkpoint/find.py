"""Which checkpoint a job starts from. All ranks reach the same answer."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from torchtrain.checkpoint.changes import honoured_changes
from torchtrain.checkpoint.manifest import DamagedCheckpoint, Manifest, read_manifest, verify_files
from torchtrain.checkpoint.store import Store
from torchtrain.config import JobConfig
from torchtrain.errors import TorchtrainError, UserError
from torchtrain.runtime.peers import Peers

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Found:
    """A sound checkpoint, and the later steps that must make way for a run from it, each with the reason."""

    path: Path
    manifest: Manifest
    in_the_way: dict[int, str] = field(default_factory=dict)


def find_checkpoint(store: Store, config: JobConfig, peers: Peers) -> Found | None:
    """The newest sound checkpoint, or the one that `load_step` names; None for a new run. Changes no file."""
    with peers.together(f"list {store.folder}"):
        steps = store.steps()
    steps, wanted = peers.from_first(steps), config.checkpoint.load_step
    if wanted is None:
        return _newest_sound(store, steps, peers) if steps else None
    if peers.from_first(peers.rank == 0 and _went_back_already(store, steps, config)):
        logger.info(f"this run has gone back to checkpoint.load_step = {wanted} already, and goes on from its newest")
        return _newest_sound(store, steps, peers)
    if wanted not in steps:
        have = f"steps {', '.join(map(str, steps))}" if steps else "no checkpoint"
        raise UserError(f"checkpoint.load_step = {wanted}, but {store.folder} has {have}.")
    try:
        manifest = verified(store.path(wanted), peers)
    except DamagedCheckpoint as damage:
        raise TorchtrainError(f"checkpoint.load_step = {wanted} is damaged: {damage}. Choose another.") from None
    return Found(store.path(wanted), manifest, {step: "abandoned" for step in steps if step > wanted})


def verified(checkpoint: Path, peers: Peers) -> Manifest:
    """The manifest of a checkpoint whose every file is as written. The ranks share the reading."""
    with peers.together(f"read {checkpoint}", patient=True):
        manifest = read_manifest(checkpoint)
        verify_files(checkpoint, manifest, peers.rank, peers.size)
    return manifest


def clear_the_way(store: Store, found: Found | None, keep: int) -> None:
    """Set aside what is later than the checkpoint that was loaded, and finish a prune that was cut short."""
    for step, reason in sorted(found.in_the_way.items()) if found else []:
        logger.warning(f"moved {store.path(step)} to {store.set_aside(step, reason)}")
    store.prune(keep)


def _newest_sound(store: Store, steps: list[int], peers: Peers) -> Found:
    damaged: dict[int, str] = {}
    for step in reversed(steps):
        try:
            return Found(store.path(step), verified(store.path(step), peers), dict.fromkeys(damaged, "damaged"))
        except DamagedCheckpoint as damage:
            logger.warning(f"the checkpoint of step {step} is damaged: {damage}")
            damaged[step] = str(damage)
    # They stay where they are, or the next try would find none and start afresh without a word.
    raise TorchtrainError(
        f"every checkpoint in {store.folder} is damaged: {'; '.join(damaged.values())}. "
        "Restore one from a copy, or use another job.dump_folder to start afresh."
    )


def _went_back_already(store: Store, steps: list[int], config: JobConfig) -> bool:
    """Whether this is a restart of a run that obeyed this same `load_step`, as after a requeue."""
    for step in reversed(steps):
        try:
            saved = read_manifest(store.path(step)).config
        except (TorchtrainError, OSError):
            continue
        same_order = saved.checkpoint.load_step == config.checkpoint.load_step
        return same_order and not honoured_changes(saved, config)
    return False
