"""The first lines of a run's log, on what it trains and from where, and the last, on what to do with the result."""

import logging
import shlex
from contextlib import suppress
from pathlib import Path

import torch

from torchtrain.checkpoint.changes import honoured_changes, listed, shape_changes
from torchtrain.checkpoint.manifest import read_manifest
from torchtrain.checkpoint.named import checkpoint_at
from torchtrain.errors import TorchtrainError
from torchtrain.launch.script import Script
from torchtrain.models import LanguageModel, LlamaConfig
from torchtrain.models.attention_choice import kernel_names
from torchtrain.models.backend.wrapper import TransformersModel
from torchtrain.models.experts import idle_parameters
from torchtrain.models.nf4 import parameter_counts
from torchtrain.parallelisms import data_rank_and_size
from torchtrain.runtime.device import device_name
from torchtrain.startup.honoured import precision_of
from torchtrain.startup.run import Run

logger = logging.getLogger(__name__)


def log_start(run: Run) -> None:
    config = run.config
    if config.job.description:
        logger.info(config.job.description)
    for note in config.notes:
        logger.warning(note)
    if run.loader.corpus.validation is None and config.validation.at_start and not config.validation.prompts:
        logger.warning("validation.at_start has no effect without validation.dataset or validation.fraction")
    _log_mesh_and_model(run)
    for line in run.optimizer.description:
        logger.info(f"optimizer: {line}")
    if found := run.origin.found:
        logger.info(f"{'branched' if run.origin.is_branch else 'resumed'} from {found.path}")
        saved = found.manifest
        for change in honoured_changes(saved.config, config) + shape_changes(saved.shape, run.manifest.shape):
            logger.info(f"changed since that checkpoint: {change}")
    _log_data(run)


def log_way_on(run: Run) -> None:
    """For a finished run: its best checkpoint, and the commands that take it further."""
    if run.peers.rank or not run.config.checkpoint.enable:
        return
    name, step = str(run.config.dump_folder), run.progress.step
    line = f"last checkpoint: {run.saver.store.path(step)}"
    with suppress(TorchtrainError, OSError):  # as when no step was validated, or the best one was not kept
        if best := checkpoint_at(Path(f"{name}@best")):
            progress = read_manifest(best).progress
            line = f"best checkpoint: {best}, with val_loss {progress.last_row['val_loss']:.4f}"
            if progress.step != step:
                name += "@best"
    logger.info(line)
    is_chat = any(stream.has_examples for stream in run.loader.leg(step).samples.streams)
    sample = f"chat {shlex.quote(name)}" if is_chat else f'generate {shlex.quote(name)} --prompt "The"'
    program = Script(model=run.manifest.own_model).typed()
    logger.info(f"to try it: {program} {sample}")
    logger.info(f"to export it: {program} export {shlex.quote(name)} my-model")


def _log_mesh_and_model(run: Run) -> None:
    config, training, degrees = run.config, run.config.training, run.config.parallelism
    mesh = "dp {} x tp {}".format(*run.mesh.shape)
    if degrees.data_parallel_replicate_degree > 1:
        mesh += f" in {degrees.data_parallel_replicate_degree} replicas"
    if degrees.context_parallel_degree > 1:
        mesh += f", each sequence split over {degrees.context_parallel_degree} dp ranks"
    if degrees.expert_parallel_degree > 1:
        mesh += f", experts split over {degrees.expert_parallel_degree} ranks"
    dtype = getattr(torch, precision_of(run.model))
    precision = str(dtype).removeprefix("torch.") + (" with float8 products" if training.float8 else "")
    if training.float8 and run.optimizer.balancer:
        precision += " outside the routed experts"
    if config.lora.is_nf4:
        precision += " on an nf4 base"
    logger.info(f"mesh: {mesh}, device: {device_name(run.device)}, precision: {precision}")

    name, shape = run.manifest.own_model or config.model.init_from, run.manifest.shape
    if name is None and isinstance(shape, LlamaConfig):  # the flavour's name would hide the keys that override it
        name = f"{shape.family} with dim {shape.dim} and {shape.n_layers} layers"
    total = sum(parameter_counts(run.model).values())
    trained = sum(p.numel() for p in run.optimizer.parameters.values())
    logger.info(f"model: {name}, {total:,} parameters" + (f", of which {trained:,} train" if trained < total else ""))
    if balancer := run.optimizer.balancer:
        active = total - sum(idle_parameters(run.model).values())
        logger.info(f"experts: a token uses {active:,} parameters; {balancer.describe()}")
    if run.manifest.own_objective:
        logger.info(f"objective: {run.manifest.own_objective}")
    elif config.objective.name != "next_token":
        logger.info(f"objective: {listed(config.objective.settings)}")
    if isinstance(run.model, TransformersModel):
        logger.info(f"backend: {run.model.describe()}")
        if run.model.findings.has_noise:
            logger.warning("the model's config.json asks for dropout or other noise, but torchtrain trains with none")
    elif isinstance(run.model, LanguageModel) and isinstance(run.manifest.shape, LlamaConfig):
        documents = run.loader.masks_documents
        kernels = kernel_names(run.manifest.shape, run.device, dtype, documents=documents, compiled=training.compile)
        logger.info(f"attention: {', '.join(kernels)}")


def _log_data(run: Run) -> None:
    config, loader, timeline = run.config, run.loader, run.loader.timeline
    for line in loader.describe():
        logger.info(line)
    for stage in config.stages:
        if stage.from_step > loader.steps:
            logger.warning(f"the stage from step {stage.from_step} never begins: the run has {loader.steps} steps")
    _, size = data_rank_and_size(run.mesh, config.parallelism.context_parallel_degree)
    coming = [timeline.taken + 1, *(stage.from_step for stage in config.stages if stage.from_step > timeline.taken)]
    smallest = min(timeline.stage(step).global_batch_size for step in coming)
    if smallest < size:
        logger.warning(
            f"a global batch of {smallest} sequences is shared by {size} dp ranks, so {size - smallest} of them "
            "compute only padding. Raise training.global_batch_size, or use more tensor or context parallelism"
        )
