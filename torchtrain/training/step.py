"""One optimizer step."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from torchtrain.metrics.steps import StepResult
from torchtrain.models import IGNORE_INDEX
from torchtrain.optim.update import Optimizer
from torchtrain.parallelisms.reductions import all_reduce
from torchtrain.runtime.prefetch import Batch


def train_step(model: nn.Module, optimizer: Optimizer, batches: list[Batch], dp: DeviceMesh, lr: float) -> StepResult:
    """Take the gradient of the mean loss over all targets of all dp ranks' micro-batches, and update."""
    n_targets = torch.stack([(batch.targets != IGNORE_INDEX).sum() for batch in batches]).sum()
    loss_scale = optimizer.loss_scale.clone()
    # FSDP averages gradients over dp, where this needs their sum.
    scale = loss_scale * dp.size() / all_reduce(n_targets, dp).clamp(min=1)
    loss_sum = torch.zeros_like(scale, dtype=torch.float64)
    # Each micro-batch's gradient is reduced at once. Putting that off would keep whole, unsharded gradients.
    for i, batch in enumerate(batches, 1):
        if isinstance(model, FSDPModule):  # but replicas, which hold only shards, add theirs up once
            model.set_requires_all_reduce(i == len(batches))
        loss = model(batch.tokens, batch.targets, document_starts=batch.document_starts, grad_scale=scale)
        (loss * scale).backward()
        loss_sum += loss.detach()
    return StepResult(loss_sum, n_targets, optimizer.step(lr), loss_scale, lr)
