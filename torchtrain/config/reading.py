"""The keys that say how files become tokens."""

import io
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveInt

from torchtrain.config.section import NonEmptyStr, Section


def _known_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=name)
    except LookupError:
        raise ValueError('should be a text encoding that Python knows, such as "cp1252" or "shift_jis"') from None
    return name


# Version 0.1 put these in every cache key. A later key counts only when set, so old entries keep their names.
_ALWAYS_IN_RECIPE = {"format", "text_field", "encoding", "skip_bad_records", "train_on_prompts", "token_dtype"}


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

    @property
    def recipe(self) -> dict[str, Any]:
        """The options that decide what is read from given files."""
        later = self.model_dump(include=set(ReadOptions.model_fields) - {"max_files"}, exclude_defaults=True)
        return self.model_dump(include=_ALWAYS_IN_RECIPE) | later


class TokenizerSection(Section):
    """How text becomes tokens."""

    path: NonEmptyStr | None = Field(
        default=None,
        description="A SentencePiece .model, a tokenizer.json, a folder with either, or a Hugging Face model's name. "
        "Unset: train one on the data.",
    )
    vocab_size: PositiveInt | None = Field(
        default=None, description="Most tokens of a tokenizer that is trained on the data. Unset: the flavour's."
    )
    add_tokens: list[NonEmptyStr] = Field(
        default=[], description="Strings that each become one new token. The model's embedding grows to hold them."
    )
    chat_template: NonEmptyStr | None = Field(
        default=None, description="A Jinja file that lays out conversations. Unset: the tokenizer's own template."
    )
