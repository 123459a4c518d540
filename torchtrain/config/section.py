"""What all sections of the config share."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_serializer

NonEmptyStr = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    """One TOML table. Types are strict, so that `steps = true` is an error and not 1."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, validate_assignment=True)
    # Groups of keys that stand in each other's place. The first has a default, which counts if no other is set.
    ALTERNATIVES: ClassVar[tuple[tuple[str, ...], ...]] = ()

    @model_serializer(mode="wrap")
    def _serialized(self, serialize: Any) -> Any:
        unused = [first for first, *rest in self.ALTERNATIVES if any(getattr(self, key) is not None for key in rest)]
        return {key: value for key, value in serialize(self).items() if key not in unused}
