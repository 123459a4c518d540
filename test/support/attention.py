"""Attention as a formula with a whole mask, and the kernels against it."""

import numpy as np
import torch

from torchtrain.models.attention import DocumentAttention, causal_attention

ROWS, LENGTH, SCALE = 2, 23, 0.7
STARTS = np.array([0, 2, 15, 23, 46], dtype=np.int32)


def random_qkv(device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(ROWS, LENGTH, n, 8, generator=generator).to(device).requires_grad_() for n in (4, 2, 2)]


def by_formula(q, k, v, window, documents=False):
    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    seen = ((distance >= 0) & (distance < (window or LENGTH))).expand(ROWS, 1, -1, -1)
    if documents:
        document = torch.from_numpy(STARTS.searchsorted(np.arange(ROWS * LENGTH), "right")).view(ROWS, 1, -1)
        seen = seen & (document[..., None] == document[..., None, :])
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k[:, :, [0, 0, 1, 1]]) * SCALE
    shares = scores.masked_fill(~seen.to(q.device), -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", shares, v[:, :, [0, 0, 1, 1]])


def check_attention(window, documents, device="cpu"):
    qkv = random_qkv(device)
    attend = DocumentAttention(STARTS, qkv[0].device) if documents else causal_attention
    outs = attend(*qkv, window=window, scale=SCALE), by_formula(*qkv, window, documents)
    ours, expected = ((out, *torch.autograd.grad(out.sin().sum(), qkv)) for out in outs)
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-5)
