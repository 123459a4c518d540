"""Where a run starts: from its own checkpoint, from another run's, from a model's weights, or from the seed."""

import copy
import logging
import os
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from torchtrain.checkpoint.changes import (
    corrected_after,
    listed,
    refuse_changes_after_end,
    refuse_other_run,
    saved_values,
    with_saved_values,
)
from torchtrain.checkpoint.find import Found
from torchtrain.checkpoint.manifest import Manifest, Progress
from torchtrain.checkpoint.named import read_despite_pruning, saved_tokenizer, trunk_at
from torchtrain.checkpoint.tensors import SavedTensors
from torchtrain.config import JobConfig
from torchtrain.config.any_shape import Shape
from torchtrain.datasets import Tokenizer
from torchtrain.errors import UserError
from torchtrain.models.nf4 import quantiser
from torchtrain.pretrained.model_source import ModelSource, open_source
from torchtrain.runtime.peers import Peers
from torchtrain.startup.build import shape_of_source
from torchtrain.startup.training_on import adapters_to_train, keys_to_take, refuse_to_round_again

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """With neither a checkpoint nor a source, the run starts from the seed."""

    found: Found | None = None  # the checkpoint to go on from
    tokenizer: Tokenizer | None = None  # that checkpoint's
    trunk: SavedTensors | None = None  # its open files, if it is another run's, which may prune it at any time
    source: ModelSource | None = None  # `model.init_from`, for a new run

    @property
    def is_branch(self) -> bool:
        return self.trunk is not None

    @property
    def checkpoint(self) -> tuple[Path, Manifest | None]:
        """The one that the weights come from. With none, there is no manifest."""
        if self.found:
            return self.found.path, self.found.manifest
        return (self.source.folder, self.source.manifest) if self.source else (Path(), None)


def find_origin(
    config: JobConfig, found: Found | None, peers: Peers, *, own_model: bool, own_objective: str | None
) -> tuple[JobConfig, Origin]:
    """`found` is the run's own checkpoint. Once there is one, `branch_from` and `init_from` are not read."""
    if found:
        _refuse_other_objective(found, own_objective)
        with peers.together(f"read {found.path}", patient=True):
            origin = Origin(found, saved_tokenizer(found.path, found.manifest))
    elif config.checkpoint.branch_from:
        origin = _branch_point(config.checkpoint.branch_from, peers)
    elif config.model.init_from:
        source = open_source(config.model.init_from, peers, own_model=own_model, backend=config.model.backend)
        if adapters := adapters_to_train(source, config):
            taken = keys_to_take(config, adapters.keys)
            shown = listed({key: value for key, value in taken.items() if value})
            logger.info(f"training on the adapters of {source.folder}" + (f", with their {shown}" if shown else ""))
            if adapters.dropout:
                logger.warning(f"they have lora_dropout = {adapters.dropout}, but torchtrain trains with no dropout")
            config = config.replace(taken)
        refuse_to_round_again(source, config)
        origin = Origin(source=source)
    else:
        origin = Origin()
    if origin.found:
        saved = origin.found.manifest.config
        if taken := saved_values(config, saved):
            logger.info(f"taken from the checkpoint, since the config leaves them unset: {listed(taken)}")
        config = with_saved_values(config, saved)
    if config.lora.is_nf4:
        quantiser()  # before the data, which may take hours
        if own_model and not config.model.init_from:
            raise UserError(
                'lora.base_precision = "nf4" needs model.init_from for a model of your own, since each start '
                "quantises the weights anew. Train or save the model first, and name that."
            )
    return config, origin


def model_shape(config: JobConfig, origin: Origin, *, own_model: bool) -> Shape:
    """Its vocabulary is still to be fitted to the tokenizer."""
    section, found = config.model, origin.found
    if found is None:
        return shape_of_source(section, origin.source.shape) if origin.source else section.shape()
    base = found.manifest.shape_for(found.path, own_model=own_model)
    saved = found.manifest.config.model
    # The run keeps its shape even if its flavour has come to mean another.
    is_same_start = section.init_from or (section.name, section.flavor) == (saved.name, saved.flavor)
    shape = section.shape_over(base) if is_same_start else section.shape()
    fitted = replace(shape, vocab_size=section.vocab_size or base.vocab_size)
    refuse_other_run(found.path, found.manifest, config, fitted, branch=origin.is_branch)
    return shape


def first_manifest(
    config: JobConfig, origin: Origin, shape: Shape, fingerprints: dict[str, str], peers: Peers
) -> Manifest:
    """The run's state before its next step."""
    found = origin.found
    if found is None:
        inherited = origin.source.inherited if origin.source else {}
        return Manifest(Progress(_new_run_name(peers)), config, shape, fingerprints, inherited=inherited)
    refuse_other_run(found.path, found.manifest, config, shape, branch=origin.is_branch)
    progress = copy.deepcopy(found.manifest.progress)
    progress.corrected_after = corrected_after(found.manifest, config, fingerprints)
    if origin.is_branch and config.training.steps <= progress.step:
        raise UserError(
            f"{found.path} is at step {progress.step}, and a branch goes on from there. "
            f"Raise {config.training.length_key}."
        )
    refuse_changes_after_end(found.path, found.manifest, config)
    return Manifest(progress, config, shape, fingerprints, inherited=found.manifest.inherited)


def _refuse_other_objective(found: Found, own_objective: str | None) -> None:
    """A user's function may be renamed or edited, but a forgotten script must not change what a run trains on."""
    before = found.manifest.own_objective
    if bool(before) != bool(own_objective):
        was, now = (
            f"a user's objective, {name}" if name else "a built-in objective" for name in (before, own_objective)
        )
        raise UserError(
            f"cannot resume from {found.path}: it was trained on {was}, and this start has {now}. Run the script that "
            f'trained it, or start a new run in another job.dump_folder with checkpoint.branch_from = "{found.path}".'
        )


def refuse_branch_into_trunk(config: JobConfig, checkpoints: Path) -> None:
    """By the names alone: NFS would remember a look-up of a folder that rank 0 has yet to make."""
    if name := config.checkpoint.branch_from:
        trunk = Path(os.path.abspath(os.path.expanduser(name.removesuffix("@best"))))
        if trunk == Path(os.path.abspath(config.dump_folder)) or trunk.is_relative_to(os.path.abspath(checkpoints)):
            raise UserError(f'checkpoint.branch_from = "{name}" is this run. Give the branch its own job.dump_folder.')


def _branch_point(name: str, peers: Peers) -> Origin:
    """The other run's checkpoint, as the start of a run with a name and metrics of its own."""

    def find() -> Path:
        with peers.together(f"find {name}"):
            path = trunk_at(name) if peers.rank == 0 else Path()
        return peers.from_first(path)

    def read(path: Path) -> Origin:
        saved = SavedTensors(path, peers, keep_open=True)
        manifest = saved.manifest
        with peers.together(f"read {path}", patient=True):
            tokenizer = saved_tokenizer(path, manifest)
        progress = replace(manifest.progress, run_name=_new_run_name(peers), unwritten_row=None, last_row={}, peaks={})
        return Origin(Found(path, replace(manifest, progress=progress)), tokenizer, trunk=saved)

    return read_despite_pruning(name, find, read, lambda is_gone: peers.any(is_gone)[0])


def _new_run_name(peers: Peers) -> str:
    return peers.from_first(datetime.now().strftime("%Y%m%d-%H%M%S-%f")[:-3])
