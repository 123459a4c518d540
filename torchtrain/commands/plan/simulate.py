"""The real training step as one rank of a job, with no other ranks and no memory behind its tensors."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore

from torchtrain.builder import build_model
from torchtrain.commands.plan.layout import Job
from torchtrain.commands.plan.measure import FakeFloats, Measurement, measuring
from torchtrain.config import JobConfig
from torchtrain.config.chunks import CHUNK_TOKENS
from torchtrain.optim.update import Optimizer
from torchtrain.parallelisms import ParallelDims
from torchtrain.runtime.prefetch import Batch
from torchtrain.training.step import train_step


def simulate(config: JobConfig, job: Job, rank: int) -> Measurement:
    """One step of `job`, which is of this `config`. This process must have no process group."""
    training = config.training.model_copy(update={"compile": False})
    if training.precision == "auto":
        training.precision = "bfloat16"
    config = config.model_copy(update={"training": training})
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=job.dp * job.tp)
    try:
        mesh = ParallelDims(job.dp, job.tp, job.dp * job.tp).build_mesh("cpu")
        with _like_a_gpu() if job.device == "cuda" else nullcontext(), FakeFloats():
            model = build_model(job.shape, config, mesh, torch.device("cpu"))
            scale_loss = training.precision == "float16"
            optimizer = Optimizer(model, config.optimizer, max_norm=training.max_norm, scale_loss=scale_loss)
            batches = [_batch(job) for _ in range(job.n_micro_batches)]
            with measuring(optimizer) as measurement:
                train_step(model, optimizer, batches, mesh["dp"], config.optimizer.lr)
        return measurement
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # it would give an equal mesh of a later job these dead groups


@contextmanager
def _like_a_gpu() -> Iterator[None]:
    """A GPU's chunks and fused norm. The tensors stay the CPU's, since a torch without CUDA cannot even fake a GPU."""
    with mock.patch.dict(CHUNK_TOKENS, cpu=CHUNK_TOKENS["cuda"]), torch.library._scoped_library("aten", "IMPL") as aten:
        # Where it has a kernel, torch does not take the norm apart. Fake tensors never call that kernel.
        aten.impl("_fused_rms_norm", lambda *_: NotImplemented, "CPU")
        yield


def _batch(job: Job) -> Batch:
    tokens, targets = torch.zeros(2, job.rows, job.seq_len, dtype=torch.int64)
    starts = np.arange(job.rows + 1) * job.seq_len
    return Batch(tokens, targets, starts if job.mask_documents else None)
