"""A TOML file and flags to a checked JobConfig, and back."""

import codecs
import copy
import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomli
import tomli_w
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from torchtrain.config.flags import is_extra, parse_flags
from torchtrain.config.foreign import RENAMED, SPELLINGS, Given, respell, torchtitan
from torchtrain.config.keys import KEYS, SECTIONS
from torchtrain.config.schema import JobConfig
from torchtrain.errors import UserError

_COMMAND_LINE, _DEFAULT = "command line", "torchtitan's default"
_KNOWN = [*KEYS, *RENAMED, *SPELLINGS]


@dataclass(frozen=True)
class _Setting:
    value: Any
    place: str
    line: str  # as its user wrote it

    def __str__(self) -> str:
        return f"{self.place}: {self.line}"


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
    file = {} if path is None else _read_toml(path)
    extra = _with_flags(file.pop("extra", {}), {key: flags.pop(key) for key in list(flags) if is_extra(key)})
    is_torchtitan = torchtitan.is_torchtitan(file if path else {"model.name": flags.get("model.name", "llama")})
    if is_torchtitan and "validation.dataset" in file:
        file.setdefault("validation.enable", False)
    defaults = torchtitan.DEFAULTS if is_torchtitan else {}
    settings = _merge([(_DEFAULT, defaults), (path or "", file), (_COMMAND_LINE, flags)], file)

    tables: dict[str, dict[str, Any]] = {"extra": extra}
    for key, setting in settings.items():
        section, name = key.split(".")
        value = torchtitan.our_value(key, setting.value) if is_torchtitan else setting.value
        tables.setdefault(section, {})[name] = value
    try:
        config = JobConfig.model_validate(tables)
    except ValidationError as error:
        raise UserError(_explain(error.errors(), settings)) from None
    if is_torchtitan:
        torchtitan.match_schedule(config, file)
    return config


def dump_config(config: JobConfig) -> str:
    """TOML that loads as an equal config."""
    return tomli_w.dumps(config.model_dump(exclude_none=True))


def _with_flags(extra: dict[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The free table, with flags such as `extra.a.b` set in it. None takes a key out."""
    root = {"extra": extra}
    for key, value in flags.items():
        *path, name = key.split(".")
        table = root
        for part in path:
            if not isinstance(table := table.setdefault(part, {}), dict):
                raise UserError(f"{_COMMAND_LINE}: {key} cannot be set, since {part} is not a table.")
        table.pop(name, None)
        table |= {} if value is None else {name: copy.deepcopy(value)}
    return root.get("extra", {})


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
        # Shown with escapes, since the cause may be invisible, as a no-break space from a web page is.
        at = re.search(r"at line (\d+)", str(error))
        shown = ": " + repr(text.split("\n")[int(at[1]) - 1][:200]) if at else ""
        raise UserError(f"{path}: broken TOML: {str(error).replace('at end of document', end)}{shown}.") from None

    for section, table in tables.items():
        if not isinstance(table, dict):
            hint = f" Write [{section}] once, above its keys." if section in SECTIONS else _suggest(section)
            raise UserError(f"{path}: {section} stands outside a [section].{hint}")
    return dict(_flatten(tables, path))


def _flatten(table: dict[str, Any], path: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if not isinstance(value, dict) or prefix + name in (*_KNOWN, "extra"):
            yield prefix + name, value
        elif value or any(key.startswith(f"{prefix}{name}.") for key in _KNOWN):
            yield from _flatten(value, path, f"{prefix}{name}.")
        else:
            raise UserError(f"{path}: unknown section [{prefix}{name}]. The sections are {', '.join(SECTIONS)}.")


def _merge(layers: list[tuple[str, Mapping[str, Any]]], file: Mapping[str, Any]) -> dict[str, _Setting]:
    """By our keys; a later layer beats an earlier one. All that cannot be translated goes into one error."""
    given = {RENAMED.get(key, key): value for _, values in layers for key, value in values.items()}
    last_place = {RENAMED.get(key, key): place for place, values in layers for key in values}
    settings: dict[str, _Setting] = {}
    problems: list[str] = []
    for place, values in layers:
        current = {key: value for key, value in values.items() if last_place[RENAMED.get(key, key)] == place}
        settings |= _respell_all(current, place, given, problems)
    if "model.name" in settings and settings["model.name"].value != "llama":
        settings = _respell_flavor(settings, file, problems)
    if problems:
        raise UserError("\n".join(problems))
    return settings


def _respell_flavor(settings: dict[str, _Setting], file: Mapping[str, Any], problems: list[str]) -> dict[str, _Setting]:
    name = settings.pop("model.name")
    flavor = settings.pop("model.flavor", replace(name, value="debugmodel"))
    if str(name.value) not in torchtitan.FAMILIES:
        problems.append(f'{name}: torchtrain has only Llama. Use "llama", or torchtitan\'s "llama3" or "llama2".')
    elif str(flavor.value) not in (flavors := torchtitan.FAMILIES[name.value]):
        problems.append(f"{flavor}: with {name.line} it should be one of {', '.join(flavors)}.")
    else:
        has_weights = "model.init_from" in settings and settings["model.init_from"].value is not None
        meaning = torchtitan.flavor_keys(name.value, flavor.value, file, has_weights=has_weights)
        return {key: replace(flavor, value=value) for key, value in meaning.items()} | settings
    return settings


def _respell_all(values: Mapping[str, Any], place: str, given: Given, problems: list[str]) -> dict[str, _Setting]:
    settings: dict[str, _Setting] = {}
    overruled: dict[str, _Setting] = {}
    for spelling, written in values.items():
        if spelling not in _KNOWN:
            problems.append(f"{place}: unknown key {spelling}.{_suggest(spelling)}")
            continue
        line = f"{spelling} = {_show(written)}"
        try:
            meaning = respell(spelling, written, given)
        except ValueError as error:
            problems.append(f"{place}: {line}: {error}.")
            continue
        into = overruled if spelling in SPELLINGS and SPELLINGS[spelling].overrules else settings
        for key, value in meaning.items():
            if (other := into.get(key)) and _show(other.value) != _show(value) and other.value != value:
                problems.append(f"{place}: {other.line} and {line} both set {key}, and disagree. Keep one.")
            into[key] = _Setting(value, place, line)
    return settings | overruled


def _suggest(key: str) -> str:
    """The right name in another section, or else a close name."""
    section, _, name = key.lower().rpartition(".")
    by_section = sorted(KEYS, key=lambda k: -difflib.SequenceMatcher(None, section, k.split(".")[0]).ratio())
    matches = [k for k in by_section if k.split(".")[1] == name]
    matches += difflib.get_close_matches(key.lower(), _KNOWN, n=1)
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
            lines.setdefault(key, f"{setting}: {inner}{reason}.")
        elif is_extra(key):
            lines.setdefault(key, f"{key} should be a string, a finite number, a boolean, a list or a table.")
        else:  # a check across keys, whose message names them
            places = sorted({setting.place for name, setting in settings.items() if name in reason})
            lines.setdefault(key, f"{' and '.join(places) or 'config'}: {reason}.")
    return "\n".join(lines.values())


def _show(value: Any) -> str:
    return repr(value) if isinstance(value, float) else json.dumps(value, default=str, ensure_ascii=False)
