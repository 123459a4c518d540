"""The output projection and cross-entropy, fused, in chunks, so that the full logits never exist.

A chunk's gradient is known as soon as its softmax is, so forward computes the gradients too and backward only scales
them. That takes the same three matrix products as the plain way, with nothing recomputed.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from torchtrain.config.degrees import share

IGNORE_INDEX = -100
# Enough for the matrix products to run at full speed, which on a GPU takes thousands.
CHUNK_TOKENS = {"cpu": 512, "cuda": 4096}


def token_losses(log_sum: Tensor, target_logit: Tensor) -> Tensor:
    """Each token's loss, from the logsumexp of its logits. Add a term here: the gradient is derived from this."""
    return log_sum - target_logit


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    grad_scale: Tensor | float = 1.0,
    group: dist.ProcessGroup | None = None,
    vocab_start: int = 0,
) -> Tensor:
    """`cross_entropy(hidden @ weight.T, targets, reduction="sum")`, in float32. A target beyond the rows gives inf.

    `grad_scale` is what the caller will multiply the loss by before backward. It changes no result, but lets float16
    gradients be formed at the scale that keeps them in range.

    With a `group`, its ranks hold the same `hidden` and `targets`, and each the rows of `weight` from its own
    `vocab_start` on. All get the whole loss, and each gets its rows' part of the gradient of `hidden`.
    DTensors say all that themselves, and give a DTensor.
    """
    if hidden.shape[:-1] != targets.shape:
        raise ValueError(f"targets have shape {tuple(targets.shape)}, but tokens {tuple(hidden.shape[:-1])}.")
    if isinstance(weight, DTensor) and isinstance(hidden, DTensor) and isinstance(targets, DTensor):
        tp = weight.device_mesh
        if hidden.placements != (Replicate(),):  # if it is whole already, this would only add an all-reduce to backward
            hidden = hidden.redistribute(placements=[Replicate()])
        rows, start = weight.redistribute(placements=[Shard(0)]), share(len(weight), tp.size()) * tp.get_local_rank()
        own = hidden.to_local(grad_placements=[Partial()]), rows.to_local(), targets.full_tensor()
        loss = linear_cross_entropy(*own, grad_scale=grad_scale, group=tp.get_group(), vocab_start=start)
        return DTensor.from_local(loss, tp, [Replicate()])
    if not torch.is_grad_enabled():  # a Function cannot tell, and would compute gradients for nobody
        hidden, weight = hidden.detach(), weight.detach()
    with torch.autocast(hidden.device.type, enabled=False):
        return _LinearCrossEntropy.apply(
            hidden.flatten(0, -2).to(weight.dtype), weight, targets.flatten().long(), grad_scale, group, vocab_start
        )


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        grad_scale: Tensor | float,
        group: dist.ProcessGroup | None,
        vocab_start: int,
    ) -> Tensor:
        n_tokens, n_rows = hidden.size(0), weight.size(0)
        wide = torch.promote_types(weight.dtype, torch.float32)
        size = max(1, min(n_tokens, CHUNK_TOKENS["cpu" if hidden.is_cpu else "cuda"]))
        logits_buffer = hidden.new_empty(size, n_rows)
        probs_buffer = logits_buffer.to(wide)  # in float32, the same memory
        grad_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        grad_weight = torch.zeros_like(weight, dtype=wide) if ctx.needs_input_grad[1] else None
        losses = hidden.new_empty(n_tokens, 1, dtype=wide)

        # Masks and not selection, because a shape that depends on the data makes the host wait for a GPU.
        targets = targets[:, None]
        counted = targets != IGNORE_INDEX
        held = (targets >= vocab_start) & (targets < vocab_start + n_rows)
        columns = (targets - vocab_start).clamp(0, n_rows - 1)

        for start in range(0, n_tokens, size):
            chunk = slice(start, start + size)
            x, column = hidden[chunk], columns[chunk]
            logits = torch.mm(x, weight.T, out=logits_buffer[: len(x)])
            target_logit = logits.gather(1, column).to(wide).where(held[chunk], -torch.inf)
            top_logit = logits.amax(1, keepdim=True)
            probs = probs_buffer[: len(x)].copy_(logits)
            torch.softmax(probs, 1, out=probs)
            # The top probability is exp(top logit) / sum, which gives the sum with no second pass of exp.
            log_sum = own_log_sum = top_logit - probs.amax(1, keepdim=True).log()
            if group is not None:
                log_sum, target_logit = _combine(own_log_sum, target_logit, group)
            losses[chunk] = token_losses(log_sum, target_logit).where(counted[chunk], 0.0)
            if grad_hidden is None and grad_weight is None:
                continue

            # The gradient of log_sum is the softmax. The sum at the target is in float32: it cancels for an easy token.
            by_sum, by_target = (d.where(counted[chunk], 0.0) * grad_scale for d in _slopes(log_sum, target_logit))
            probs.mul_((own_log_sum - log_sum).exp() * by_sum)
            grad_logits = logits.copy_(probs.scatter_add_(1, column, by_target.where(held[chunk], 0.0)))
            if grad_hidden is not None:
                torch.mm(grad_logits, weight, out=grad_hidden[chunk])
            if grad_weight is not None and weight.dtype == wide:
                grad_weight.addmm_(grad_logits.T, x)
            elif grad_weight is not None:
                grad_weight += grad_logits.T @ x

        ctx.grad_scale = grad_scale
        ctx.save_for_backward(grad_hidden, None if grad_weight is None else grad_weight.to(weight.dtype))
        return losses.sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        factor = grad_loss / ctx.grad_scale
        return *(None if grad is None else grad * factor for grad in ctx.saved_tensors), None, None, None, None


def _slopes(*inputs: Tensor) -> tuple[Tensor, ...]:
    """The derivatives of `token_losses`. The hooks hide this small graph from any checkpointing around the loss."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(token_losses(*leaves).sum(), leaves)


def _combine(log_sum: Tensor, target_logit: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    """Each rank's figures for its rows to those of the whole vocabulary, in one collective."""
    own = torch.stack((log_sum, target_logit))
    everyone = own.new_empty(group.size(), *own.shape)
    dist.all_gather(list(everyone), own, group=group)
    return everyone[:, 0].logsumexp(0), everyone[:, 1].amax(0)
