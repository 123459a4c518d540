"""The output projection fused with what follows it, a chunk of tokens at a time, so that the full logits never exist.

A chunk's gradient of the cross-entropy is known as soon as its softmax is, so forward computes the gradients too and
backward only scales them. That takes the same three matrix products as the plain way. Log-probabilities take a fourth,
since their gradient is known only in backward.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from torchtrain.config.degrees import ceil_div
from torchtrain.constants import IGNORE_INDEX
from torchtrain.errors import UserError
from torchtrain.models.softmax import CompiledSoftmax, Softmax
from torchtrain.placement import onto
from torchtrain.torch_private import is_traced, was_written

# Enough for the matrix products to run at full speed, which on a GPU takes thousands.
CHUNK_TOKENS = {"cpu": 512, "cuda": 4096}


class Losses(NamedTuple):
    """What an objective returns, or a model that trains on more than its loss. Each is a sum over a micro-batch."""

    objective: Tensor  # the sum to differentiate
    logged: Mapping[str, Tensor]  # each is logged as a mean over the step's targets; "loss" must be among them


@dataclass(frozen=True)
class Logits:
    """`to_logits(hidden @ weight.T)`, still to be computed. Under tensor parallelism both tensors are DTensors."""

    hidden: Tensor
    weight: Tensor
    to_logits: Callable[[Tensor], Tensor] = lambda product: product
    compile_backend: str | None = None  # such as "inductor", for what lies between the matrix products
    # `targets != -100`, on the host. With it a GPU computes logits only where there is a target, of which fine-tuning
    # has few. Finding those positions on the GPU would make the host wait.
    has_target: np.ndarray | None = None
    # The ranks of `group` hold the same `hidden` and targets, and each the rows of `weight` from its `vocab_start` on.
    group: dist.ProcessGroup | None = None
    vocab_start: int = 0


Head = Callable[[Logits, Tensor], Tensor | Losses]  # takes the targets too, as `cross_entropy` and `log_probs` do


class Term(Protocol):
    """A term of the objective that needs all of a token's logits. It is logged as `name`, and counts `factor` times."""

    name: str
    factor: float

    def __call__(self, chunk: slice, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Its sum over a chunk of `own_rows`, and that sum's gradient by `logits`, which it must leave as they are."""


def token_losses(log_sum: Tensor, target_logit: Tensor) -> Tensor:
    """Each token's loss, from the logsumexp of its logits. Add a term here: the gradient is derived from this."""
    return log_sum - target_logit


def cross_entropy(
    logits: Logits,
    targets: Tensor,
    *,
    grad_scale: Tensor | float = 1.0,
    z_loss: float = 0.0,
    share: float = 1.0,
    term: Term | None = None,
) -> Losses:
    """The summed loss, in float32, plus `z_loss * logsumexp(logits) ** 2` for each target, which is logged apart.

    `grad_scale` is what the caller will multiply the loss by before backward. It changes no result, but lets float16
    gradients be formed at the scale that keeps them in range. A target beyond the vocabulary gives inf.
    The objective has `share` times the loss, and any `term`.
    """
    own, own_targets, _ = own_rows(logits, targets)
    with torch.autocast(own.hidden.device.type, enabled=False):
        sums = _CrossEntropy.apply(own.hidden, own.weight, own_targets, own, z_loss, grad_scale, share, term)
    objective, loss, z_term, term_sum = (_like(logits.weight, x) for x in sums)
    logged = {"loss": loss, "z_loss": z_term} if z_loss else {"loss": loss}
    return Losses(objective, logged | {term.name: term_sum} if term else logged)


def summed_loss(logits: Logits, targets: Tensor, *, grad_scale: Tensor | float = 1.0) -> Tensor:
    return cross_entropy(logits, targets, grad_scale=grad_scale).objective


def log_probs(logits: Logits, targets: Tensor) -> Tensor:
    """Each target's log-probability, in float32 and in the shape of `targets`. It is 0 where there is no target."""
    own, own_targets, index = own_rows(logits, targets)
    with torch.autocast(own.hidden.device.type, enabled=False):
        values = _LogProbs.apply(own.hidden, own.weight, own_targets, own)
    if index is not None:
        values = values.new_zeros(targets.numel()).index_add(0, index, values)
    return _like(logits.weight, values.view(targets.shape).clone())  # FSDP warns of a view


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, *, grad_scale: Tensor | float = 1.0, **options: Any
) -> Tensor:
    """`F.cross_entropy(hidden @ weight.T, targets, reduction="sum")`. `options` are fields of `Logits`."""
    return summed_loss(Logits(hidden, weight, **options), targets, grad_scale=grad_scale)


