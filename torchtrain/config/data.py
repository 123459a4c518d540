"""The sections that say what to train on."""

import io
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_serializer, model_validator

from torchtrain.config.section import NonEmptyStr, Section


def _known_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=name)
    except LookupError:
        raise ValueError('should be a text encoding that Python knows, such as "cp1252" or "shift_jis"') from None
    return name


class ReadOptions(Section):
    """How files are read. `[data]` sets these for all sources, and a source's own table overrides them."""

    format: Literal["auto", "text", "json", "csv", "parquet"] = Field(
        default="auto", description="auto goes by the file's extension. json includes JSON Lines, and csv TSV."
    )
    text_field: NonEmptyStr | None = Field(
        default=None,
        description="Field or column that holds a record's text; a.b is a nested one. "
        "Unset: chat turns, Alpaca's fields, text or content, whichever the records have.",
    )
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = Field(
        default=None, description="Encoding of files with no byte-order mark. Unset: UTF-8 or UTF-16."
    )
    skip_bad_records: bool = Field(default=False, description="Skip and count unreadable records instead of stopping.")
    train_on_prompts: bool = Field(
        default=False, description="Make all tokens of instruction and chat records targets, not only the responses."
    )
    token_dtype: Literal["uint16", "uint32"] | None = Field(
        default=None, description="Type of the ids in a .bin file with no header. Unset: uint16, as in nanoGPT."
    )
    max_files: PositiveInt | None = Field(
        default=None, description="Download only the first so many files of a Hugging Face data set. Unset: all."
    )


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


class TokenizerSection(Section):
    """How text becomes tokens."""

    path: NonEmptyStr | None = Field(
        default=None,
        description="A SentencePiece .model, a tokenizer.json, a folder with either, or a Hugging Face model's name. "
        "Unset: train one on the data.",
    )
    vocab_size: PositiveInt | None = Field(
        default=None, description="Most pieces of a tokenizer that is trained on the data. Unset: the flavour's."
    )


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
