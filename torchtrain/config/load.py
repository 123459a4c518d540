"""A TOML file and flags to a checked JobConfig, and back."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import tomli_w
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from torchtrain.config.defaults import open_keys
from torchtrain.config.flags import is_extra, parse_flags
from torchtrain.config.keys import SECTIONS, TABLE_LISTS
from torchtrain.config.migrate import upgrade_config, with_earlier_defaults
from torchtrain.config.schema import JobConfig
from torchtrain.config.toml_files import Layer, read_layers
from torchtrain.config.translation import Setting, Translation, show
from torchtrain.errors import UserError


def load_config(
    source: str | os.PathLike[str] | Sequence[str] | None = None,
    overrides: Mapping[str, Any] | Sequence[str] = (),
) -> JobConfig:
    """Read and check a config, but not the files that it names. Raises UserError.

    `source` is a TOML file, a command line such as `sys.argv[1:]`, or None for the defaults.
    `overrides` beat it: `{"training.steps": 5}` or `["--training.steps", "5"]`.
    """
    words = [f"--job.config_file={source}"] if isinstance(source, str | os.PathLike) else list(source or ())
    if isinstance(overrides, Mapping):
        path, flags = parse_flags(words)
        flags |= overrides
    else:
        path, flags = parse_flags([*words, *overrides])
    files = read_layers(path) if path is not None else []
    layers = [(place, upgrade_config(values)) for place, values in [*files, ("command line", flags)]]
    extra = _take_extra(layers)
    translation = Translation(layers)
    settings = translation.settings()
    _choose_among_alternatives(settings, translation.places)
    return translation.finish(with_earlier_defaults(_validated(settings, extra)), settings)


def dump_config(config: JobConfig) -> str:
    """TOML that loads as an equal config, but for the secrets in its addresses. Open keys stay unset."""
    tables = config.model_dump(exclude_none=True)
    for key in open_keys(config):
        section, name = key.split(".")
        tables[section].pop(name, None)
    if config.model.init_from:  # which may have adapters. Unset keys take their values, and rank = 0 would merge them
        tables["lora"] = config.lora.model_dump(exclude_unset=True, exclude_none=True)
        if "freeze" not in config.model.model_fields_set:
            del tables["model"]["freeze"]
    # TOML would refuse a [[table]] that is added after an empty list of that name.
    if not config.stages:
        del tables["stages"]
    if not config.optimizer.groups:
        del tables["optimizer"]["groups"]
    return tomli_w.dumps(tables)


def _take_extra(layers: list[Layer]) -> dict[str, Any]:
    """The free table, from the files' `[extra]` and flags such as `--extra.a.b`. None takes a key out."""
    root: dict[str, Any] = {}
    for place, values in layers:
        for key in filter(is_extra, list(values)):
            value = values.pop(key)
            for name in reversed(key.split(".")):
                value = {name: value}
            root = _overlaid(root, value, f"{place}: {key}")
    return root.get("extra", {})


def _overlaid(below: Any, above: Any, place: str) -> Any:
    if not isinstance(above, dict):
        return above
    if not isinstance(below, dict):
        raise UserError(f"{place} cannot be set, since it would replace {show(below)} by a table.")
    merged = below | {key: _overlaid(below.get(key, {}), value, place) for key, value in above.items()}
    return {key: value for key, value in merged.items() if value is not None}


def _choose_among_alternatives(settings: dict[str, Setting], places: list[str]) -> None:
    """Of keys that stand in each other's place, the one from the latest place counts."""
    for name, section in SECTIONS.items():
        for alternatives in section.ALTERNATIVES:
            keys = [f"{name}.{key}" for key in alternatives]
            given = [key for key in keys if key in settings and settings[key].value is not None]
            given.sort(key=lambda key: places.index(settings[key].place))
            for key in given[:-1]:
                beaten, winner = settings.pop(key), settings[given[-1]]
                if beaten.place == winner.place:
                    raise UserError(f"{beaten} and {winner.line} stand in each other's place. Keep one.")


def _validated(settings: dict[str, Setting], extra: dict[str, Any]) -> JobConfig:
    tables: dict[str, Any] = {"extra": extra}
    for key, setting in settings.items():
        section, _, name = key.rpartition(".")
        table = tables.setdefault(section, {}) if section else tables
        table[name] = setting.value
    try:
        return JobConfig.model_validate(tables)
    except ValidationError as error:
        raise UserError(_explain(error.errors(), settings)) from None


def _explain(errors: list[ErrorDetails], settings: dict[str, Setting]) -> str:
    """One line for each wrong key, as its user spelt it."""
    lines: dict[str, str] = {}
    # A key of several types fails once for each; the failure that got deepest is about the type that was meant.
    # A key that is missing may only be misspelt, so the unknown one is named first.
    for error in sorted(errors, key=lambda e: (-len(e["loc"]), e["type"].endswith(("_type", "missing")))):
        key = ".".join(map(str, error["loc"][:2]))
        reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
        list_key = "stages" if key.startswith("stages.") else key
        if list_key in TABLE_LISTS and list_key in settings:
            lines.setdefault(key, _explain_table(list_key, settings[list_key], error, reason))
        elif setting := settings.get(key):
            inner = f"{error['loc'][-1]}: " if len(error["loc"]) > 3 else ""
            lines.setdefault(key, f"{setting}: {inner}{reason}.")
        elif is_extra(key):
            lines.setdefault(key, f"{key} should be a string, a finite number, a boolean, a list or a table.")
        else:  # a check across keys, whose message names them
            places = sorted({setting.place for name, setting in settings.items() if name in reason})
            lines.setdefault(key, f"{' and '.join(places) or 'config'}: {reason}.")
    return "\n".join(lines.values())


def _explain_table(key: str, setting: Setting, error: ErrorDetails, reason: str) -> str:
    """For an error in a list of tables, such as `[[stages]]`."""
    noun, schema = TABLE_LISTS[key]
    inside = error["loc"][len(key.split(".")) :]
    if not inside:
        hint = f" Write [[{key}]], with two brackets." if isinstance(setting.value, dict) else ""
        return f"{setting}: {reason}.{hint}"
    # The other parts are positions, and pydantic's names for the members of a union.
    names = [part for part in inside if isinstance(part, str) and part.isidentifier() and part.islower()]
    if error["type"] == "extra_forbidden" and len(names) == 1:
        reason = f"a {noun} has only the keys {', '.join(schema.model_fields)}"
    table = f"{noun} {int(inside[0]) + 1}"
    return ": ".join([setting.place, table if key == "stages" else f"{key}: {table}", *names, f"{reason}."])
