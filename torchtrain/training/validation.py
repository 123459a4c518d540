"""The loss on a data set, each target counted once, on any mesh."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from torchtrain.parallelisms.context import count_targets
from torchtrain.parallelisms.reductions import all_reduce
from torchtrain.training.batch import Batch, call_model


def measure_loss(
    model: nn.Module, steps: Iterable[list[Batch]], dp: DeviceMesh, give_up: Callable[[], bool] = bool
) -> dict[str, float] | None:
    """`val_loss`, `val_perplexity` and `val_tokens`; or None once `give_up`, which all ranks must agree on, is true."""
    totals = torch.zeros(2, dtype=torch.float64, device=dp.device_type)
    with evaluating(model):
        for batches in steps:
            if give_up():
                return None
            for batch in batches:
                totals[0] += call_model(model, batch).logged["loss"]
                totals[1] += count_targets(model, batch.targets)
    loss_sum, count = all_reduce(totals, dp)
    loss = loss_sum / count
    return {"val_loss": loss.item(), "val_perplexity": loss.exp().item(), "val_tokens": int(count)}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients in the block. After it, the model is as training needs it."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    with torch.no_grad():
        yield
    for module, mode in modes.items():
        module.training = mode
    reshard(model)


def reshard(model: nn.Module) -> None:
    """FSDP keeps some weights gathered from a forward to its backward, also where no backward follows."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
