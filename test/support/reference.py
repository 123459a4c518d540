"""Llama from its paper, as functions of a dictionary of weights. It imports nothing of torchtrain."""

import torch
import torch.nn.functional as F


class Reference:
    """A test of an edited model overrides the matching method."""

    def __init__(self, shape):
        assert shape.rope_scaling is None
        self.shape = shape

    def linear(self, w, name, x):
        return x @ w[f"{name}.weight"].T

    def norm(self, w, name, x):
        return x / (x.square().mean(-1, keepdim=True) + self.shape.norm_eps).sqrt() * w[f"{name}.weight"]

    def activation(self, x):
        return x * x.sigmoid()

    def turned(self, x):
        """RoPE as a complex product. The first half of a head holds the real parts."""
        half = x.size(-1) // 2
        angles = torch.outer(torch.arange(x.size(-2)), self.shape.rope_theta ** -(torch.arange(half) / half))
        z = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([z.real, z.imag], -1)

    def attention(self, w, name, x):
        (batch, length, dim), heads = x.shape, self.shape.n_heads
        q, k, v = (self.linear(w, f"{name}.w{c}", x).view(batch, length, -1, dim // heads) for c in "qkv")
        group = torch.arange(heads) * k.size(2) // heads
        q, k, v = (y.transpose(1, 2) for y in (q, k[:, :, group], v[:, :, group]))
        scores = self.turned(q) @ self.turned(k).mT / (dim // heads) ** 0.5
        shares = (scores + torch.full((length, length), -torch.inf).triu(1)).softmax(-1)
        return self.linear(w, f"{name}.wo", (shares @ v).transpose(1, 2).reshape(x.shape))

    def block(self, w, name, x):
        x = x + self.attention(w, f"{name}.attention", self.norm(w, f"{name}.attention_norm", x))
        y, ffn = self.norm(w, f"{name}.ffn_norm", x), f"{name}.feed_forward"
        hidden = self.activation(self.linear(w, f"{ffn}.w1", y)) * self.linear(w, f"{ffn}.w3", y)
        return x + self.linear(w, f"{ffn}.w2", hidden)

    def logits(self, w, tokens):
        x = w["tok_embeddings.weight"][tokens]
        for i in range(self.shape.n_layers):
            x = self.block(w, f"layers.{i}", x)
        return self.norm(w, "norm", x) @ w["tok_embeddings.weight" if self.shape.tie_embeddings else "output.weight"].T

    def loss(self, logits, targets):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())
