"""The shape of a model, the named shapes, and the `[model]` section. They are here so that a config needs no torch."""

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from torchtrain.config.degrees import list_divisors
from torchtrain.config.section import NonEmptyStr, Section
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
if TYPE_CHECKING:
    Flavor = str
else:
    Flavor = Literal[*FLAVORS]


class ModelSection(Section):
    """The model. The keys from `dim` on override the flavour where they are set."""

    name: Literal["llama"] = Field(default="llama", description="Model family.")
    flavor: Flavor = Field(
        default="debugmodel",
        description="A named shape. The llama3 ones scale RoPE as Llama 3.1 does; Llama 3.2's own 1B has factor 32.",
    )
    init_from: NonEmptyStr | None = Field(
        default=None,
        description="Take weights, shape and tokenizer from a run, a checkpoint, a Hugging Face folder or a hub name.",
    )
    dim: PositiveInt | None = Field(default=None, description="Width of the residual stream.")
    n_layers: PositiveInt | None = Field(default=None, description="Transformer blocks.")
    n_heads: PositiveInt | None = Field(default=None, description="Query heads.")
    n_kv_heads: PositiveInt | None = Field(default=None, description="Key and value heads; must divide n_heads.")
    hidden_dim: PositiveInt | None = Field(default=None, description="Width inside the feed-forward layers.")
    vocab_size: PositiveInt | None = Field(
        default=None, description="Rows of the embedding. Unset: the tokenizer's size. It cannot be smaller."
    )
    norm_eps: PositiveFloat | None = Field(default=None, description="Epsilon of RMSNorm.")
    rope_theta: PositiveFloat | None = Field(default=None, description="Base of the RoPE frequencies.")
    rope_scaling: bool | RopeScaling | None = Field(
        default=None,
        description="Llama 3.1's RoPE scaling: true, false, or a table of factor (8), low_freq_factor (1), "
        "high_freq_factor (4) and original_max_position_embeddings (8192).",
    )
    tie_embeddings: bool | None = Field(default=None, description="One matrix for the embedding and the output head.")
    depth_init: bool | None = Field(
        default=None, description="Scale a block's initial weights by its own depth, not by the model's."
    )

    def shape(self, base: LlamaConfig | None = None) -> LlamaConfig:
        """The flavour, or `base`, with this section's overrides."""
        values: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(LlamaConfig)}
        overrides = {name: value for name, value in values.items() if value is not None}
        if isinstance(self.rope_scaling, bool):
            overrides["rope_scaling"] = RopeScaling() if self.rope_scaling else None
        return replace(base or FLAVORS[self.flavor], **overrides)
