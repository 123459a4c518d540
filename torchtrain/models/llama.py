"""The Llama model. Every mesh runs these `forward`s, and each module says in `init` how its tensors start."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchtrain.config.model import LlamaConfig
from torchtrain.errors import UserError
from torchtrain.models.attention import Attend, DocumentAttention, KVCache, causal_attention
from torchtrain.models.initialisation import Normal, fill_shards, initial_values
from torchtrain.models.loss import linear_cross_entropy
from torchtrain.models.rope import rope_table, rotate


class Linear(nn.Linear):
    """Computes in its input's type, whatever the weights are kept in."""

    def __init__(self, inputs: int, outputs: int, *, init: Normal, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)
        self.init = {"weight": init, "bias": 0.0}

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight.to(input.dtype), None if self.bias is None else self.bias.to(input.dtype))


class Embedding(nn.Embedding):
    def __init__(self, rows: int, dim: int, *, init: Normal) -> None:
        super().__init__(rows, dim)
        self.init = {"weight": init}


class RMSNorm(nn.RMSNorm):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__(dim, eps)
        self.init = {"weight": 1.0}

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig, residual: Normal) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.wq = Linear(config.dim, config.n_heads * config.head_dim, init=Normal(0.02))
        self.wk = Linear(config.dim, config.kv_heads * config.head_dim, init=Normal(0.02))
        self.wv = Linear(config.dim, config.kv_heads * config.head_dim, init=Normal(0.02))
        self.wo = Linear(config.n_heads * config.head_dim, config.dim, init=residual)

    def forward(self, x: Tensor, *, rope: Tensor, attend: Attend) -> Tensor:
        # The head count is left to the shape, since a tp rank holds only some of the heads.
        q, k, v = (w(x).unflatten(-1, (-1, self.head_dim)) for w in (self.wq, self.wk, self.wv))
        return self.wo(attend(rotate(q, rope), rotate(k, rope), v).flatten(2))


class FeedForward(nn.Module):
    """SwiGLU, with Meta's names: w1 is the gate, w3 goes up and w2 down."""

    def __init__(self, config: LlamaConfig, residual: Normal) -> None:
        super().__init__()
        self.w1 = Linear(config.dim, config.hidden_dim, init=Normal(0.02))
        self.w2 = Linear(config.hidden_dim, config.dim, init=residual)
        self.w3 = Linear(config.dim, config.hidden_dim, init=residual)

    def gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    def forward(self, x: Tensor) -> Tensor:
        # The activation is among a block's largest tensors, so backward recomputes it. A compiler does that unasked.
        gated = self.gated if torch.compiler.is_compiling() else partial(checkpoint, self.gated, use_reentrant=False)
        return self.w2(gated(self.w1(x), self.w3(x)))


class Block(nn.Module):
    def __init__(self, config: LlamaConfig, index: int) -> None:
        super().__init__()
        residual = Normal(0.02 / math.sqrt(2 * (index + 1 if config.depth_init else config.n_layers)))
        self.attention_norm = RMSNorm(config.dim, config.norm_eps)
        self.attention = Attention(config, residual)
        self.ffn_norm = RMSNorm(config.dim, config.norm_eps)
        self.feed_forward = FeedForward(config, residual)

    def forward(self, x: Tensor, rope: Tensor, attend: Attend) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rope=rope, attend=attend)
        return x + self.feed_forward(self.ffn_norm(x))


class OutputHead(Linear):
    """Logits, or with targets their summed loss. The chunks run inside one call, so FSDP gathers and reduces once."""

    def forward(self, input: Tensor, targets: Tensor | None = None, grad_scale: Tensor | float = 1.0) -> Tensor:
        if targets is None:
            return super().forward(input)
        if self.bias is not None:
            raise UserError("the fused loss would leave out output.bias. In OutputHead, take the loss of the logits.")
        return linear_cross_entropy(input, self.weight.to(input.dtype), targets, grad_scale=grad_scale)


class Llama(nn.Module):
    """A decoder that starts initialised, from torch's random state.

    Under `torch.device("meta")` it takes no memory: shard it, then call `to_empty` and `init_weights`.
    """

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.compute_dtype: torch.dtype | None = None  # of the activations; None is the weights' type
        device = torch.get_default_device()
        head = Normal(config.dim**-0.5, cut=3.0)
        embedding = head if config.tie_embeddings else Normal(1.0)
        with torch.device("meta"):  # skips torch's own initialisation, which would be overwritten
            self.tok_embeddings = Embedding(config.vocab_size, config.dim, init=embedding)
            self.layers = nn.ModuleList(Block(config, index) for index in range(config.n_layers))
            self.norm = RMSNorm(config.dim, config.norm_eps)
            self.output = OutputHead(config.dim, config.vocab_size, init=head)
        self.tie_weights()
        if device.type != "meta":
            self.to_empty(device=device).init_weights(int(torch.randint(2**62, (), device="cpu")))

    @classmethod
    def on_meta(cls, config: LlamaConfig) -> "Llama":
        with torch.device("meta"):
            return cls(config)

    def tie_weights(self) -> None:
        """Call this after anything that replaces parameters one module at a time."""
        if self.config.tie_embeddings:
            self.output.weight = self.tok_embeddings.weight

    def to_empty(self, *, device: torch.device | str | int | None, recurse: bool = True) -> "Llama":
        super().to_empty(device=device, recurse=recurse)
        self.tie_weights()
        return self

    def init_weights(self, seed: int = 0) -> None:
        """Fill this rank's shards. A seed gives the same model, bit for bit, on any mesh and device."""
        fill_shards([*self.named_parameters(), *self.named_buffers()], partial(initial_values, self, seed))

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward. The input embedding is a look-up, and a tied matrix counts once, as the head."""
        look_up = 0 if self.config.tie_embeddings else self.tok_embeddings.weight.numel()
        attention = sum(m.wq.out_features for m in self.modules() if isinstance(m, Attention)) * seq_len
        return 6 * (sum(p.numel() for p in self.parameters()) - look_up) + 12 * attention

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        *,
        document_starts: np.ndarray | Tensor | None = None,
        cache: Sequence[KVCache] | None = None,
        grad_scale: Tensor | float = 1.0,
    ) -> Tensor:
        """The loss summed over targets other than -100, or the logits if there are no targets.

        `tokens` and `targets` are [batch, positions], with `targets[:, i]` the token that follows `tokens[:, i]`.
        `document_starts`: see `DocumentAttention`. `cache`: a `KVCache` for each layer. `grad_scale`: see
        `linear_cross_entropy`.
        """
        start = cache[0].length if cache else 0
        rope = rope_table(self.config, torch.arange(start, start + tokens.size(1), device=tokens.device))
        attend = causal_attention if document_starts is None else DocumentAttention(document_starts, tokens.device)
        x = self.tok_embeddings(tokens)
        x = x.to(self.compute_dtype or x.dtype)
        for i, layer in enumerate(self.layers):
            x = layer(x, rope, cache[i] if cache else attend)
        return self.output(self.norm(x), targets, grad_scale)
