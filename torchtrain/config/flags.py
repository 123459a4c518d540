"""Command-line words to a config path and `section.key` values."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli

from torchtrain.config.foreign import RENAMED, SPELLINGS
from torchtrain.config.keys import KEYS, accepted
from torchtrain.errors import UserError

CONFIG_FLAG = "job.config_file"
_BOOLEANS = {"true": True, "false": False}


def parse_flags(arguments: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    """The config file, if one is named, and the flags' values. Of a repeated flag the last one counts."""
    paths: list[str] = []
    values: dict[str, Any] = {}
    words = list(arguments)
    while words:
        word = words.pop(0)
        if not word.startswith("-"):
            paths.append(word)
            continue
        name, equals, text = word.lstrip("-").partition("=")
        key = name.replace("-", "_")
        switch = key if is_extra(key) else key.replace(".no_", ".")  # as torchtitan's
        if not equals and switch != key and bool in _kinds(switch):
            key, equals, text = switch, "=", "false"
        kinds = _kinds(key)
        if not equals:
            has_value = bool(words) and not words[0].startswith("--")
            if bool in kinds and (not has_value or _is_config_file(words[0])):
                text = "true"
            elif has_value:
                text = words.pop(0)
            elif kinds:
                raise UserError(f"--{name} needs a value.")
        if key == CONFIG_FLAG:
            paths.append(text)
        else:
            values[key] = _parse_value(key, text, kinds)
    if len(set(paths)) > 1:
        raise UserError(
            f"expected one config file, but got {' and '.join(paths)}. Quote a value that has spaces or wildcards."
        )
    return (paths[0] if paths else None), values


def is_extra(key: str) -> bool:
    return key.partition(".")[0] == "extra"


def _kinds(key: str) -> list[Any]:
    if key == CONFIG_FLAG:
        return [str]
    if is_extra(key):
        return [bool, int, float, list, dict, str]
    if conversion := SPELLINGS.get(key := RENAMED.get(key, key)):
        return list(conversion.types or (bool, str))
    field = KEYS.get(key)
    return [kind if isinstance(kind, type) else type(kind) for kind in accepted(field.annotation)] if field else []


def _is_config_file(word: str) -> bool:
    return word.lower() not in _BOOLEANS and (word.lower().endswith(".toml") or Path(word).is_file())


def _parse_value(key: str, text: str, kinds: list[Any]) -> Any:
    """Read `text` as the type that its key takes. What fits none stays a string, for the schema to report."""
    field = KEYS.get(RENAMED.get(key, key))
    if text.lower() == "none" and field and field.default is None:
        return None
    if bool in kinds and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    for number in (int, float):
        if number in kinds:
            with suppress(ValueError):
                return number(text)
    if text.startswith(("[", "{")) and set(kinds) != {str}:
        with suppress(tomli.TOMLDecodeError, RecursionError):
            return tomli.loads(f"value = {text}")["value"]
    return text