def linear_cross_entropy_with_z_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, z_loss: float, *, grad_scale: Tensor | float = 1.0, **options: Any
) -> Losses:
    """`linear_cross_entropy` and the z-loss, which is logged even where its weight is 0."""
    objective, logged = cross_entropy(Logits(hidden, weight, **options), targets, grad_scale=grad_scale, z_loss=z_loss)
    return Losses(objective, {"z_loss": torch.zeros_like(logged["loss"]), **logged})


def own_rows(logits: Logits, targets: Tensor) -> tuple[Logits, Tensor, Tensor | None]:
    """Plain, flat tensors with this rank's part of the vocabulary; and the positions in them, if not all are."""
    hidden, weight, has_target = logits.hidden, logits.weight, logits.has_target
    if hidden.shape[:-1] != targets.shape:
        raise ValueError(f"targets have shape {tuple(targets.shape)}, but tokens {tuple(hidden.shape[:-1])}.")
    if isinstance(weight, DTensor) and isinstance(hidden, DTensor) and isinstance(targets, DTensor):
        tp = weight.device_mesh
        logits = replace(
            logits, group=tp.get_group(), vocab_start=ceil_div(len(weight), tp.size()) * tp.get_local_rank()
        )
        if hidden.placements != (Replicate(),):  # if it is whole already, this would only add an all-reduce to backward
            hidden = hidden.redistribute(placements=[Replicate()])
        hidden, targets = hidden.to_local(grad_placements=[Partial()]), targets.full_tensor()
        weight = weight.redistribute(placements=[Shard(0)]).to_local()
    if not torch.is_grad_enabled():  # a Function cannot tell, and would compute gradients for nobody
        hidden, weight = hidden.detach(), weight.detach()
    hidden, targets, index = hidden.flatten(0, -2).to(weight.dtype), targets.flatten().long(), None
    if has_target is None and targets.is_cpu and not is_traced():
        has_target = (targets != IGNORE_INDEX).numpy()
    if has_target is not None and not has_target.all():
        index = _target_positions(has_target, hidden.device)
        hidden, targets = hidden.index_select(0, index), targets.index_select(0, index)
    return replace(logits, hidden=hidden, weight=weight), targets, index


def _target_positions(has_target: np.ndarray, device: torch.device) -> Tensor:
    """With a few others, up to a multiple of 8. That aligns the products, and a chunk of 1 would be compiled anew."""
    count = 8 * ceil_div(int(has_target.sum()), 8)
    return onto(np.argsort(~has_target.ravel(), kind="stable")[:count], device)


