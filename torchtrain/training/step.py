"""One optimizer step, whose results stay on the device, and the one place that reads them back."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from torchtrain.metrics.meter import Row, joined
from torchtrain.optim.update import Optimizer
from torchtrain.parallelisms.context import count_targets
from torchtrain.parallelisms.reductions import all_gather, all_reduce
from torchtrain.training.batch import Batch, call_model


@dataclass(frozen=True)
class StepResult:
    """One step on one rank. The sums and the count are this dp rank's; the rest is the same everywhere."""

    loss_sum: Tensor
    other_sums: dict[str, Tensor]  # the rest of the model's `Losses.logged`
    n_targets: Tensor
    grad_norm: Tensor
    loss_scale: Tensor
    lr: float


def train_step(model: nn.Module, optimizer: Optimizer, batches: list[Batch], dp: DeviceMesh, lr: float) -> StepResult:
    """Take the gradient of the mean loss over all targets of all dp ranks' micro-batches, and update."""
    n_targets = torch.stack([count_targets(model, batch.targets) for batch in batches]).sum()
    total = all_reduce(n_targets, dp)
    loss_scale = optimizer.loss_scale.clone()
    # FSDP averages gradients over dp, where this needs their sum.
    scale = loss_scale * dp.size() / total.clamp(min=1)
    sums: dict[str, Tensor] = {}
    zero = torch.zeros_like(scale, dtype=torch.float64)
    # Each micro-batch's gradient is reduced at once. Putting that off would keep whole, unsharded gradients.
    for i, batch in enumerate(batches, 1):
        if isinstance(model, FSDPModule):  # but replicas, which hold only shards, add theirs up once
            model.set_requires_all_reduce(i == len(batches))
        objective, logged = call_model(model, batch, scale)
        (objective * scale).backward()
        sums |= {key: sums.get(key, zero) + x for key, x in logged.items()}
    return StepResult(sums.pop("loss"), sums, n_targets, optimizer.step(lr, has_targets=total > 0), loss_scale, lr)


def read_back(results: list[StepResult], dp: DeviceMesh) -> list[Row]:
    """The whole job's figures for several steps, with one collective and one wait for the device."""
    own = [(r.loss_sum, r.n_targets, r.grad_norm, r.loss_scale, *r.other_sums.values()) for r in results]
    # tp peers hold the same loss, so a sum over the whole mesh would count it tp times.
    table = all_gather(torch.stack([x.double() for values in own for x in values]), dp).cpu()
    rows = []
    for result, columns in zip(results, table.T.split(list(map(len, own))), strict=True):
        loss_sums, counts, norms, scales, *others = columns  # each has a value for each dp rank
        total = counts.sum().clamp(min=1)
        figures = {"loss": loss_sums.sum() / total, "max_loss": (loss_sums / counts.clamp(min=1)).max()}
        figures |= {"grad_norm": norms[0], "loss_scale": scales[0]}
        row = {key: x.item() for key, x in figures.items()} | {"lr": result.lr, "tokens": int(counts.sum())}
        means = {key: (sums.sum() / total).item() for key, sums in zip(result.other_sums, others, strict=True)}
        rows.append(joined(row, means))
    return rows
