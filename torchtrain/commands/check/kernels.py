"""The kernels that training runs, in 16 bits, against plain float32 formulas. On a GPU they have real sizes."""

import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchtrain.commands.check.process_pool import Failed, Skipped
from torchtrain.commands.check.subject import Keys, Subject, joined, own_device
from torchtrain.config import JobConfig
from torchtrain.models import FLAVORS, IGNORE_INDEX, attention, loss
from torchtrain.models.attention_choice import fastest_flash
from torchtrain.objectives import Batch, NextToken
from torchtrain.parallelisms import ParallelDims
from torchtrain.runtime.device import compute_dtype
from torchtrain.startup.build import build_model
from torchtrain.startup.run import Run
from torchtrain.torch_private import TorchDispatchMode
from torchtrain.training.loop import train

# Tokens and width; rows, positions, heads, KV heads and head size; and a block. A GPU's are those of Llama 3.
_LOSS = {"cpu": (70, 32), "cuda": (loss.CHUNK_TOKENS["cuda"] + 1000, 2048)}
_ATTENTION = {"cpu": (2, 200, 4, 2, 16), "cuda": (2, 4096, 32, 8, 128)}
_BLOCK: dict[str, Keys] = {
    "cpu": {"model.dim": 64, "model.n_heads": 4, "model.n_kv_heads": 2, "model.hidden_dim": 96},
    "cuda": {"model.flavor": "llama3-1B", "model.vocab_size": 32000, "training.seq_len": 2048},
}
# Each token takes every expert, so that rounding changes no route.
LAYERS: dict[str, Keys] = {
    "experts": {"model.n_experts": 4, "model.experts_per_token": 4, "model.expert_dim": 128},
    "Gated DeltaNet": {"model.mixer_pattern": "D", "model.delta_key_heads": 2, "model.delta_value_heads": 4},
}
# The error's norm against the tensor's. One rounding to bfloat16 makes 0.002, and a block has dozens in a row.
_TOLERANCE, _BLOCK_TOLERANCE = 0.015, 0.05


def fused_loss(n_rows: int, subject: Subject) -> str:
    """A GPU runs the compiled form too. On a CPU, where that takes long, the compiled block's part covers it."""
    return _judge(subject.pool.run_alone(_loss_errors, subject.pool.device, n_rows), _TOLERANCE)


def attends(documents: bool, windowed: bool, subject: Subject) -> str:
    return _judge(subject.pool.run_alone(_attention_errors, subject.pool.device, documents, windowed), _TOLERANCE)


def attention_kernel(subject: Subject) -> str:
    names = subject.pool.run_alone(_attention_operators, subject.pool.device)
    text = "; ".join(f"{case}: {', '.join(operators) or 'the math kernel'}" for case, operators in names.items())
    if not all(names.values()):
        raise Failed(f"{text}. That one takes memory for the sequence's length squared")
    return text


def compiled_block(subject: Subject) -> str:
    kind = subject.pool.device
    if kind == "cpu" and not shutil.which(os.environ.get("CXX", "g++")):
        raise Skipped("no C++ compiler, which training.compile needs on a CPU. Install g++, or set CXX")
    return _judge_block(subject, {"training.compile": True})


def other_layer(name: str, subject: Subject) -> str:
    return _judge_block(subject, LAYERS[name])


def _judge_block(subject: Subject, keys: Keys) -> str:
    config = subject.new_run({"model.vocab_size": 512, "model.n_layers": 1} | _BLOCK[subject.pool.device] | keys)
    return _judge(subject.pool.run_alone(_block_errors, config), _BLOCK_TOLERANCE)


def no_host_sync(subject: Subject) -> str:
    keys = {"training.steps": 4, "metrics.log_freq": 4, "data.mask_documents": True, "training.micro_batch_size": 4}
    config = subject.new_run(_BLOCK["cpu"] | keys)
    operators, reads = subject.pool.run_alone(_watch_a_step, config)
    if reads:
        raise Failed(f"a step that logs nothing waits for the device, in {', '.join(reads)}")
    return f"none of the {operators:,} operators of a step reads a tensor back"


