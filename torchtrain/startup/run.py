"""The order of a start: ranks, checkpoint, data, model, optimizer, weights. Cheap checks come before costly work."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from torchtrain.checkpoint.claim import claim_folders
from torchtrain.checkpoint.find import Found, with_newest_valid
from torchtrain.checkpoint.manifest import Manifest, Progress
from torchtrain.checkpoint.ownership import refuse_to_leave_checkpoints, refuse_to_share_checkpoints
from torchtrain.checkpoint.save import Saver
from torchtrain.checkpoint.store import Store
from torchtrain.config import JobConfig
from torchtrain.config.degrees import ParallelismSection
from torchtrain.datasets import DataLoader, Tokenizer
from torchtrain.errors import UserError, import_extra
from torchtrain.models import LlamaConfig
from torchtrain.models.attention_choice import fastest_flash, refuse_unfused
from torchtrain.models.uncached import Uncached
from torchtrain.optim.balance import balancer_for
from torchtrain.optim.update import Optimizer
from torchtrain.parallelisms.expert_parallel import check_experts_split
from torchtrain.pretrained.saved_adapters import token_rows_of
from torchtrain.runtime.device import compute_dtype
from torchtrain.runtime.peers import Peers
from torchtrain.startup.backend_keys import refuse_backend_keys
from torchtrain.startup.build import fit_vocabulary
from torchtrain.startup.load_data import load_data
from torchtrain.startup.markers import with_markers
from torchtrain.startup.memory import fit_memory
from torchtrain.startup.origin import Origin, find_origin, first_manifest, model_shape, refuse_branch_into_trunk
from torchtrain.startup.own_model import BuildModel, make_model, refuse_other_tensors
from torchtrain.startup.own_probe import refuse_changed_own_model, try_own_model
from torchtrain.startup.probes import probe_code, refuse_changed_model
from torchtrain.startup.ranks import join_ranks
from torchtrain.startup.weights import load_weights

MakeOptimizers = Callable[[nn.Module, JobConfig], Sequence[torch.optim.Optimizer]]


@dataclass(frozen=True)
class Run:
    """A run in progress, on one rank."""

    config: JobConfig  # with the global batch size and the number of steps filled in
    model: nn.Module
    optimizer: Optimizer  # its `optimizers` are torch's
    loader: DataLoader
    mesh: DeviceMesh
    device: torch.device
    peers: Peers  # for the ranks to agree, on the host
    origin: Origin
    manifest: Manifest  # all of a checkpoint but its tensors, with the live progress
    saver: Saver
    degrees_asked: ParallelismSection  # those in `config` are lower while a node is missing

    @cached_property  # slicing a mesh is too slow for each step
    def dp(self) -> DeviceMesh:
        return self.mesh["dp"]

    @property
    def tokenizer(self) -> Tokenizer:
        return self.loader.corpus.tokenizer

    @property
    def progress(self) -> Progress:
        return self.manifest.progress


@contextmanager
def start_run(
    asked: JobConfig,
    build: BuildModel | None = None,
    make_optimizers: MakeOptimizers | None = None,
    own_objective: str | None = None,
) -> Iterator[Run]:
    """`own_objective` is the name of the user's function. Nothing here changes what an earlier run has left."""
    store = Store(asked.checkpoint_folder)
    refuse_branch_into_trunk(asked, store.folder)
    with ExitStack() as stack:
        fitted, dims, device, peers = join_ranks(asked, stack)
        if asked.metrics.enable_wandb:  # which starts only after the first step
            import_extra("wandb", "wandb", "metrics.enable_wandb")
        stack.enter_context(claim_folders(asked.dump_folder, store if asked.checkpoint.enable else None, peers))
        with peers.together(f"list {store.folder}", patient=True):
            if peers.rank == 0 and asked.checkpoint.enable:
                refuse_to_leave_checkpoints(asked, store)
                refuse_to_share_checkpoints(asked, store)

        def start_from(found: Found | None) -> Run:
            """Damage to a checkpoint's tensors shows only as they load. Then this runs again, on an older one."""
            config, origin = find_origin(fitted, found, peers, own_model=bool(build), own_objective=own_objective)
            if make_optimizers and config.optimizer.groups:
                raise UserError(
                    "optimizer.groups applies to the built-in optimizers, not to train(optimizers=...). "
                    "Set optimizer.groups = [], and make the groups in your function."
                )
            shape = model_shape(config, origin, own_model=bool(build))
            shape.check_tensor_parallel_degree(dims.tp)  # before the data, which may take hours
            if not build:  # whose attention may be of any kind
                shape.check_context_parallel_degree(config.parallelism.context_parallel_degree, dims.dp, dims.tp)
                if isinstance(shape, LlamaConfig):
                    refuse_unfused(shape, device, compute_dtype(config.training.precision, device.type))
                else:
                    refuse_backend_keys(shape, config, dims.dp, dims.tp)
            with peers.together("check the model's code", patient=True):
                refuse_changed_model(*origin.checkpoint, config.checkpoint.allow_changed_model)

            config, loader, fingerprints = load_data(config, origin, shape.vocab_size, dims.dp, peers)
            tokenizer = loader.corpus.tokenizer
            shape = fit_vocabulary(shape, config.model, tokenizer.vocab_size, tokenizer.n_added(config.tokenizer))
            manifest = replace(first_manifest(config, origin, shape, fingerprints, peers), own_objective=own_objective)
            manifest = with_markers(manifest, origin.source, loader.corpus)
            probe = probe_code(shape, config, peers, is_own=bool(build), masks_documents=loader.masks_documents)
            manifest = replace(manifest, probe=probe)

            if manifest.inherited.get("published"):  # unrecorded, so that each start fits its own device
                config = fit_memory(config, shape, dims.dp, device, peers)
                loader.micro_batch_size = config.training.micro_batch_size

            mesh = dims.build_mesh(device.type)
            model = make_model(build, shape, config, mesh, device, token_rows_of(manifest))
            if build:
                manifest = replace(manifest, own_model=type(model).__name__.removeprefix("FSDP"))
                if config.validation.prompts:
                    Uncached(model, config.training.seq_len)  # which refuses a model that gives no logits
                if origin.source:
                    refuse_other_tensors(model, origin.source)
            if not config.objective.teacher:  # which may have the experts
                check_experts_split(model, config.parallelism.expert_parallel_degree)
            optimizer = make_optimizer(model, config, device, make_optimizers)
            manifest = load_weights(origin, model, optimizer, manifest, tokenizer, peers)
            if build:
                refuse_changed_own_model(origin, model, shape, config, tokenizer, mesh)
                try_own_model(model, manifest, mesh)
            saver = Saver(config.checkpoint, store, tokenizer, peers)
            return Run(
                config, model, optimizer, loader, mesh, device, peers, origin, manifest, saver, asked.parallelism
            )

        run = with_newest_valid(store, fitted, peers, start_from)
        if isinstance(run.manifest.shape, LlamaConfig):
            dtype, masked = compute_dtype(run.config.training.precision, device.type), run.loader.masks_documents
            stack.enter_context(fastest_flash(run.manifest.shape, device, dtype, documents=masked))
        peers.limit_waits(run.mesh, run.model)
        yield run


def make_optimizer(
    model: nn.Module, config: JobConfig, device: torch.device, make: MakeOptimizers | None = None
) -> Optimizer:
    optimizers = make(model, config) if make else None
    if make and not isinstance(optimizers, Sequence):
        raise UserError(f"the function that makes the optimizers returned {type(optimizers).__name__}, not a list.")
    if others := [type(each).__name__ for each in optimizers or () if not hasattr(each, "param_groups")]:
        raise UserError(f"{others[0]} is not an optimizer. Return only those: [lr_scheduler] sets their schedule.")
    dtype, training = compute_dtype(config.training.precision, device.type), config.training
    return Optimizer(
        model,
        config.optimizer,
        max_norm=training.max_norm,
        scale_loss=dtype == torch.float16,
        spike_factor=training.spike_factor,
        dtype=dtype,
        optimizers=optimizers,
        balancer=balancer_for(model, config),
    )
