"""Your own model, here a residual network for regression, on torchtrain's parallelism helpers.

torchrun --standalone --nproc-per-node 4 examples/own_model.py --tp 2
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from torchtrain.parallelisms import (
    ParallelDims,
    apply_activation_checkpointing,
    apply_fsdp,
    apply_tensor_parallel,
    dist_mean,
)


class Block(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.Linear(4 * dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Network(nn.Module):
    def __init__(self, features: int = 8, dim: int = 32) -> None:
        super().__init__()
        self.first = nn.Linear(features, dim)
        self.blocks = nn.Sequential(*(Block(dim) for _ in range(3)))
        self.last = nn.Linear(dim, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.blocks(self.first(x))).squeeze(-1)


def batch(step: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(48, 8, generator=torch.Generator().manual_seed(step))
    return x, x[:, 0].sin() + x[:, 1]


def main(tp: int, device: str) -> list[float]:
    mesh = ParallelDims(dp=-1, tp=tp, world_size=dist.get_world_size()).build_mesh(device)
    dp = mesh["dp"]
    torch.manual_seed(0)  # every rank builds the same weights, and keeps its shard of them
    model = Network()
    apply_tensor_parallel(model, mesh, {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()})
    apply_activation_checkpointing(model.blocks, "selective")
    apply_fsdp(model, mesh, model.blocks, precision="float32")
    # Parameters outside the table are sharded over dp alone, and one fused or foreach call cannot mix the two kinds.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)

    losses = []
    for step in range(1, 21):
        x, y = (whole.chunk(dp.size())[dp.get_local_rank()].to(device) for whole in batch(step))
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(dist_mean(loss, dp))  # a mean of means is right here, as all ranks have equally many rows
        if dist.get_rank() == 0:
            print(f"step {step}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    main(options.tp, options.device)
    dist.barrier()
    dist.destroy_process_group()