def _like(weight: Tensor, x: Tensor) -> Tensor:
    return DTensor.from_local(x, weight.device_mesh, [Replicate()]) if isinstance(weight, DTensor) else x


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        logits: Logits,
        z_loss: float,
        grad_scale: Tensor | float,
        share: float,
        term: Term | None,
    ) -> tuple[Tensor, ...]:
        def slopes(chunk: slice, log_sum: Tensor, target_logit: Tensor) -> tuple[Tensor, Tensor]:
            by_sum, by_target = _gradients(token_losses, log_sum, target_logit)
            if share != 1:
                by_sum, by_target = share * by_sum, share * by_target
            return by_sum.add(log_sum, alpha=2 * z_loss) * grad_scale, by_target * grad_scale

        def gradient_of_term(chunk: slice, chunk_logits: Tensor) -> Tensor:
            assert term is not None
            total, gradient = term(chunk, chunk_logits, targets[chunk])
            term_sum.add_(total)
            return gradient.mul_(term.factor * grad_scale)

        term_sum = hidden.new_zeros((), dtype=torch.promote_types(weight.dtype, torch.float32))
        for_hidden, for_weight, *_ = ctx.needs_input_grad
        log_sums, target_logits, *gradients = _through_chunks(
            logits, targets, slopes, for_hidden, for_weight, gradient_of_term if term else None
        )
        ctx.grad_scale, ctx.dtype = grad_scale, weight.dtype
        ctx.save_for_backward(*gradients)
        counted = targets[:, None] != IGNORE_INDEX
        loss = token_losses(log_sums, target_logits).where(counted, 0.0).sum()
        z_term = z_loss * log_sums.where(counted, 0.0).square().sum()
        ctx.mark_non_differentiable(loss, z_term, term_sum)
        objective = z_term.add(loss, alpha=share) if z_loss else share * loss
        return objective.add(term_sum, alpha=term.factor) if term else objective, loss, z_term, term_sum

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_objective: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        factor = grad_objective / ctx.grad_scale
        grad_hidden, grad_weight = (None if x is None else _scaled(x, factor, ctx.dtype) for x in ctx.saved_tensors)
        return grad_hidden, grad_weight, None, None, None, None, None, None


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, logits: Logits) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.options = {name: value for name, value in vars(logits).items() if name not in ("hidden", "weight")}
        log_sums, target_logits, *_ = _through_chunks(logits, targets, None, False, False)
        return (target_logits - log_sums)[:, 0].where(targets != IGNORE_INDEX, 0.0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        def slopes(chunk: slice, log_sum: Tensor, target_logit: Tensor) -> tuple[Tensor, Tensor]:
            return -grad[chunk, None], grad[chunk, None]

        hidden, weight, targets = ctx.saved_tensors
        logits = Logits(hidden, weight, **ctx.options)
        *_, grad_hidden, grad_weight = _through_chunks(logits, targets, slopes, *ctx.needs_input_grad[:2])
        return grad_hidden, grad_weight, None, None


# For a chunk, its logsumexps and its targets' logits: the derivatives of the result by those two.
Slopes = Callable[[slice, Tensor, Tensor], tuple[Tensor, Tensor]]


def _through_chunks(
    source: Logits,
    targets: Tensor,
    slopes: Slopes | None,
    for_hidden: bool,
    for_weight: bool,
    other_gradient: Callable[[slice, Tensor], Tensor] | None = None,  # by a chunk's logits, to add to that of `slopes`
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Each token's logsumexp and its target's logit, as columns; and the gradients of `hidden` and of `weight`."""
    hidden, weight, to_logits = source.hidden, aligned(source.weight), source.to_logits
    n_tokens, n_rows = len(hidden), len(source.weight)
    wide = torch.promote_types(weight.dtype, torch.float32)
    is_plain = _changes_nothing(to_logits, hidden)
    size = CHUNK_TOKENS["cpu" if hidden.is_cpu else "cuda"]
    if other_gradient or not is_plain:  # either makes several copies, in float32
        size //= 4
    size = max(1, min(n_tokens, size))
    buffer = hidden.new_empty(size, len(weight))
    backend = source.compile_backend
    softmax = CompiledSoftmax(backend) if backend else Softmax(buffer.to(wide, copy=not is_plain))
    log_sums, target_logits = hidden.new_empty(2, n_tokens, 1, dtype=wide)
    grad_hidden = torch.empty_like(hidden) if for_hidden else None
    start_with = torch.empty_like if n_tokens else torch.zeros_like  # the first chunk overwrites it
    grad_weight = start_with(weight, dtype=wide) if for_weight else None

    columns = targets[:, None] - source.vocab_start
    counted, held = targets[:, None] != IGNORE_INDEX, (columns >= 0) & (columns < n_rows)
    columns = columns.clamp(0, n_rows - 1)

    for start in range(0, n_tokens, size):
        chunk = slice(start, start + size)
        x, column = hidden[chunk], columns[chunk]
        product = torch.mm(x, weight.T, out=buffer[: len(x)])
        logits = product if is_plain else to_logits(product.to(wide, copy=True))
        logits[:, n_rows:].fill_(-torch.inf)
        target_logit = logits.gather(1, column).to(wide).where(held[chunk], -torch.inf)
        other = other_gradient(chunk, logits[:, :n_rows]) if other_gradient else None
        log_sum = own_log_sum = softmax.log_sum(logits)
        if source.group is not None:
            log_sum, target_logit = _combine(own_log_sum, target_logit, source.group)
        log_sums[chunk], target_logits[chunk] = log_sum, target_logit
        if slopes is None or not (for_hidden or for_weight):
            continue

        by_sum, by_target = slopes(chunk, log_sum, target_logit)
        by_sum, by_target = by_sum.where(counted[chunk], 0.0), by_target.where(held[chunk], 0.0)
        # The gradient of log_sum is the softmax. The sum at the target is in float32: it cancels for an easy token.
        softmax.to_gradient(logits, (own_log_sum - log_sum).exp() * by_sum, column, by_target)
        if other is not None:
            logits[:, :n_rows].add_(other)
        if not is_plain:
            torch.mul(logits, *_gradients(to_logits, product.to(wide)), out=product)
        if grad_hidden is not None:
            torch.mm(product, weight, out=grad_hidden[chunk])
        if grad_weight is not None:
            _add_product(grad_weight, product.T, x, first=start == 0)
    return log_sums, target_logits, grad_hidden, None if grad_weight is None else grad_weight[:n_rows]


def _changes_nothing(to_logits: Callable[[Tensor], Tensor], like: Tensor) -> bool:
    nothing = like.new_empty(0, 1)
    with torch.enable_grad():
        result = to_logits(nothing)
    if result.requires_grad:
        raise UserError("to_logits uses a parameter, which the fused loss cannot train. Apply it to the head's input.")
    return result is nothing and not was_written(nothing)


def _scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Scaled and rounded in one pass."""
    return torch.mul(x, factor, out=torch.empty_like(x, dtype=dtype))


def aligned(weight: Tensor) -> Tensor:
    """With zero rows up to a multiple of 8, where the device's products need that."""
    return F.pad(weight, (0, 0, 0, -len(weight) % 8)) if len(weight) % 8 and _needs_aligned_logits(weight) else weight


def _needs_aligned_logits(weight: Tensor) -> bool:
    """A GPU's fast kernels do, and a CPU's in 16 bits."""
    return weight.is_cuda or weight.element_size() == 2


def _add_product(total: Tensor, a: Tensor, b: Tensor, *, first: bool) -> None:
    beta = 0 if first else 1
    if a.dtype == total.dtype:
        total.addmm_(a, b, beta=beta)
    elif _has_widening_product(a):
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    elif first:
        total.copy_(a @ b)
    else:
        total += a @ b


def _has_widening_product(x: Tensor) -> bool:
    # Early versions of `addmm(out_dtype=)` refuse a total that is wider than the factors.
    return x.is_cuda and torch.__version__ >= "2.12" and torch.cuda.get_device_capability(x.device) >= (8, 0)


def _gradients(function: Callable[..., Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
    """Of a function that treats each number on its own. The hooks hide its graph from any checkpointing around it."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*(x.clone() for x in leaves)).sum(), leaves)


def _combine(log_sum: Tensor, target_logit: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    """Each rank's values for its rows to those of the whole vocabulary, in one collective."""
    own = torch.stack((log_sum, target_logit))
    everyone = own.new_empty(group.size(), *own.shape)
    dist.all_gather(list(everyone), own, group=group)
    return everyone[:, 0].logsumexp(0), everyone[:, 1].amax(0)
