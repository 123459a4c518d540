"""What steps leave on the device, and the one place that reads it back."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torchtrain.parallelisms.reductions import all_gather


@dataclass(frozen=True)
class StepResult:
    """One step on one rank. The loss and the count are this dp rank's; the rest is the same everywhere."""

    loss_sum: Tensor
    n_targets: Tensor
    grad_norm: Tensor
    loss_scale: Tensor
    lr: float


@dataclass(frozen=True)
class StepFigures:
    """One step of the whole job."""

    loss: float
    max_loss: float
    n_targets: int
    grad_norm: float
    loss_scale: float
    lr: float

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


def read_back(results: list[StepResult], dp: DeviceMesh) -> list[StepFigures]:
    """Reduce the results of several steps with one collective and one wait for the device."""
    values = [x.double() for r in results for x in (r.loss_sum, r.n_targets, r.grad_norm, r.loss_scale)]
    # tp peers hold the same loss, so a sum over the whole mesh would count it tp times.
    table = all_gather(torch.stack(values).view(-1, 4), dp).cpu()
    loss_sums, counts, norms, scales = table.unbind(-1)  # each [dp, steps]
    losses = loss_sums.sum(0) / counts.sum(0).clamp(min=1)
    max_losses = (loss_sums / counts.clamp(min=1)).amax(0)
    rows = torch.stack((losses, max_losses, counts.sum(0), norms[0], scales[0]), dim=1).tolist()
    return [
        StepFigures(loss, max_loss, int(count), norm, scale, result.lr)
        for (loss, max_loss, count, norm, scale), result in zip(rows, results, strict=True)
    ]