def _judge(errors: Mapping[str, float], tolerance: float) -> str:
    if wrong := [f"{name} by {error:.2g}" for name, error in errors.items() if not error <= tolerance]:
        raise Failed(f"differs from float32 in {', '.join(wrong[:4])}, where rounding explains at most {tolerance}")
    return f"the result and its gradients are within {max(errors.values()):.1e} of float32"


def _errors(found: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, float]:
    with torch.no_grad():
        return {name: float((found[name].float() - x).norm() / x.norm()) for name, x in expected.items()}


def _short_type(kind: str) -> torch.dtype:
    return compute_dtype("auto", kind) if kind == "cuda" else torch.bfloat16


def _random(device: torch.device, *shapes: tuple[int, ...]) -> list[Tensor]:
    torch.manual_seed(0)
    return [torch.randn(shape, device=device).to(_short_type(device.type)) for shape in shapes]


def _loss_errors(kind: str, n_rows: int) -> dict[str, float]:
    device, (n_tokens, dim) = own_device(kind), _LOSS[kind]
    hidden, weight = _random(device, (n_tokens, dim), (n_rows, dim))
    weight *= dim**-0.5
    targets = torch.randint(n_rows, (n_tokens,), device=device)
    targets[::7], targets[1], targets[2] = IGNORE_INDEX, 0, n_rows - 1
    x, w = (each.float().requires_grad_() for each in (hidden, weight))
    expected = torch.zeros((), device=device)
    for start in range(0, n_tokens, 512):  # in parts, so that a small GPU holds the logits
        part = F.cross_entropy(x[start : start + 512] @ w.T, targets[start : start + 512], reduction="sum")
        part.backward()
        expected += part.detach()
    errors: dict[str, float] = {}
    wanted = {"the loss": expected, "the input's gradient": x.grad, "the weight's gradient": w.grad}
    for backend in (None, "inductor")[: 2 if kind == "cuda" else 1]:
        leaves = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
        total = loss.linear_cross_entropy(*leaves, targets, compile_backend=backend)
        found = dict(zip(wanted, (total, *torch.autograd.grad(total, leaves)), strict=True))
        suffix = " when compiled" if backend else ""
        errors |= {name + suffix: error for name, error in _errors(found, wanted).items()}
    return errors


