"""The `[model]` section."""

from dataclasses import fields, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationInfo, field_validator

from torchtrain.addresses import masked
from torchtrain.config.any_shape import Shape
from torchtrain.config.degrees import ceil_div
from torchtrain.config.families import FAMILIES
from torchtrain.config.flavors import FLAVORS, in_family
from torchtrain.config.section import NonEmptyStr, Section
from torchtrain.config.shape import DELTA_FIELDS, LlamaConfig, RopeScaling
from torchtrain.errors import UserError

if TYPE_CHECKING:
    Flavor = str
    FamilyName = str
else:
    Flavor = Literal[*FLAVORS]
    FamilyName = Literal[*FAMILIES]


class ModelSection(Section):
    """The model. The keys from `dim` on override the flavour where they are set."""

    name: FamilyName = Field(
        default="llama",
        description="Model family. It sets the switches from `head_dim` on, and the architecture that `export` writes. "
        "`init_from`, and a flavour that is named for a family, bring their own.",
    )
    flavor: Flavor = Field(
        default="debugmodel",
        description="A named shape. The llama3 ones scale RoPE as Llama 3.1 does; Llama 3.2's own 1B has factor 32.",
    )
    # A model needs no secret in its address, since the hub takes HF_TOKEN. So none gets further than this.
    init_from: Annotated[NonEmptyStr, AfterValidator(masked)] | None = Field(
        default=None,
        description="Take weights, shape and tokenizer from a run, a checkpoint, a Hugging Face folder or a hub name. "
        "With published weights, also by way of a run, unset keys get their values for fine-tuning.",
    )
    backend: Literal["auto", "native", "transformers"] = Field(
        default="auto",
        description="What computes the model of `init_from`. auto takes torchtrain's own decoder for the families that "
        "it has, and transformers' module for any other, which needs the extra `transformers`.",
    )
    freeze: list[NonEmptyStr] = Field(
        default=[],
        description='Parameters that do not train, by name or pattern, as in ["tok_embeddings", "layers.?"].',
    )
    dim: PositiveInt | None = Field(default=None, description="Width of the residual stream.")
    n_layers: PositiveInt | None = Field(default=None, description="Transformer blocks.")
    n_heads: PositiveInt | None = Field(default=None, description="Query heads.")
    n_kv_heads: PositiveInt | None = Field(default=None, description="Key and value heads; must divide n_heads.")
    hidden_dim: PositiveInt | None = Field(
        default=None, description="Width inside the feed-forward layers. Unset: in the flavour's proportion to dim."
    )
    vocab_size: PositiveInt | None = Field(
        default=None, description="Rows of the embedding. Unset: the tokenizer's size. It cannot be smaller."
    )
    norm_eps: PositiveFloat | None = Field(default=None, description="Epsilon of RMSNorm.")
    rope_theta: PositiveFloat | None = Field(default=None, description="Base of the RoPE frequencies.")
    rope_scaling: bool | RopeScaling | None = Field(
        default=None,
        description="RoPE scaling: false, true for Llama 3.1's, or a table. Llama 3.1's has factor (8), "
        'low_freq_factor (1), high_freq_factor (4) and original_max_position_embeddings (8192). type = "yarn" has '
        "factor, original_max_position_embeddings, beta_fast (32), beta_slow (1) and attention_factor. "
        'type = "linear" has factor.',
    )
    tie_embeddings: bool | None = Field(default=None, description="One matrix for the embedding and the output head.")
    depth_init: bool | None = Field(
        default=None, description="Scale a block's initial weights by its own depth, not by the model's."
    )
    head_dim: PositiveInt | None = Field(default=None, description="Size of a head. Llama's is dim / n_heads.")
    qkv_bias: bool | None = Field(default=None, description="A bias on the query, key and value projections.")
    qk_norm: bool | Literal["head", "all"] | None = Field(
        default=None, description='An RMSNorm on queries and keys: over each "head" (or true), or "all" heads together.'
    )
    attention_scale: PositiveFloat | None = Field(
        default=None, description="Factor on the attention scores. Llama's is 1 / sqrt(head_dim)."
    )
    sliding_window: NonNegativeInt | None = Field(
        default=None, description="Positions that a token attends to, its own included. 0 is no window."
    )
    window_pattern: str | None = Field(
        default=None,
        pattern="^[SF]+$",
        description='Which layers have the window: S (sliding) or F (full) for each, repeated, as in "SSSF".',
    )
    window_rope_theta: PositiveFloat | None = Field(
        default=None, description="RoPE base of the layers with a window, which then take no rope_scaling."
    )
    rope_pattern: str | None = Field(
        default=None,
        pattern="^[RN]+$",
        description='Which layers use RoPE: R or N (none) for each, repeated, as in "RRRN".',
    )
    partial_rotary_factor: float | None = Field(
        default=None, gt=0, le=1, description="Share of each head's features that RoPE turns."
    )
    norm_placement: Literal["before", "after", "both"] | None = Field(
        default=None, description="Whether the input of attention and feed-forward is normed, their output, or both."
    )
    norm_offset: bool | None = Field(default=None, description="Norms multiply by 1 + weight, and weights start at 0.")
    activation: Literal["silu", "gelu_tanh"] | None = Field(default=None, description="Of the feed-forward's gate.")
    scale_embeddings: bool | None = Field(default=None, description="Multiply the embeddings by sqrt(dim).")
    embedding_multiplier: PositiveFloat | None = Field(default=None, description="Factor on the embeddings.")
    residual_multiplier: PositiveFloat | None = Field(
        default=None, description="Factor on what attention and feed-forward add to the residual stream."
    )
    logits_divisor: PositiveFloat | None = Field(default=None, description="The logits are divided by this.")
    logits_soft_cap: PositiveFloat | None = Field(
        default=None, description="Keep the logits within plus and minus this, as cap * tanh(logits / cap)."
    )
    attention_gate: bool | None = Field(
        default=None, description="A sigmoid gate on attention's output, from its input."
    )
    attention_out_bias: bool | None = Field(default=None, description="A bias on attention's output projection.")
    mlp_bias: bool | None = Field(default=None, description="A bias on the feed-forward's three projections.")
    n_experts: NonNegativeInt | None = Field(default=None, description="Routed experts in a layer. 0 is a dense model.")
    experts_per_token: NonNegativeInt | None = Field(default=None, description="Experts that the router gives a token.")
    expert_dim: NonNegativeInt | None = Field(default=None, description="Width inside a routed expert.")
    shared_expert_dim: NonNegativeInt | None = Field(
        default=None, description="Width inside the expert that every token takes. 0 is none."
    )
    shared_expert_gate: bool | None = Field(default=None, description="A sigmoid gate on the shared expert's output.")
    router_scores: Literal["softmax", "sigmoid"] | None = Field(
        default=None, description="How the router's logits become scores."
    )
    router_normalise: bool | None = Field(default=None, description="Make the weights of a token's experts sum to 1.")
    router_bias: bool | None = Field(
        default=None, description="A bias that steers the choice of experts toward an even load, and not their weights."
    )
    router_scale: PositiveFloat | None = Field(default=None, description="Factor on the routed experts' weights.")
    expert_groups: PositiveInt | None = Field(default=None, description="Groups into which the experts fall.")
    groups_per_token: PositiveInt | None = Field(
        default=None, description="A token's experts come from this many groups, those with the best two scores."
    )
    dense_layers: NonNegativeInt | None = Field(
        default=None, description="Leading layers that have a dense feed-forward in place of experts."
    )
    mixer_pattern: str | None = Field(
        default=None,
        pattern="^[AD]+$",
        description='What mixes positions: A (attention) or D (Gated DeltaNet) for each layer, repeated, as in "DDDA".',
    )
    delta_key_heads: PositiveInt | None = Field(default=None, description="Gated DeltaNet's query and key heads.")
    delta_value_heads: PositiveInt | None = Field(
        default=None, description="Its value heads, a multiple of delta_key_heads."
    )
    delta_key_dim: PositiveInt | None = Field(default=None, description="Size of its query and key heads.")
    delta_value_dim: PositiveInt | None = Field(default=None, description="Size of its value heads.")
    delta_conv_size: PositiveInt | None = Field(default=None, description="Positions that its convolution sees.")

    @field_validator("flavor", mode="before")
    @classmethod
    def _within_family(cls, flavor: Any, info: ValidationInfo) -> Any:
        """With name = "mistral", "7B" is Mistral's 7B."""
        return own if (own := f"{info.data.get('name')}-{flavor}") in FLAVORS else flavor

    @field_validator("qk_norm")
    @classmethod
    def _true_is_head(cls, qk_norm: bool | str | None) -> bool | str | None:
        return "head" if qk_norm is True else qk_norm

    @property
    def family(self) -> str | None:
        """None for the default, which is in every dumped config and so cannot overrule a flavour or `init_from`."""
        return None if self.name == "llama" else self.name

    def shape_over(self, base: Shape) -> Shape:
        """An existing model's shape, with this section's overrides."""
        if self.backend not in ("auto", base.backend):
            raise UserError(
                f'model.backend = "{self.backend}", but the checkpoint was trained with "{base.backend}". '
                "Remove model.backend, or start from an export of it."
            )
        if isinstance(base, LlamaConfig):
            return self.shape(base)
        for key in ("name" if self.family else "", *(field.name for field in fields(LlamaConfig))):
            if getattr(self, key, None) not in (None, getattr(base, key, None)):
                raise base.refusal(f"model.{key}", "Remove it: that model's config.json alone gives its shape.")
        return base

    def shape(self, base: LlamaConfig | None = None) -> LlamaConfig:
        """The flavour, or `base`, with this section's overrides."""
        if base is None:
            if self.backend == "transformers" and self.init_from is None:
                raise UserError('model.backend = "transformers" needs model.init_from, whose config.json it builds.')
            base = FLAVORS[self.flavor]
            if self.family and base.family == "llama":
                base = in_family(self.name, base)
            elif self.family not in (None, base.family):
                raise UserError(f'model.flavor = "{self.flavor}" is not of model.name = "{self.name}". Remove one.')
            if self.dim and self.hidden_dim is None:  # a multiple of 16 keeps a GPU's products aligned
                base = replace(base, hidden_dim=16 * ceil_div(base.hidden_dim * self.dim, 16 * base.dim))
        values: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(LlamaConfig)}
        overrides = {name: value for name, value in values.items() if value is not None}
        if isinstance(self.rope_scaling, bool):
            overrides["rope_scaling"] = RopeScaling() if self.rope_scaling else None
        if self.sliding_window == 0:
            overrides["sliding_window"] = None
        shape = replace(base, **overrides)
        for key in ("window_pattern", "window_rope_theta"):
            if key in overrides and shape.sliding_window is None:
                raise UserError(f"model.{key} has no effect without a window. Set model.sliding_window.")
        for key in shape.unused_fields():
            if key in overrides and overrides[key] != getattr(base, key):
                needs = 'model.mixer_pattern, as in "DDDA"' if key in DELTA_FIELDS else "model.n_experts"
                raise UserError(f"model.{key} has no effect, as no layer is of that kind. Set {needs}.")
        return shape
