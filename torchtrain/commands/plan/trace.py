"""All that a plan knows of the model: one forward and backward pass through a short copy of it, on fake tensors."""

from collections import Counter
from dataclasses import replace
from functools import cache, partial
from itertools import count, groupby
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from torchtrain.commands.plan.layout import Job
from torchtrain.commands.plan.measure import FakeFloats, Measurement, sent
from torchtrain.commands.plan.simulate import fake_batch, fake_rank, loss_chunk, meta_model, optimizer_of
from torchtrain.config.degrees import divisors
from torchtrain.config.schema import ActivationCheckpoint
from torchtrain.parallelisms.reductions import local
from torchtrain.training.batch import call_model

# By unit: each parameter's shape on a tp rank, and the bytes per number of its weight, gradient and state.
Parameters = dict[str, list[tuple[torch.Size, np.ndarray]]]


class Stage(NamedTuple):
    """One FSDP unit's forward or backward. The unit "" is the rest of the model.

    Bytes come as four parts: fixed, per sequence, per token of the loss's chunk, and the gradients among the fixed.
    """

    unit: str
    backward: bool
    copies: int  # in the whole model
    live: np.ndarray  # bytes gained since the stage's start: after each operator, and last at its end
    sent: np.ndarray  # over tp


class Trace(NamedTuple):
    stages: list[Stage]
    parameters: Parameters


class Outline(NamedTuple):
    n_parameters: int
    flops_per_token: int
    short: Job  # with as few blocks as include one of each kind
    copies: dict[str, int]  # how many of the whole model's FSDP units each unit of the short one stands for
    saved_bytes: int  # of a checkpoint


@cache
def outline(job: Job) -> Outline:
    """`job` is an `unsharded` one. Blocks are of one kind if they print alike and have like parameters."""
    with fake_rank(job) as mesh:
        model = meta_model(job, mesh)
    kinds = [repr((block, [(p.shape, p.requires_grad) for p in block.parameters()])) for block in model.layers]
    totals = sum(p.numel() for p in model.parameters()), model.flops_per_token(job.seq_len)
    blocks = Counter(map(kinds.index, kinds))
    short = replace(job, shape=replace(job.shape, n_layers=max(blocks) + 1))
    with fake_rank(replace(short, dp=2)) as mesh:
        units = [name for name, module in meta_model(short, mesh).named_modules() if isinstance(module, FSDPModule)]
    copies = {unit: blocks[int(unit.split(".")[1])] if unit.startswith("layers.") else 1 for unit in units}
    with fake_rank(short) as mesh:
        parameters = _parameters(meta_model(short, mesh), short, copies)
    saved = sum(copies[unit] * shape.numel() * sizes[1:].sum() for unit in units for shape, sizes in parameters[unit])
    return Outline(*totals, short, copies, round(saved))


def trace(job: Job) -> Trace:
    """FSDP is left out, so that one trace serves any dp, replicas and micro-batch."""
    return _traces(job.unsharded, job.tp, job.dp > 1 and job.precision != "float32")[job.activation_checkpoint]


@cache
def _traces(job: Job, tp: int, fsdp_casts: bool) -> dict[str, Trace]:
    """All modes on one mesh, so that DTensor works out each operator's sharding only once."""
    short, copies = outline(job).short, outline(job).copies
    with fake_rank(replace(short, tp=tp)) as mesh:
        jobs = {mode: replace(short, activation_checkpoint=mode) for mode in get_args(ActivationCheckpoint)}
        return {mode: _record(meta_model(each, mesh), each, copies, fsdp_casts) for mode, each in jobs.items()}


def _parameters(model: Any, job: Job, copies: dict[str, int]) -> Parameters:
    parameters: Parameters = {unit: [] for unit in copies}
    state = optimizer_of(model, job).state_dict()["state"]
    for name, p in model.named_parameters():
        moments = sum(local(x).nbytes for x in state.get(name, {}).values() if x.ndim) / local(p).numel()
        unit = max((unit for unit in copies if not unit or name.startswith(f"{unit}.")), key=len)
        parameters[unit].append((local(p).shape, np.array([p.itemsize, p.itemsize * p.requires_grad, moments])))
    return parameters


def _record(model: Any, job: Job, copies: dict[str, int], fsdp_casts: bool) -> Trace:
    parameters = _parameters(model, job, copies)
    if fsdp_casts:
        model.to(getattr(torch, job.precision))
    with FakeFloats():
        recorder = _Recorder(model.to_empty(device="cpu"), copies, job.seq_len)
        batch = fake_batch(job, recorder.rows)
        with loss_chunk(recorder.chunk), recorder.counting(model.parameters()):
            call_model(model, batch).objective.backward()
    return Trace(recorder.stages(copies), parameters)


class _Recorder(Measurement):
    """Tells from a tensor's size what it grows with, as `rows` and `chunk` are numbers that divide no fixed size."""

    def __init__(self, model: nn.Module, units: dict[str, int], seq_len: int) -> None:
        super().__init__()
        sizes = [8 * seq_len, *(8 * local(p).numel() for p in model.parameters())]
        primes = (n for n in count(11) if len(divisors(n)) == 2)
        self.rows = next(n for n in primes if all(size % n and size % (n * seq_len - 1) for size in sizes))
        self.chunk = self.rows * seq_len - 1
        self._stage, self._gradients = ("", False), np.zeros(4)
        self._operators: list[tuple[tuple[str, bool], np.ndarray, np.ndarray, np.ndarray]] = []
        for unit in filter(None, units):
            model.get_submodule(unit).register_forward_pre_hook(partial(self._enter, unit))
            model.get_submodule(unit).register_forward_hook(partial(self._leave, unit))
        for p in model.parameters():
            if p.requires_grad:
                p.register_post_accumulate_grad_hook(self._finish)

    def parts(self, size: int) -> np.ndarray:
        part = 1 if size % self.rows == 0 else 2 if size % self.chunk == 0 else 0
        return np.eye(4)[part] * size / (1, self.rows, self.chunk)[part]

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before = self.live() + self._gradients
        self.collectives.clear()
        result = super().run(op, args, kwargs)
        sends = (sent(kind, len(ranks), self.parts(size)) for kind, ranks, size in self.collectives)
        self._operators.append((self._stage, before, self.live() + self._gradients, sum(sends, np.zeros(4))))
        return result

    def _enter(self, unit: str, module: nn.Module, args: Any) -> None:
        self._stage = unit, False
        if args[0].requires_grad:  # its gradient ends this unit's backward, and may have started the next one's
            args[0].register_hook(lambda _: setattr(self, "_stage", ("", True)) if self._stage[0] == unit else None)

    def _leave(self, unit: str, module: nn.Module, args: Any, output: Tensor) -> None:
        self._stage = "", False
        if output.requires_grad:
            output.register_hook(lambda _: setattr(self, "_stage", (unit, True)))

    def _finish(self, parameter: Any) -> None:
        self._gradients[3] += local(parameter.grad).nbytes

    def stages(self, copies: dict[str, int]) -> list[Stage]:
        groups = [(key, np.array([each[1:] for each in ops])) for key, ops in groupby(self._operators, lambda x: x[0])]
        ends = [*(ops[0, 0] for _, ops in groups[1:]), self.live() + self._gradients]
        return [
            Stage(unit, backward, copies[unit], np.vstack([ops[:, 1], end]) - ops[0, 0], ops[:, 2].sum(0))
            for ((unit, backward), ops), end in zip(groups, ends, strict=True)
            if copies[unit]
        ]
