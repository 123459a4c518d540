"""From a config to a run that is ready for its next step, new or resumed. Cheap checks come before costly work."""

import copy
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, cached_property, partial
from pathlib import Path

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from torchtrain.builder import build_model, fit_vocabulary, shape_of_source
from torchtrain.checkpoint.changes import honoured_changes, refuse_other_run
from torchtrain.checkpoint.claim import claim_folders
from torchtrain.checkpoint.find import Found, clear_the_way, verified, with_newest_valid
from torchtrain.checkpoint.manifest import TOKENIZER_FOLDER, Manifest, Progress
from torchtrain.checkpoint.named import checkpoint_at
from torchtrain.checkpoint.save import Saver
from torchtrain.checkpoint.store import Store
from torchtrain.checkpoint.tensors import SavedTensors
from torchtrain.config import JobConfig, dump_config
from torchtrain.config.degrees import check_context
from torchtrain.config.reading import TokenizerSection
from torchtrain.datasets import Corpus, Tokenizer
from torchtrain.errors import UserError
from torchtrain.files import replace_text
from torchtrain.metrics.hardware import peak_flops
from torchtrain.metrics.meter import Meter
from torchtrain.metrics.outputs import Outputs
from torchtrain.models import LlamaConfig
from torchtrain.optim.update import Optimizer
from torchtrain.parallelisms import ParallelDims
from torchtrain.pretrained.model_source import ModelSource, open_source
from torchtrain.pretrained.starting_weights import refuse_for_own_model, resume_frozen, start_from, stored_state
from torchtrain.runtime.device import compute_dtype, deterministic_kernels, device_name, set_up_device
from torchtrain.runtime.environment import Ranks
from torchtrain.runtime.malloc import keep_freed_memory
from torchtrain.runtime.peers import Peers, join_job
from torchtrain.training.feed import Feed
from torchtrain.training.own_model import BuildModel, build_own_model

logger = logging.getLogger(__name__)

MakeOptimizers = Callable[[nn.Module, JobConfig], Sequence[torch.optim.Optimizer]]


@dataclass(frozen=True)
class Run:
    """A run in progress, on one rank."""

    config: JobConfig  # with the global batch size and the number of steps filled in
    model: nn.Module
    mesh: DeviceMesh
    device: torch.device
    optimizer: Optimizer  # its `optimizers` are torch's
    feed: Feed
    peers: Peers
    found: Found | None  # the checkpoint that it resumed from
    manifest: Manifest  # all of a checkpoint but its tensors, with the live progress
    saver: Saver
    meter: Meter

    @cached_property  # slicing a mesh is too slow for each step
    def dp(self) -> DeviceMesh:
        return self.mesh["dp"]

    @property
    def corpus(self) -> Corpus:
        return self.feed.corpus

    @property
    def tokenizer(self) -> Tokenizer:
        return self.corpus.tokenizer

    @property
    def progress(self) -> Progress:
        return self.manifest.progress


@contextmanager
def start_run(
    config: JobConfig, build: BuildModel | None = None, make_optimizers: MakeOptimizers | None = None
) -> Iterator[Run]:
    """Nothing here changes what an earlier run has left."""
    config = config.model_copy(deep=True)
    if build:
        refuse_for_own_model(config)
    store = Store(config.dump_folder / Path(config.checkpoint.folder).expanduser())
    if name := config.checkpoint.branch_from:
        trunk = Path(os.path.abspath(os.path.expanduser(name)))  # no look-up yet, which NFS would remember
        if trunk == Path(os.path.abspath(config.dump_folder)) or trunk.is_relative_to(os.path.abspath(store.folder)):
            raise UserError(f'checkpoint.branch_from = "{name}" is this run. Give the branch its own job.dump_folder.')
    with ExitStack() as stack:
        dims, device, peers = join_ranks(config, stack)
        stack.enter_context(claim_folders(config.dump_folder, store if config.checkpoint.enable else None, peers))
        assemble = partial(_assemble, config, build, make_optimizers, store, dims, device, peers)
        run = with_newest_valid(store, config, peers, assemble)
        _log_start(run)
        peers.limit_waits(run.mesh, run.model)
        yield run


