"""Your own training loop on torchtrain's Llama and mesh.

torchrun --standalone --nproc-per-node 4 examples/own_loop.py --tp 2
"""

import argparse
import os

import torch
import torch.distributed as dist

from torchtrain.models import Llama, LlamaConfig
from torchtrain.parallelisms import ParallelDims, clip_grad_norm_, dist_sum, parallelize_llama


def main(tp: int, device: str) -> list[float]:
    mesh = ParallelDims(dp=-1, tp=tp, world_size=dist.get_world_size()).build_mesh(device)
    dp = mesh["dp"]
    with torch.device("meta"):
        model = Llama(LlamaConfig(dim=64, n_layers=2, n_heads=4, n_kv_heads=2, hidden_dim=128, vocab_size=256))
    model = parallelize_llama(model, mesh, precision="float32", activation_checkpoint="none", compile=False)
    model.to_empty(device=device).init_weights(seed=0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)

    text = torch.tensor(list(b"The same run on any mesh. " * 40), device=device)
    losses = []
    for step in range(1, 21):
        # Every rank makes the same global batch and takes its dp rank's rows, so tp peers get the same ones.
        batch = text.unfold(0, 33, 1)[step * 12 : step * 12 + 12]
        rows = batch.tensor_split(dp.size())[dp.get_local_rank()]
        tokens, targets = rows[:, :-1].contiguous(), rows[:, 1:]

        loss_sum = model(tokens, targets)
        n_targets = dist_sum(targets.numel(), dp)
        (loss_sum * dp.size() / n_targets).backward()  # gradients are averaged over dp, and the mean needs their sum
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(dist_sum(loss_sum, dp) / n_targets)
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
