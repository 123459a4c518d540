"""What the fused loss does to a chunk's logits between its matrix products: eagerly, or compiled.

`log_sum` gives each row's logsumexp. `to_gradient` then overwrites the logits with their softmax times `factor`, plus
`by_target` in the row's `column`. There are two forms, since eager code must work in place to be fast, and the
compiler does best where nothing is kept between its kernels.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchtrain.torch_private import expect_any_length


class Softmax:
    def __init__(self, buffer: Tensor) -> None:
        self.buffer = buffer  # at least float32. Logits of its type are their own buffer

    def log_sum(self, logits: Tensor) -> Tensor:
        top_logit = logits.amax(1, keepdim=True)
        probs = self.buffer[: len(logits)].copy_(logits)
        torch.softmax(probs, 1, out=probs)
        # The top probability is exp(top logit) / sum, which gives the sum with no second pass of exp.
        return top_logit - probs.amax(1, keepdim=True).log()

    def to_gradient(self, logits: Tensor, factor: Tensor, column: Tensor, by_target: Tensor) -> None:
        logits.copy_(self.buffer[: len(logits)].mul_(factor).scatter_add_(1, column, by_target))


class CompiledSoftmax:
    """16-bit logits take two kernels, whose float32 values never reach memory."""

    def __init__(self, backend: str) -> None:
        self.backend = backend

    def log_sum(self, logits: Tensor) -> Tensor:
        self.top_logit, self.total = self._run(_top_and_total, logits)
        return self.top_logit + self.total.log()

    def to_gradient(self, logits: Tensor, factor: Tensor, column: Tensor, by_target: Tensor) -> None:
        factor = factor / self.total
        if logits.dtype == factor.dtype:
            logits.mul_(factor).scatter_add_(1, column, by_target)
            return
        at_target = (logits.gather(1, column) - self.top_logit).exp() * factor + by_target
        self._run(_scaled_exp, logits, self.top_logit, factor)
        # Not scatter_, which on a CPU copies all of a 16-bit tensor to float32 and back.
        logits[torch.arange(len(logits), device=logits.device)[:, None], column] = at_target.to(logits.dtype)

    def _run(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        tensors = tuple(x.detach() for x in tensors)  # the compiler would also guard on what a view was cut from
        expect_any_length(*tensors)
        return _compiled(function, self.backend)(*tensors)


@cache
def _compiled(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    return torch.compile(function, backend=backend)


def _top_and_total(logits: Tensor) -> tuple[Tensor, Tensor]:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    top_logit = wide.amax(1, keepdim=True)
    exps = (wide - top_logit).exp()
    if logits.dtype == wide.dtype:  # nothing is rounded, and a second exp would cost a CPU more than this store
        logits.copy_(exps)
    return top_logit, exps.sum(1, keepdim=True)


def _scaled_exp(logits: Tensor, top_logit: Tensor, factor: Tensor) -> None:
    logits.copy_((logits - top_logit).exp() * factor)