def _assemble(
    config: JobConfig,
    build: BuildModel | None,
    make_optimizers: MakeOptimizers | None,
    store: Store,
    dims: ParallelDims,
    device: torch.device,
    peers: Peers,
    found: Found | None,
) -> Run:
    """Damage to a checkpoint's tensors shows only as they are loaded. This is then called again, with an older one."""
    config = config.model_copy(deep=True)
    if branch := bool(config.checkpoint.branch_from and not found):
        found = _branch_point(config, peers)
    if found and found.manifest.config.job.config_version < config.job.config_version:
        config.job.config_version = found.manifest.config.job.config_version  # newer defaults do not apply to it
    source = None
    if config.model.init_from and not found:  # a resumed run takes at most its frozen weights from there
        source = open_source(config.model.init_from, peers, own_model=build is not None)
    shape, tokenizer = _shape_and_tokenizer(config, found, source, own_model=build is not None, branch=branch)
    if not build:
        check_context(config.parallelism.context_parallel_degree, dims.dp, shape.n_heads, dims.tp)
    feed = Feed(config, tokenizer, shape.vocab_size, dims.dp, found, peers, branch=branch)
    manifest = _make_manifest(config, shape, feed, found, source, peers, branch=branch)

    mesh = dims.build_mesh(device.type)
    if build:
        model = build_own_model(build, config, manifest.shape.vocab_size, mesh, device)
        manifest = replace(manifest, own_model=type(model).__name__.removeprefix("FSDP"))
    else:
        model = build_model(manifest.shape, config, mesh, device)
    optimizer = _make_optimizer(model, config, device, make_optimizers)
    if found:
        manifest = resume_frozen(model, found.path, manifest, peers)
        _resume(found, config, model, optimizer, peers)
    elif source:
        manifest = start_from(source, model, manifest, feed.corpus.tokenizer)
    elif not build:
        model.init_weights(config.training.seed)  # type: ignore[operator]

    saver = Saver(config.checkpoint, store, feed.corpus.tokenizer, peers)
    meter = Meter(device, mesh.size(), _seconds_at_peak(model, config, device))
    return Run(config, model, mesh, device, optimizer, feed, peers, found, manifest, saver, meter)


def take_over_folder(run: Run, outputs: Outputs) -> None:
    """Change what earlier starts left in the dump folder: the metrics, the config, and checkpoints in the way."""
    config, folder = run.config, run.config.dump_folder
    with run.peers.together(f"write to {folder}", patient=True):
        if run.peers.rank == 0 and config.checkpoint.enable:  # first, as a half-written checkpoint may fill the disk
            run.saver.store.sweep()
    outputs.open(went_back=bool(run.found and "abandoned" in run.found.in_the_way.values()))
    for_any_mesh = config.model_copy(deep=True)
    for_any_mesh.parallelism.data_parallel_degree, for_any_mesh.checkpoint.load_step = -1, None
    with run.peers.together(f"write to {folder}", patient=True):
        if run.peers.rank == 0:
            replace_text(folder / "config.toml", dump_config(for_any_mesh))
            if config.checkpoint.enable:
                clear_the_way(run.saver.store, run.found)


def join_ranks(config: JobConfig, stack: ExitStack) -> tuple[ParallelDims, torch.device, Peers]:
    """Take this rank's device and connect to the others, until `stack` closes."""
    ranks, degrees = Ranks.from_environment(), config.parallelism
    dims = ParallelDims(degrees.dp_size(ranks.size), degrees.tensor_parallel_degree, ranks.size)
    device = set_up_device(config.job.device, ranks)
    stack.enter_context(keep_freed_memory(device.type))
    stack.enter_context(torch.random.fork_rng([device] * (device.type == "cuda")))  # the caller keeps its own numbers
    if config.training.deterministic:
        stack.enter_context(deterministic_kernels())
    return dims, device, stack.enter_context(join_job(device, ranks, config.job.timeout_seconds, config.dump_folder))


def _branch_point(config: JobConfig, peers: Peers) -> Found:
    """The other run's checkpoint, as the start of a run with a name and metrics of its own."""
    name, path = config.checkpoint.branch_from or "", None
    with peers.together(f"find {name}"):
        if peers.rank == 0 and not (path := checkpoint_at(Path(name).expanduser())):
            raise UserError(f'checkpoint.branch_from = "{name}" has no checkpoint. Name a dump folder or a checkpoint.')
    path = peers.from_first(path)
    assert path is not None
    manifest = verified(path, peers)
    progress = replace(manifest.progress, run_name=_new_run_name(peers), unwritten_row=None, last_row={}, peaks={})
    return Found(path, replace(manifest, progress=progress))


def _new_run_name(peers: Peers) -> str:
    return peers.from_first(datetime.now().strftime("%Y%m%d-%H%M%S-%f")[:-3])


