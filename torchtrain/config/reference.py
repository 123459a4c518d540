"""The schema as `--help` text and as docs/config.md: `python -m torchtrain.config.reference > docs/config.md`."""

import json
import textwrap

from pydantic.fields import FieldInfo

from torchtrain.config.keys import SECTIONS, accepted
from torchtrain.config.spellings import CONVERTED, RENAMED

_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "list"}
_INTRODUCTION = """\
# Config reference

A config is a TOML file. Every key is also a flag, `--section.key VALUE` or `--section.key=VALUE`, and flags beat the
file. A boolean flag takes `true` or `false`, and alone means true; `none` unsets a key that has no default; lists and
tables are written as in TOML. Relative paths start at the working directory.

`torchtrain config my.toml` checks a config and prints it resolved. `torchtrain config --schema` prints a JSON Schema
for editors. This page is made by `python -m torchtrain.config.reference`.
"""


def help_text() -> str:
    lines = ["config keys (each is also a key of the TOML file):", "  --job.config_file CONFIG"]
    for name, section in SECTIONS.items():
        lines.append("")
        for key, field in section.model_fields.items():
            lines.append(f"  --{name}.{key} {' | '.join(_types(field))} (default: {_default(field)})")
            lines += textwrap.wrap(field.description or "", 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def markdown() -> str:
    lines = [_INTRODUCTION]
    for name, section in SECTIONS.items():
        lines += [f"## [{name}]", "", " ".join((section.__doc__ or "").split()), ""]
        lines += ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]
        for key, field in section.model_fields.items():
            lines.append(f"| `{key}` | {', '.join(_types(field))} | {_default(field)} | {field.description} |")
        lines.append("")
    lines += ["## Other spellings", ""]
    lines += ["These March 2024 keys work in files and flags. Two spellings of one key in one file must agree.", ""]
    lines += ["| Key | Means |", "|---|---|"]
    meanings = {old: f"`{new}`" for old, new in RENAMED.items()} | {old: c.meaning for old, c in CONVERTED.items()}
    lines += [f"| `{old}` | {meaning} |" for old, meaning in sorted(meanings.items())]
    return "\n".join(lines)


def _types(field: FieldInfo) -> list[str]:
    kinds = accepted(field.annotation)
    return [_TYPE_NAMES.get(kind, "table") if isinstance(kind, type) else json.dumps(kind) for kind in kinds]


def _default(field: FieldInfo) -> str:
    default = field.get_default(call_default_factory=True)
    return "unset" if default is None else json.dumps(default)


if __name__ == "__main__":
    print(markdown())
