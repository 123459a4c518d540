"""The loss on a data set, each target counted once, on any mesh."""

from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from torchtrain.models import IGNORE_INDEX
from torchtrain.parallelisms.reductions import all_reduce
from torchtrain.runtime.prefetch import Batch


@torch.no_grad()
def measure_loss(
    model: nn.Module, steps: Iterable[list[Batch]], dp: DeviceMesh, give_up: Callable[[], bool] = bool
) -> dict[str, float] | None:
    """`val_loss`, `val_perplexity` and `val_tokens`; or None once `give_up`, which all ranks must agree on, is true."""
    totals = torch.zeros(2, dtype=torch.float64, device=dp.device_type)
    complete = True
    for batches in steps:
        if give_up():
            complete = False
            break
        for batch in batches:
            totals[0] += model(batch.tokens, batch.targets, document_starts=batch.document_starts)
            totals[1] += (batch.targets != IGNORE_INDEX).sum()
    for module in model.modules():  # some stay gathered until a backward, and there will be none
        if isinstance(module, FSDPModule):
            module.reshard()
    loss_sum, count = all_reduce(totals, dp)
    loss = loss_sum / count
    return (
        {"val_loss": loss.item(), "val_perplexity": loss.exp().item(), "val_tokens": int(count)} if complete else None
    )
