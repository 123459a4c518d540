"""What keeps a run stable: the float16 loss scale, and the gradient norm's recent level. Both stay on the device."""

import torch
from torch import Tensor

from torchtrain.torch_private import multiply_each

_FIRST_SCALE, _HIGHEST_SCALE, _STEPS_TO_DOUBLE = 2.0**16, 2.0**24, 2000
_STEPS_TO_JUDGE, _STEPS_REMEMBERED = 3, 20


class LossScale:
    """What to multiply the loss by, so that float16 gradients don't underflow."""

    def __init__(self, device: torch.device) -> None:
        self.value = torch.tensor(_FIRST_SCALE, device=device)
        self.steps_at_value = torch.zeros((), dtype=torch.int64, device=device)

    def update(self, overflow: Tensor) -> None:
        good_steps = (self.steps_at_value + 1).where(~overflow, 0)
        factor = torch.where(overflow, 0.5, torch.where(good_steps == _STEPS_TO_DOUBLE, 2.0, 1.0))
        self.value.mul_(factor).clamp_(1.0, _HIGHEST_SCALE)
        self.steps_at_value.copy_(good_steps % _STEPS_TO_DOUBLE)


def complete_gradients(shards: list[Tensor], factor: int) -> None:
    """Multiply this rank's gradients by `factor`, or by infinity if float16 could not hold them then.

    One process that takes a whole batch overflows there. Ranks and micro-batches that each hold a part of the sum may
    not, and must skip the same steps.
    """
    shards = [shard for shard in shards if shard.numel()]
    if shards:
        largest = torch.nn.utils.get_total_norm(shards, torch.inf) * factor
        multiply_each(shards, torch.where(largest > torch.finfo(torch.float16).max, torch.inf, float(factor)))


class NormLevel:
    """A moving average of the gradient norm. A norm above `factor` times it is a spike."""

    def __init__(self, factor: float | None, device: torch.device) -> None:
        self.factor = factor
        self.state = torch.zeros(2, device=device)  # the level, and the steps in it

    def judge(self, norm: Tensor, counts: Tensor) -> Tensor:
        """How many times the level the norm is, if it is a spike, and else 0. It joins the level if it `counts`."""
        level, steps = self.state
        ratio = norm / level
        is_spike = counts & (steps >= _STEPS_TO_JUDGE) & (ratio > (self.factor or torch.inf)) & (level > 0)
        # A spike counts as twice the level. One alone hides no other, and yet the level follows a lasting rise.
        added = norm.where(~is_spike, level * min(self.factor or 2, 2))
        steps = (steps + 1).clamp(max=_STEPS_REMEMBERED)
        self.state = torch.stack((level + (added - level) / steps, steps)).where(counts, self.state)
        return ratio.where(is_spike, 0)
