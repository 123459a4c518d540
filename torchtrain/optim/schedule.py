"""The learning rate, as a function of the step."""

import math

from torchtrain.config.schema import SchedulerSection

_DECAYS = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
    "constant": lambda progress: 1.0,
}


def learning_rate(step: int, steps: int, peak: float, schedule: SchedulerSection) -> float:
    """The rate of `step`, from 1 to `steps`. Neither end is zero, so that no step is wasted."""
    warmup = schedule.warmup_steps if schedule.warmup_fraction is None else round(schedule.warmup_fraction * steps)
    if step <= warmup:
        return peak * step / (warmup + 1)
    wanted = round(schedule.decay_fraction * steps) if schedule.decay_steps is None else schedule.decay_steps
    decay_steps = min(wanted, steps - warmup)
    progress = max(0, step - 1 - (steps - decay_steps)) / max(1, decay_steps)
    floor = schedule.min_lr_factor
    return peak * (floor + (1 - floor) * _DECAYS[schedule.decay_type](progress))
