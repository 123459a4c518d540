"""From a config to a run that is ready for its next step, new or resumed. Cheap checks come before costly work."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import torch
from torch.distributed.device_mesh import DeviceMesh

from torchtrain.builder import build_model, fit_vocabulary, shape_of_source
from torchtrain.checkpoint.changes import honoured_changes, refuse_other_data, refuse_other_run
from torchtrain.checkpoint.claim import check_shared, claim_folder
from torchtrain.checkpoint.find import Found, clear_the_way, find_checkpoint
from torchtrain.checkpoint.manifest import TOKENIZER_FOLDER, Manifest, Progress
from torchtrain.checkpoint.save import Saver
from torchtrain.checkpoint.store import Store, replace_text
from torchtrain.checkpoint.tensors import State, read_tensors
from torchtrain.config import JobConfig, dump_config
from torchtrain.datasets import Corpus, prepare_corpus
from torchtrain.errors import UserError
from torchtrain.metrics.hardware import peak_flops
from torchtrain.metrics.meter import Meter
from torchtrain.metrics.outputs import Outputs
from torchtrain.models import Llama, LlamaConfig
from torchtrain.optim.update import Optimizer
from torchtrain.parallelisms import ParallelDims
from torchtrain.pretrained.model_source import ModelSource, open_source
from torchtrain.runtime.device import compute_dtype, deterministic_kernels, device_name, set_up_device
from torchtrain.runtime.environment import Ranks
from torchtrain.runtime.peers import Peers, join_job

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    config: JobConfig
    batch_size: int
    device: torch.device
    dp: DeviceMesh
    peers: Peers
    corpus: Corpus
    model: Llama
    optimizer: Optimizer
    state: State  # the live weights and moments
    manifest: Manifest  # the rest of a checkpoint, with the live progress
    saver: Saver
    meter: Meter
    outputs: Outputs


@contextmanager
def start_run(config: JobConfig) -> Iterator[Run]:
    ranks, folder, training = Ranks.from_environment(), config.dump_folder, config.training
    dims = ParallelDims(config.parallelism.dp_size(ranks.size), config.parallelism.tensor_parallel_degree, ranks.size)
    device = set_up_device(config.job.device, ranks)
    store = Store(folder / Path(config.checkpoint.folder).expanduser())
    with ExitStack() as stack:
        if training.deterministic:
            stack.enter_context(deterministic_kernels())
        peers = stack.enter_context(join_job(device, ranks, config.job.timeout_seconds))
        stack.enter_context(claim_folder(folder, peers))
        found = None
        if config.checkpoint.enable:
            if not store.folder.resolve().is_relative_to(folder.resolve()):
                stack.enter_context(claim_folder(store.folder, peers))
            check_shared(store.folder, peers)
            found = find_checkpoint(store, config, peers)
        # A resumed run has all that it needs from `init_from` in its own checkpoint.
        source = open_source(config.model.init_from, peers) if config.model.init_from and not found else None
        shape, corpus, fingerprints = _shape_and_data(config, found, source, peers)
        saved_size = found.manifest.config.training.global_batch_size if found else None
        batch_size = training.sequences_a_step(dims.dp, saved_size)
        config = config.model_copy(deep=True)
        config.training.global_batch_size = batch_size

        mesh = dims.build_mesh(device.type)
        dtype = compute_dtype(training.precision, device.type)
        _log_start(config, dims, device, dtype, shape)
        model = build_model(shape, config, mesh, device)
        optimizer = Optimizer(model, config.optimizer, max_norm=training.max_norm, scale_loss=dtype == torch.float16)
        state = {"model": dict(model.named_parameters()), "optimizer": optimizer.state_dict()}
        if found:
            read_tensors(state, found.path, peers)
            progress = replace(found.manifest.progress)
            logger.info(f"resumed from {found.path}")
            for change in honoured_changes(found.manifest.config, config):
                logger.info(f"changed since that checkpoint: {change}")
        else:
            source.load_into(model) if source else model.init_weights(training.seed)
            progress = Progress(peers.from_first(datetime.now().strftime("%Y%m%d-%H%M%S-%f")[:-3]))
        _log_data(config, corpus, progress, batch_size)

        # Only now that nothing can refuse the run does it change what earlier ones left.
        outputs = Outputs(
            config.metrics,
            folder,
            progress,
            peers,
            last_step=training.steps,
            went_back=bool(found and "abandoned" in found.in_the_way.values()),
            settings=config.model_dump(exclude_none=True),
        )
        stack.callback(outputs.close)
        with peers.together(f"write to {folder}", patient=True):
            if peers.rank == 0:
                replace_text(folder / "config.toml", _for_any_mesh(config))
                if config.checkpoint.enable:
                    clear_the_way(store, found, config.checkpoint.keep_latest_k)
        peak = peak_flops(device_name(device), dtype)
        meter = Meter(
            progress,
            mesh,
            device,
            batch_size=batch_size,
            seq_len=training.seq_len,
            max_skipped=training.max_skipped_steps,
            peak_tokens_per_s=peak and peak / shape.flops_per_token(training.seq_len),
        )
        inherited = found.manifest.inherited if found else source.inherited if source else {}
        manifest = Manifest(progress, config, shape, fingerprints, inherited=inherited)
        saver = Saver(config.checkpoint, store, corpus.tokenizer, peers)
        peers.limit_waits(mesh, model)
        yield Run(
            config,
            batch_size,
            device,
            mesh["dp"],
            peers,
            corpus,
            model,
            optimizer,
            state,
            manifest,
            saver,
            meter,
            outputs,
        )


def _shape_and_data(
    config: JobConfig, found: Found | None, source: ModelSource | None, peers: Peers
) -> tuple[LlamaConfig, Corpus, dict[str, str]]:
    tokenizer = config.tokenizer.model_copy()
    if found:
        saved = found.manifest
        shape = config.model.shape(saved.shape if config.model.init_from else None)
        early = replace(shape, vocab_size=config.model.vocab_size or saved.shape.vocab_size)
        refuse_other_run(found.path, saved, config, early)
        # A tokenizer that was trained, downloaded or has since moved is taken from the checkpoint.
        if tokenizer == saved.config.tokenizer and not (tokenizer.path and Path(tokenizer.path).expanduser().exists()):
            tokenizer = type(tokenizer)(path=str(found.path / TOKENIZER_FOLDER))
    elif source:
        shape = shape_of_source(config.model, source.shape)
        if tokenizer.path is None:
            if source.tokenizer_path is None:
                raise UserError(f'model.init_from = "{config.model.init_from}" has no tokenizer. Set tokenizer.path.')
            tokenizer = type(tokenizer)(path=str(source.tokenizer_path))
    else:
        shape = config.model.shape()
    shape.check_tensor_parallel_degree(config.parallelism.tensor_parallel_degree)

    with peers.together("prepare the data", patient=True):
        corpus = prepare_corpus(
            config.data,
            tokenizer,
            config.validation,
            seq_len=config.training.seq_len,
            default_vocab_size=shape.vocab_size,
            rank=peers.rank,
            size=peers.size,
        )
    fingerprints = {"tokenizer": corpus.tokenizer.fingerprint, "data": corpus.train.fingerprint}
    validation = "" if corpus.validation is None else corpus.validation.fingerprint
    peers.check_same_data(fingerprints | {"validation data": validation})
    shape = fit_vocabulary(shape, config.model, corpus.tokenizer.vocab_size)
    if found:
        refuse_other_data(found.path, found.manifest, config, fingerprints)
        refuse_other_run(found.path, found.manifest, config, shape)
    return shape, corpus, fingerprints


def _for_any_mesh(config: JobConfig) -> str:
    config = config.model_copy(deep=True)
    config.parallelism.data_parallel_degree, config.checkpoint.load_step = -1, None
    return dump_config(config)


def _log_start(
    config: JobConfig, dims: ParallelDims, device: torch.device, dtype: torch.dtype, shape: LlamaConfig
) -> None:
    if config.job.description:
        logger.info(config.job.description)
    precision = str(dtype).removeprefix("torch.")
    replicas = config.parallelism.data_parallel_replicate_degree
    hybrid = f" in {replicas} replicas" if replicas > 1 else ""
    logger.info(f"mesh: dp {dims.dp} x tp {dims.tp}{hybrid}, device: {device_name(device)}, precision: {precision}")
    logger.info(f"model: {config.model.init_from or config.model.flavor}, {shape.n_parameters:,} parameters")


def _log_data(config: JobConfig, corpus: Corpus, progress: Progress, batch_size: int) -> None:
    training = config.training
    passes = corpus.train.epochs(progress.samples + max(0, training.steps - progress.step) * batch_size)
    alike = len({f"{n:.3g}" for _, n in passes}) == 1  # as they are unless the sources have weights
    epochs = f"{passes[0][1]:.3g} epochs" if alike else ", ".join(f"{n:.3g} epochs of {name}" for name, n in passes)
    logger.info(
        f"data: {corpus.train.n_tokens:,} tokens, vocabulary {corpus.tokenizer.vocab_size:,}; "
        f"{training.steps} steps of {batch_size} x {training.seq_len} make {epochs}"
    )