def _document_starts(rows: int, length: int) -> np.ndarray:
    """Documents of unlike lengths, one of them a single token."""
    return np.array(sorted({1, length // 3, length + length // 2 + 1, *range(0, rows * length + 1, length)}))


def _attend(kind: str, documents: bool, window: int | None = None) -> tuple[list[Tensor], Tensor, Tensor]:
    """q, k and v with their gradients, the output, and the gradient that it got."""
    device, (rows, length, heads, kv_heads, size) = own_device(kind), _ATTENTION[kind]
    *qkv, slope = _random(device, *((rows, length, n, size) for n in (heads, kv_heads, kv_heads, heads)))
    starts = _document_starts(rows, length)
    attend = attention.DocumentAttention(starts, device) if documents else attention.causal_attention
    q, k, v = (x.requires_grad_() for x in qkv)
    out = attend(q, k, v, window)
    out.backward(slope)
    return qkv, out, slope


def _attention_errors(kind: str, documents: bool, windowed: bool) -> dict[str, float]:
    window = _ATTENTION[kind][1] // 4 - 1 if windowed else None
    *_, heads, kv_heads, size = _ATTENTION[kind]
    shape = replace(FLAVORS["debugmodel"], dim=heads * size, n_heads=heads, n_kv_heads=kv_heads, sliding_window=window)
    with fastest_flash(shape, own_device(kind), _short_type(kind), documents=documents):  # as in training
        qkv, out, slope = _attend(kind, documents, window)
    q, k, v = (x.detach().float().requires_grad_() for x in qkv)
    rows, length, heads, size = q.shape
    starts = _document_starts(rows, length) if documents else [0]
    document = torch.as_tensor(np.searchsorted(starts, np.arange(rows * length), "right")).view(rows, length)
    visible, expected = (document[:, :, None] == document[:, None, :]).tril().to(q.device), torch.zeros_like(q)
    visible = visible.triu(1 - (window or length))
    for head in range(heads):
        group = head * k.size(2) // heads
        scores = (q[:, :, head] @ k[:, :, group].mT / size**0.5).where(visible, -torch.inf)
        result = scores.softmax(-1) @ v[:, :, group]
        result.backward(slope[:, :, head].float())
        expected[:, :, head] = result.detach()
    names = ("the output", "q's gradient", "k's gradient", "v's gradient")
    found = dict(zip(names, (out, *(x.grad for x in qkv)), strict=True))
    return _errors(found, dict(zip(names, (expected, q.grad, k.grad, v.grad), strict=True)))


class _Operators(TorchDispatchMode):
    """Each operator's name, with the type of the device that its first argument is on."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[str, str]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append((op.__name__.split(".")[0], args[0].device.type if args and torch.is_tensor(args[0]) else ""))
        return op(*args, **(kwargs or {}))


def _attention_operators(kind: str) -> dict[str, list[str]]:
    found = {}
    for case, documents in (("causal", False), ("documents", True)):
        # The profiler, since the variable-length operator chooses its kernel inside, where a dispatch mode is off.
        with torch.autograd.profiler.profile() as profile:
            _attend(kind, documents)
        names = {event.name.removeprefix("aten::") for event in profile.function_events}
        fused = (name for name in names if name.startswith("_") and "attention" in name and "math" not in name)
        found[case] = sorted(name for name in fused if "backward" not in name)
    return found


def _block_errors(config: JobConfig) -> dict[str, float]:
    """A model of one block, as the trainer builds it: in 16 bits as the config says, and eager in float32."""
    kind, length = config.job.device, config.training.seq_len
    with joined(kind) as (device, _):
        shape, mesh = replace(config.model.shape(), tie_embeddings=False), ParallelDims(1, 1, 1).build_mesh(kind)
        torch.manual_seed(0)
        tokens, targets = torch.randint(shape.vocab_size, (2, 2, length), device=device)
        results: list[dict[str, Any]] = []
        short = {"training.precision": str(_short_type(kind)).removeprefix("torch.")}
        for keys in (short, {"training.precision": "float32", "training.compile": False}):
            model = build_model(shape, config.replace(keys), mesh, device)
            model.init_weights(0)
            results.append({})
            # Only a GPU compiles the attention to documents into the block's graph.
            for starts in (None, _document_starts(2, length))[: 2 if kind == "cuda" else 1]:
                total = NextToken().losses(model, Batch(tokens, targets, starts)).objective
                total.backward()
                tensors = {f"{name}'s gradient": p.grad for name, p in model.named_parameters()} | {"the loss": total}
                suffix = "" if starts is None else " with documents"
                results[-1] |= {name + suffix: x for name, x in tensors.items()}
                model.zero_grad()
        return _errors(*results)


def _watch_a_step(config: JobConfig) -> tuple[int, list[str]]:
    """The third step of a real run. CUDA's own detector also finds copies that wait, and raises an error."""
    operators, kind = _Operators(), config.job.device
    torch.set_num_threads(1)

    def after_step(run: Run, step: int) -> None:
        watching.close()
        if step == 2:
            watching.enter_context(operators)
            if kind == "cuda":
                watching.callback(partial(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode()))
                torch.cuda.set_sync_debug_mode("error")

    with ExitStack() as watching:
        train(config, after_step=after_step)
    reads = {name for name, place in operators.seen if place == kind and name in ("_local_scalar_dense", "nonzero")}
    return len(operators.seen), sorted(reads)
