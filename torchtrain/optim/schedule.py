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
    if step <= schedule.warmup_steps:
        return peak * step / (schedule.warmup_steps + 1)
    decay_steps = min(round(schedule.decay_fraction * steps), steps - schedule.warmup_steps)
    progress = max(0, step - 1 - (steps - decay_steps)) / max(1, decay_steps)
    floor = schedule.min_lr_factor
    return peak * (floor + (1 - floor) * _DECAYS[schedule.decay_type](progress))
