"""The shape of a Llama model, and the named shapes. They live here so that a config is checked without torch."""

from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from torchtrain.config.degrees import list_divisors
from torchtrain.config.section import Section
from torchtrain.errors import UserError


class RopeScaling(Section):
    """Llama 3.1's stretch of the slow RoPE frequencies. The defaults are Llama 3.1's; factor 1 changes nothing."""

    factor: float = Field(default=8.0, ge=1)
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("low_freq_factor must be below high_freq_factor")
        return self


@dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """Everything that decides what a Llama computes. `n_kv_heads=None` gives each head its own keys and values."""

    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int | None = None
    hidden_dim: int
    vocab_size: int
    norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    tie_embeddings: bool = False
    depth_init: bool = True

    def __post_init__(self) -> None:
        for name in ("dim", "n_layers", "n_heads", "n_kv_heads", "hidden_dim", "vocab_size"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UserError(f"model.{name} = {value} must be at least 1.")
        if self.dim % (2 * self.n_heads):
            raise UserError(
                f"model.dim = {self.dim} does not split into model.n_heads = {self.n_heads} heads of an even size, "
                f"which RoPE needs. Use a multiple of {2 * self.n_heads}."
            )
        if self.n_heads % self.kv_heads:
            raise UserError(
                f"model.n_kv_heads = {self.kv_heads} does not divide model.n_heads = {self.n_heads}. "
                f"Use {list_divisors(self.n_heads)}."
            )

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def head_dim(self) -> int:
        return self.dim // self.n_heads

    @property
    def n_parameters(self) -> int:
        return sum(p.numel() for p in self._on_meta().parameters())

    def flops_per_token(self, seq_len: int) -> int:
        return self._on_meta().flops_per_token(seq_len)

    def _on_meta(self) -> Any:
        from torchtrain.models import Llama  # only here, so that a config is checked without torch

        return Llama.on_meta(self)

    def check_tensor_parallel_degree(self, tp: int) -> None:
        """Each tp rank needs whole heads. All other sizes may split unevenly."""
        if self.kv_heads % tp:
            heads = "heads" if self.kv_heads == self.n_heads else "KV heads"
            raise UserError(
                f"parallelism.tensor_parallel_degree = {tp} does not divide the model's {self.kv_heads} {heads}. "
                f"Use {list_divisors(self.kv_heads)}."
            )


def _llama3(dim: int, n_layers: int, n_heads: int, hidden_dim: int, tied: bool = False) -> LlamaConfig:
    return LlamaConfig(
        dim=dim,
        n_layers=n_layers,
        n_heads=n_heads,
        n_kv_heads=8,
        hidden_dim=hidden_dim,
        vocab_size=128256,
        rope_theta=5e5,
        rope_scaling=RopeScaling(),
        tie_embeddings=tied,
    )


FLAVORS = {
    "debugmodel": LlamaConfig(dim=256, n_layers=2, n_heads=16, hidden_dim=768, vocab_size=32000),
    "7B": LlamaConfig(dim=4096, n_layers=32, n_heads=32, hidden_dim=11008, vocab_size=32000),
    "13B": LlamaConfig(dim=5120, n_layers=40, n_heads=40, hidden_dim=13824, vocab_size=32000),
    "70B": LlamaConfig(dim=8192, n_layers=80, n_heads=64, n_kv_heads=8, hidden_dim=28672, vocab_size=32000),
    "llama3-1B": _llama3(dim=2048, n_layers=16, n_heads=32, hidden_dim=8192, tied=True),
    "llama3-8B": _llama3(dim=4096, n_layers=32, n_heads=32, hidden_dim=14336),
    "llama3-70B": _llama3(dim=8192, n_layers=80, n_heads=64, hidden_dim=28672),
}
