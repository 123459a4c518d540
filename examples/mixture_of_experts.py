"""A small mixture of experts with a balance loss, which is trained on and logged but stays out of `loss`.

torchtrain train train_configs/debug_2d.toml --script examples/mixture_of_experts.py --extra.experts 4
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from torchtrain import JobConfig, Losses, UserError, train
from torchtrain.cli import config_from_command_line
from torchtrain.models import IGNORE_INDEX, linear_cross_entropy
from torchtrain.parallelisms import apply_fsdp, apply_tensor_parallel
from torchtrain.runtime.program import program


class Block(nn.Module):
    def __init__(self, dim: int, n_heads: int, hidden_dim: int, n_experts: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(dim), nn.RMSNorm(dim)
        self.attention, self.router = nn.MultiheadAttention(dim, n_heads, batch_first=True), nn.Linear(dim, n_experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(dim, hidden_dim), nn.SiLU(), nn.Linear(hidden_dim, dim)) for _ in range(n_experts)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The new stream, and each sequence's imbalance, which is 1 where the experts share its tokens equally."""
        normed, later = self.norm1(x), x.new_ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
        x = x + self.attention(normed, normed, normed, attn_mask=later, is_causal=True, need_weights=False)[0]
        normed, mixed = self.norm2(x), torch.zeros_like(x)
        shares = self.router(normed).float().softmax(-1)
        chosen = F.one_hot(shares.topk(2).indices, len(self.experts)).sum(-2).bool()
        for i, expert in enumerate(self.experts):  # also one with no tokens, since all ranks must reduce its gradient
            routed = chosen[..., i]
            mixed[routed] += expert(normed[routed]) * shares[routed][:, i, None].to(x.dtype)
        # For each sequence: over a batch it would depend on which sequences share a rank, and so on the mesh.
        return x + mixed, len(self.experts) * (chosen.float().mean(1) / 2 * shares.mean(1)).sum(-1)


class Mixture(nn.Module):
    def __init__(self, config: JobConfig, vocab_size: int) -> None:
        super().__init__()
        shape, self.balance_weight = config.model.shape(), config.extra.get("balance_weight", 0.01)
        sizes = (shape.dim, shape.n_heads, shape.hidden_dim, config.extra.get("experts", 4))
        self.tokens, self.positions = (nn.Embedding(n, shape.dim) for n in (vocab_size, config.training.seq_len))
        self.blocks = nn.ModuleList(Block(*sizes) for _ in range(shape.n_layers))
        self.norm, self.head = nn.RMSNorm(shape.dim), nn.Linear(shape.dim, vocab_size, bias=False)

    def forward(self, tokens: Tensor, targets: Tensor, **extras) -> Losses:
        if extras["document_starts"] is not None:
            raise UserError("this model cannot mask documents. Set data.mask_documents = false.")
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.size(1), device=tokens.device))
        balance = 0
        for block in self.blocks:
            x, imbalance = block(x)
            # A sum over targets, as the loss is, so that a sequence of padding adds nothing.
            balance += (imbalance * (targets != IGNORE_INDEX).sum(1)).sum() / len(self.blocks)
        loss = linear_cross_entropy(self.norm(x), self.head.weight, targets, grad_scale=extras["grad_scale"])
        return Losses(loss + self.balance_weight * balance, {"loss": loss, "balance": balance})


def build(config: JobConfig, vocab_size: int, mesh: DeviceMesh) -> nn.Module:
    model = Mixture(config, vocab_size)
    table = {"blocks.*.experts.*.0": ColwiseParallel(), "blocks.*.experts.*.2": RowwiseParallel()}
    apply_tensor_parallel(model, mesh, table)
    return apply_fsdp(model, mesh, model.blocks, precision=config.training.precision, cast_inputs=False)


if __name__ == "__main__":
    with program():
        train(config_from_command_line(), model=build)
