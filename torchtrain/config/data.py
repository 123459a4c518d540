"""The sections that say what to train on."""

from pydantic import Field, PositiveInt

from torchtrain.config.section import NonEmptyStr, Section


class TokenizerSection(Section):
    """How text becomes tokens."""

    path: NonEmptyStr | None = Field(default=None, description="A tokenizer. Unset: train one on the data.")
    vocab_size: PositiveInt | None = Field(
        default=None, description="Most pieces of a tokenizer that is trained on the data. Unset: the flavour's."
    )


class DataSection(Section):
    """The training data."""

    dataset: NonEmptyStr = Field(default="stdlib", description='"stdlib" or a path.')
    cache_folder: NonEmptyStr | None = Field(default=None, description="Where tokens are cached.")
    shuffle: bool = Field(default=True, description="Take the sequences in a new order each epoch.")
    mask_documents: bool = Field(default=False, description="Keep packed documents from attending to each other.")


class ValidationSection(Section):
    """Loss on data that is not trained on. It is measured when `dataset` or `fraction` is set."""

    dataset: NonEmptyStr | None = Field(default=None, description="A separate data set.")
    fraction: float = Field(default=0.0, ge=0, lt=1, description="Share of the training data to hold out instead.")
    interval: PositiveInt = Field(default=100, description="Steps between measurements; the last step has one too.")
    steps: PositiveInt | None = Field(default=None, description="Global batches in a measurement. Unset: all.")
