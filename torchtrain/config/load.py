"""A TOML file and flags to a checked JobConfig, and back."""

import codecs
import difflib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli
import tomli_w
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from torchtrain.config.flags import parse_flags
from torchtrain.config.keys import KEYS, SECTIONS
from torchtrain.config.schema import JobConfig
from torchtrain.config.spellings import CONVERTED, RENAMED, respell
from torchtrain.errors import UserError

_COMMAND_LINE = "command line"


@dataclass(frozen=True)
class _Setting:
    value: Any
    place: str
    spelling: str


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
    settings = {} if path is None else _respell_all(_read_toml(path), path)
    settings |= _respell_all(flags, _COMMAND_LINE)

    tables: dict[str, dict[str, Any]] = {}
    for key, setting in settings.items():
        section, name = key.split(".")
        tables.setdefault(section, {})[name] = setting.value
    try:
        return JobConfig.model_validate(tables)
    except ValidationError as error:
        raise UserError(_explain(error.errors(), settings)) from None


def dump_config(config: JobConfig) -> str:
    """TOML that loads as an equal config."""
    return tomli_w.dumps(config.model_dump(exclude_none=True))


def _read_toml(path: str) -> dict[str, Any]:
    """The file's values by `section.key`."""
    try:
        raw = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UserError(f"cannot read the config file {path}: {error.strerror}.") from None
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
        tables = tomli.loads(text)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        end = f"at the end of the file, line {len(text.splitlines())}"
        raise UserError(f"{path}: broken TOML: {str(error).replace('at end of document', end)}.") from None

    values: dict[str, Any] = {}
    for section, table in tables.items():
        if not isinstance(table, dict):
            hint = f" Write [{section}] once, above its keys." if section in SECTIONS else _suggest(section)
            raise UserError(f"{path}: {section} stands outside a [section].{hint}")
        if not table and section not in SECTIONS:
            raise UserError(f"{path}: unknown section [{section}]. The sections are {', '.join(SECTIONS)}.")
        values |= {f"{section}.{name}": value for name, value in table.items()}
    return values


def _respell_all(values: Mapping[str, Any], place: str) -> dict[str, _Setting]:
    known = KEYS.keys() | RENAMED.keys() | CONVERTED.keys()
    if unknown := [key for key in values if key not in known]:
        raise UserError("\n".join(f"{place}: unknown key {key}.{_suggest(key)}" for key in unknown))
    settings: dict[str, _Setting] = {}
    for spelling, given in values.items():
        try:
            meaning = respell(spelling, given)
        except ValueError as error:
            raise UserError(f"{place}: {spelling} = {_show(given)}: {error}.") from None
        for key, value in meaning.items():
            if key in settings and _show(settings[key].value) != _show(value) and settings[key].value != value:
                other = settings[key].spelling
                raise UserError(
                    f"{place}: {other} = {_show(values[other])} and {spelling} = {_show(given)} "
                    f"both set {key}, and disagree. Keep one."
                )
            settings[key] = _Setting(value, place, spelling)
    return settings


def _suggest(key: str) -> str:
    """The right name in another section, or else a close name."""
    section, _, name = key.lower().rpartition(".")
    by_section = sorted(KEYS, key=lambda k: -difflib.SequenceMatcher(None, section, k.split(".")[0]).ratio())
    matches = [k for k in by_section if k.split(".")[1] == name]
    matches += difflib.get_close_matches(key.lower(), [*KEYS, *RENAMED], n=1)
    if not matches:
        return " See --help for the keys."
    return f" Did you mean {RENAMED.get(matches[0], matches[0])}?"


def _explain(errors: list[ErrorDetails], settings: dict[str, _Setting]) -> str:
    """One line for each wrong key, as its user spelt it."""
    lines: dict[str, str] = {}
    # A key of several types fails once for each; the failure that got deepest is about the type that was meant.
    for error in sorted(errors, key=lambda error: (-len(error["loc"]), error["type"].endswith("_type"))):
        key = ".".join(map(str, error["loc"][:2]))
        reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
        if setting := settings.get(key):
            inner = f"{error['loc'][-1]}: " if len(error["loc"]) > 3 else ""
            lines.setdefault(key, f"{setting.place}: {setting.spelling} = {_show(setting.value)}: {inner}{reason}.")
        else:  # a check across keys, whose message names them
            places = sorted({setting.place for name, setting in settings.items() if name in reason})
            lines.setdefault(key, f"{' and '.join(places) or 'config'}: {reason}.")
    return "\n".join(lines.values())


def _show(value: Any) -> str:
    return repr(value) if isinstance(value, float) else json.dumps(value, default=str, ensure_ascii=False)
