"""The `[objective]` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from torchtrain.addresses import masked
from torchtrain.config.section import NonEmptyStr, Section

ModelName = Annotated[NonEmptyStr, AfterValidator(masked)]  # as in `model.init_from`

_KEYS = {"dpo": ("beta", "loss", "sft_weight", "reference"), "distill": ("teacher", "temperature", "weight")}


class ObjectiveSection(Section):
    """What the run minimises."""

    name: Literal["next_token", "dpo", "distill"] = Field(
        default="next_token",
        description="The next token's cross-entropy, direct preference optimisation, or distillation from a teacher.",
    )
    beta: PositiveFloat = Field(default=0.1, description="For dpo: a higher value stays closer to the reference.")
    loss: Literal["sigmoid", "ipo", "length_normalised"] = Field(
        default="sigmoid", description="For dpo: the loss of a pair."
    )
    sft_weight: NonNegativeFloat = Field(
        default=0.0, description="For dpo: weight of the next-token loss on the chosen responses."
    )
    reference: ModelName | None = Field(
        default=None, description="For dpo: the model that rewards are measured against. Unset: the starting model."
    )
    teacher: ModelName | None = Field(
        default=None, description="For distill: the frozen model to learn from, named as in model.init_from."
    )
    temperature: PositiveFloat = Field(
        default=1.0, description="For distill: both models' logits are divided by this in the KL divergence."
    )
    weight: float = Field(
        default=1.0, gt=0, le=1, description="For distill: the divergence's share. The rest is the next-token loss."
    )

    @property
    def settings(self) -> dict[str, Any]:
        """The name, and the keys that this objective has."""
        return self.model_dump(include={"name", *_KEYS.get(self.name, ())}, exclude_none=True)

    @property
    def takes_pairs(self) -> bool:
        return self.name == "dpo"

    @model_validator(mode="after")
    def _keys_fit_the_name(self) -> Self:
        """By value, since a dumped config has every key."""
        for name, keys in _KEYS.items():
            for key in keys:
                if name != self.name and getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f'objective.{key} has no effect unless objective.name = "{name}"')
        if self.name == "distill" and self.teacher is None:
            raise ValueError('objective.name = "distill" needs objective.teacher')
        return self
