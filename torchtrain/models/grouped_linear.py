"""A linear layer for each expert, in one product."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import register_flop_formula

from torchtrain.models.initialisation import Normal
from torchtrain.placement import local


class GroupedLinear(nn.Module):
    """Takes rows that are sorted by expert, and where each expert's rows end. Computes in its input's type."""

    def __init__(self, n_experts: int, inputs: int, outputs: int, *, init: Normal) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(n_experts, outputs, inputs))
        self.init = {"weight": init}

    def extra_repr(self) -> str:
        return "experts={}, outputs={}, inputs={}".format(*self.weight.shape)

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        return grouped_linear(x, self.weight, ends)


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """`F.linear(x[ends[i - 1] : ends[i]], weight[i])` for each i, joined."""
    weight = local(weight).to(x.dtype)  # under expert parallelism, this rank's experts
    outputs = weight.size(1)
    more_outputs, more_inputs = (-size % (16 // x.dtype.itemsize) for size in weight.shape[1:])
    if not (more_outputs or more_inputs):
        return _grouped_mm(x.contiguous(), weight.mT, ends)
    # The kernels need each row to start on a multiple of 16 bytes.
    x, weight = F.pad(x, (0, more_inputs)), F.pad(weight, (0, more_inputs, 0, more_outputs))
    return _grouped_mm(x.contiguous(), weight.mT, ends)[:, :outputs]


# An operator of our own, since torch's can be compiled, or run on fake tensors, only in bfloat16.
@torch.library.custom_op("torchtrain::grouped_mm", mutates_args=())
def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor, is_gradient: bool = False) -> Tensor:
    """A stack `b` groups the rows of `a`. A matrix `b` groups the sum, and the result is a stack."""
    if not a.numel():
        return _empty_product(a, b, ends).zero_()
    if a.device.type != "cpu" or (is_gradient and a.dtype == torch.float32):
        return F.grouped_mm(a, b, offs=ends)
    # torch's CPU kernel rounds by the number of rows, so a token's result would depend on how many others chose its
    # expert. In 16 bits it also builds code for each new number, which takes longer than the product.
    out, spans = _empty_product(a, b, ends), list(pairwise([0, *ends.tolist()]))
    if b.ndim == 3:
        _multiply_by_tiles(a, b, out, spans)
    else:
        for i, (start, end) in enumerate(spans):
            torch.mm(_padded(a.T[start:end], 64).T, _padded(b[start:end], 64), out=out[i])
    return out


def _multiply_by_tiles(a: Tensor, stack: Tensor, out: Tensor, spans: list[tuple[int, int]]) -> None:
    """Every product has the same number of rows. Those beyond an expert's own are overwritten by the next experts."""
    mean_load = len(a) / len(stack)
    tile = 256 if mean_load > 180 else 64 if mean_load > 22 else 16
    for matrix, (start, end) in zip(stack, spans, strict=True):
        for first in range(start, end, tile):
            rows = slice(first, first + tile)
            if rows.stop <= len(a):
                torch.mm(a[rows], matrix, out=out[rows])
            else:
                out[rows] = (_padded(a[rows], tile) @ matrix)[: len(a) - first]


def _padded(rows: Tensor, multiple: int) -> Tensor:
    return torch.cat([rows, rows.new_zeros(-len(rows) % multiple, rows.size(1))])


@_grouped_mm.register_fake
def _empty_product(a: Tensor, b: Tensor, ends: Tensor, is_gradient: bool = False) -> Tensor:
    stack = () if b.ndim == 3 else (ends.size(0),)
    return a.new_empty(*stack, a.size(0), b.size(-1))


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    x, stack, ends, _ = inputs
    ctx.save_for_backward(x if stack.requires_grad else None, stack, ends)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, stack, ends), grad = ctx.saved_tensors, grad.contiguous()
    for_x = _grouped_mm(grad, stack.mT, ends, is_gradient=True) if ctx.needs_input_grad[0] else None
    for_stack = _grouped_mm(grad.T, x, ends, is_gradient=True).mT if ctx.needs_input_grad[1] else None
    return for_x, for_stack, None, None


_grouped_mm.register_autograd(_gradients, setup_context=_save)


@register_flop_formula(torch.ops.torchtrain.grouped_mm)
def _flops(a: torch.Size, b: torch.Size, *args: Any, **kwargs: Any) -> int:
    return 2 * a[0] * a[1] * b[-1]