def _shape_and_tokenizer(
    config: JobConfig, found: Found | None, source: ModelSource | None, *, own_model: bool, branch: bool
) -> tuple[LlamaConfig, TokenizerSection]:
    """The vocabulary's size is still to be fitted to the tokenizer."""
    tokenizer = config.tokenizer
    if found:
        base = found.manifest.shape if own_model else found.manifest.llama_shape(found.path)
        shape = config.model.shape(base if config.model.init_from else None)
        early = replace(shape, vocab_size=config.model.vocab_size or base.vocab_size)
        refuse_other_run(found.path, found.manifest, config, early, branch=branch)
        # A tokenizer that was trained, downloaded or has since moved is taken from the checkpoint.
        is_here = tokenizer.path and Path(tokenizer.path).expanduser().exists()
        if tokenizer == found.manifest.config.tokenizer and not is_here:
            tokenizer = TokenizerSection(path=str(found.path / TOKENIZER_FOLDER))
    elif source:
        shape = shape_of_source(config.model, source.shape)
        if tokenizer.path is None:
            if source.tokenizer_path is None:
                raise UserError(f'model.init_from = "{config.model.init_from}" has no tokenizer. Set tokenizer.path.')
            tokenizer = tokenizer.model_copy(update={"path": str(source.tokenizer_path)})
    else:
        shape = config.model.shape()
    shape.check_tensor_parallel_degree(config.parallelism.tensor_parallel_degree)
    return shape, tokenizer


def _make_manifest(
    config: JobConfig,
    shape: LlamaConfig,
    feed: Feed,
    found: Found | None,
    source: ModelSource | None,
    peers: Peers,
    *,
    branch: bool,
) -> Manifest:
    shape = fit_vocabulary(shape, config.model, feed.corpus.tokenizer.vocab_size, len(config.tokenizer.add_tokens))
    if found:
        refuse_other_run(found.path, found.manifest, config, shape, branch=branch)
        if branch and config.training.steps <= (step := found.manifest.progress.step):
            raise UserError(f"{found.path} is at step {step}, and a branch goes on from there. Raise training.steps.")
        progress, inherited = copy.deepcopy(found.manifest.progress), found.manifest.inherited
    else:
        progress = Progress(_new_run_name(peers))
        inherited = source.inherited if source else {}
    return Manifest(progress, config, shape, feed.fingerprints, inherited=inherited)


def _make_optimizer(
    model: nn.Module, config: JobConfig, device: torch.device, make: MakeOptimizers | None
) -> Optimizer:
    optimizers = make(model, config) if make else None
    if make and not isinstance(optimizers, Sequence):
        raise UserError(f"the function that makes the optimizers returned {type(optimizers).__name__}, not a list.")
    dtype, training = compute_dtype(config.training.precision, device.type), config.training
    return Optimizer(
        model,
        config.optimizer,
        max_norm=training.max_norm,
        scale_loss=dtype == torch.float16,
        spike_factor=training.spike_factor,
        dtype=dtype,
        optimizers=optimizers,
    )


def _resume(found: Found, config: JobConfig, model: nn.Module, optimizer: Optimizer, peers: Peers) -> None:
    if (now := config.optimizer.name) != (before := found.manifest.config.optimizer.name) and "Muon" in (now, before):
        raise UserError(
            f'cannot go on from {found.path}: optimizer.name is "{now}", and was "{before}", which keeps other state. '
            f'Change that back, or start a new run from its weights with model.init_from = "{found.path}".'
        )
    saved = SavedTensors(found.path, peers, found.manifest)
    optimizer.prepare_to_load(saved.names, found.manifest.optimizer)
    saved.read({"model": stored_state(model, found.manifest), "optimizer": optimizer.state_dict()})


def _seconds_at_peak(model: nn.Module, config: JobConfig, device: torch.device) -> Callable[[int], float] | None:
    peak = peak_flops(device_name(device), compute_dtype(config.training.precision, device.type))
    flops_per_token = getattr(model, "flops_per_token", None)  # a user's own model need not have it
    return cache(lambda seq_len: flops_per_token(seq_len) / peak) if peak and flops_per_token else None


def _log_start(run: Run) -> None:
    config, training, (dp, tp) = run.config, run.config.training, run.mesh.shape
    if config.job.description:
        logger.info(config.job.description)
    for note in config.notes:
        logger.warning(note)
    precision = str(compute_dtype(training.precision, run.device.type)).removeprefix("torch.")
    replicas = config.parallelism.data_parallel_replicate_degree
    hybrid = f" in {replicas} replicas" if replicas > 1 else ""
    if (context := config.parallelism.context_parallel_degree) > 1:
        hybrid += f", each sequence split over {context} dp ranks"
    logger.info(f"mesh: dp {dp} x tp {tp}{hybrid}, device: {device_name(run.device)}, precision: {precision}")
    name = run.manifest.own_model or config.model.init_from or config.model.flavor
    total = sum(p.numel() for p in run.model.parameters())
    trained = sum(p.numel() for p in run.optimizer.parameters.values())
    logger.info(f"model: {name}, {total:,} parameters" + f", of which {trained:,} train" * (trained < total))
    if run.found:
        is_own = run.found.path.parent == run.saver.store.folder
        logger.info(f"{'resumed' if is_own else 'branched'} from {run.found.path}")
        for change in honoured_changes(run.found.manifest.config, config):
            logger.info(f"changed since that checkpoint: {change}")
    run.feed.log_start(run.mesh)
