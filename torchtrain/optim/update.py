"""The update: schedule, clipping, loss scale and Adam. Nothing here reads a number back from the device."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torchtrain.config.schema import OptimizerSection, SchedulerSection
from torchtrain.parallelisms.reductions import global_norm

_FIRST_SCALE, _HIGHEST_SCALE, _STEPS_TO_DOUBLE = 2.0**16, 2.0**24, 2000
_DECAYS = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
    "constant": lambda progress: 1.0,
}


def learning_rate(step: int, steps: int, peak: float, schedule: SchedulerSection) -> float:
    """The rate of `step`, from 1 to `steps`. Neither end is zero, so that no step is wasted."""
    if step <= schedule.warmup_steps:
        return peak * step / (schedule.warmup_steps + 1)
    decay_steps = min(round(schedule.decay_fraction * steps), steps - schedule.warmup_steps)
    progress = max(0, step - 1 - (steps - decay_steps)) / max(1, decay_steps)
    floor = schedule.min_lr_factor
    return peak * (floor + (1 - floor) * _DECAYS[schedule.decay_type](progress))


class Optimizer:
    """Fused Adam that clips by the global norm, and skips the update on all ranks if that norm is not finite."""

    def __init__(self, model: nn.Module, config: OptimizerSection, *, max_norm: float, scale_loss: bool) -> None:
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.max_norm, self.scale_loss = max_norm, scale_loss
        embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
        decayed = [p for p in self.parameters.values() if p.ndim > 1 and id(p) not in embeddings]
        others = [p for p in self.parameters.values() if p.ndim <= 1 or id(p) in embeddings]
        self.adam = getattr(torch.optim, config.name)(
            [{"params": decayed, "weight_decay": config.weight_decay}, {"params": others, "weight_decay": 0.0}],
            lr=config.lr,
            betas=(config.beta1, config.beta2),
            eps=config.eps,
            fused=True,
        )
        device = next(model.parameters()).device
        # torch would make these in the first step, but a checkpoint is loaded into them before it.
        for p in self.parameters.values():
            moments = {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
            self.adam.state[p] = {"step": torch.zeros((), device=device), **moments}
        self._scale = torch.tensor(_FIRST_SCALE, device=device)
        self._steps_at_scale = torch.zeros((), dtype=torch.int64, device=device)
        self._one = torch.ones((), device=device)

    @property
    def loss_scale(self) -> Tensor:
        """What to multiply the loss by, so that float16 gradients don't underflow."""
        return self._scale if self.scale_loss else self._one

    @torch.no_grad()
    def step(self, lr: float) -> Tensor:
        """Update the weights and drop the gradients. Returns their norm before clipping."""
        norm = global_norm(p.grad for p in self.parameters.values() if p.grad is not None) / self.loss_scale
        overflow = ~norm.isfinite()
        clip = ((norm + 1e-6) / self.max_norm).clamp(min=1.0) if self.max_norm else self._one
        # The fused kernel divides by grad_scale and does nothing on found_inf, which saves a pass and a host sync.
        self.adam.grad_scale, self.adam.found_inf = self.loss_scale * clip, overflow.float()
        for group in self.adam.param_groups:
            group["lr"] = lr
        self.adam.step()
        self.adam.zero_grad()
        if self.scale_loss:
            good_steps = (self._steps_at_scale + 1).where(~overflow, 0)
            factor = torch.where(overflow, 0.5, torch.where(good_steps == _STEPS_TO_DOUBLE, 2.0, 1.0))
            self._scale.mul_(factor).clamp_(1.0, _HIGHEST_SCALE)
            self._steps_at_scale.copy_(good_steps % _STEPS_TO_DOUBLE)
        return norm

    def state_dict(self) -> dict[str, Any]:
        """The live tensors, to save or to load into. Settings such as the rate always come from the config."""
        return {
            "state": {name: dict(self.adam.state[p]) for name, p in self.parameters.items()},
            "loss_scale": self._scale,
            "steps_at_loss_scale": self._steps_at_scale,
        }
