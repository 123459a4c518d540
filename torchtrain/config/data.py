"""The sections that say what to train on."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_serializer, model_validator

from torchtrain.config.reading import ReadOptions
from torchtrain.config.section import NonEmptyStr, Section


class SourceTable(ReadOptions):
    """One entry of a list of data sets."""

    path: NonEmptyStr = Field(description="What `data.dataset` takes as a string.")
    weight: PositiveFloat | None = Field(default=None, description="Its share of the sequences, relative to the rest.")

    @model_serializer(mode="wrap")
    def _only_keys_that_are_set(self, serialize: Any) -> dict[str, Any]:
        # Written out, a default would override [data] when the resolved config is loaded again.
        return {key: value for key, value in serialize(self).items() if key in self.model_fields_set}


def _all_weights_or_none(sources: list[Any]) -> list[Any]:
    if len({getattr(source, "weight", None) is None for source in sources}) > 1:
        raise ValueError("give every source a weight, or none")
    return sources


SourceList = Annotated[list[NonEmptyStr | SourceTable], Field(min_length=1), AfterValidator(_all_weights_or_none)]


class _Dataset(Section):
    # A base of its own puts this key first in --help and in the reference.
    dataset: NonEmptyStr | SourceList = Field(
        default="stdlib",
        description="stdlib, a file, a folder, a glob, a Hugging Face data set (owner/name, alpaca, c4), "
        'or a list of those or of tables such as {path = "a.txt", weight = 3}.',
    )


class DataSection(ReadOptions, _Dataset):
    """The training data."""

    cache_folder: NonEmptyStr | None = Field(
        default=None,
        description="Where tokens are cached. Unset: $TORCHTRAIN_CACHE, or torchtrain in $XDG_CACHE_HOME or ~/.cache.",
    )
    shuffle: bool = Field(default=True, description="Take the sequences in a new order each epoch.")
    mask_documents: bool = Field(default=False, description="Keep packed documents from attending to each other.")


class ValidationSection(Section):
    """Loss on data that is not trained on. It is measured when `dataset` or `fraction` is set."""

    dataset: NonEmptyStr | SourceList | None = Field(
        default=None, description="A separate data set, named as data.dataset is and read with the same options."
    )
    fraction: float = Field(
        default=0.0, ge=0, lt=1, description="Share of each training source, at its end, to hold out instead."
    )
    interval: PositiveInt = Field(default=100, description="Steps between measurements; the last step has one too.")
    steps: PositiveInt | None = Field(default=None, description="Global batches in a measurement. Unset: all.")

    @model_validator(mode="after")
    def _dataset_or_fraction(self) -> Self:
        if self.dataset is not None and self.fraction:
            raise ValueError("validation.dataset and validation.fraction are both set. Keep one")
        return self
