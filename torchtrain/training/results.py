"""A step's results, which stay on the device, and their sums over the ranks."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torchtrain.metrics import Row
from torchtrain.metrics.meter import joined
from torchtrain.parallelisms.reductions import all_gather


@dataclass(frozen=True)
class StepResult:
    """One step on one rank. The sums and the count are this dp rank's; the rest is the same everywhere."""

    loss_sum: Tensor
    other_sums: dict[str, Tensor]  # the rest of the objective's `Losses.logged`
    count: Tensor  # what the sums are over
    grad_norm: Tensor
    loss_scale: Tensor
    lr: float
    n_targets: Tensor | None = None  # where `count` is of pairs


def read_back(results: list[StepResult], dp: DeviceMesh) -> list[Row]:
    """The whole job's metrics for several steps, with one collective and one wait for the device."""
    own = []
    for r in results:
        n_targets = r.count if r.n_targets is None else r.n_targets
        own.append((r.loss_sum, r.count, n_targets, r.grad_norm, r.loss_scale, *r.other_sums.values()))
    # tp peers hold the same loss, so a sum over the whole mesh would count it tp times.
    table = all_gather(torch.stack([x.double() for values in own for x in values]), dp).cpu()
    rows = []
    for result, columns in zip(results, table.T.split(list(map(len, own))), strict=True):
        loss_sums, counts, targets, norms, scales, *others = columns  # each has a value for each dp rank
        total = counts.sum().clamp(min=1)
        metrics = {"loss": loss_sums.sum() / total, "max_loss": (loss_sums / counts.clamp(min=1)).max()}
        metrics |= {"grad_norm": norms[0], "loss_scale": scales[0]}
        row = {key: x.item() for key, x in metrics.items()} | {"lr": result.lr, "tokens": int(targets.sum())}
        if result.n_targets is not None:
            row["pairs"] = int(counts.sum())
        means = {key: (sums.sum() / total).item() for key, sums in zip(result.other_sums, others, strict=True)}
        rows.append(joined(row, means))
    return rows
