"""What a record means: a text, or the turns of a conversation."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from torchtrain.config.reading import ReadOptions
from torchtrain.datasets.readers.faults import MARK_UNDECODABLE, MAX_RECORD_CHARS, BadRecord, check_text, too_long

# The fields that tell each layout, then those that it may also have. The first that fits is taken: the Alpaca data
# set has a `text` field too, which would make its prompts targets.
_LAYOUTS = [
    ("chat", ("messages",), ("system",)),
    ("chat", ("conversations",), ("system",)),
    ("instruction", ("instruction", "output"), ("input", "system")),
    ("instruction", ("instruction", "response"), ("context", "input", "system")),
    ("text", ("text",), ()),
    ("instruction", ("prompt", "completion"), ("system",)),
    ("text", ("content",), ()),
]
_WRAPPERS = ("data", "records", "rows", "items", "examples")
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "tool": "tool",
}


class Record(NamedTuple):
    text: str = ""
    turns: list[dict[str, str]] | None = None
    continues: bool = False  # a later piece of a text file
    line: int | None = None


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    """Field names match whatever their case and the space around them."""
    return name.strip().lower()


class Layout:
    """Which fields of one file's records to read. The first record that has obvious ones decides."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._kind = ""
        self._needed: tuple[str, ...] = ()
        self._optional: tuple[str, ...] = ()

    def recognise(self, names: Iterable[Any]) -> bool:
        present = {_plain(name) for name in names}
        layouts = _LAYOUTS
        if field := self._options.text_field:
            layouts = [("text", (field,), ()), ("nested", (field.split(".")[0],), ())]
        elif "role" in present:  # one turn of a conversation, whose `content` is not a document
            layouts = _LAYOUTS[:-1]
        for kind, needed, optional in layouts:
            if present.issuperset(map(_plain, needed)):
                self._kind, self._needed, self._optional = kind, needed, optional
                return True
        return False

    def columns(self, names: list[str]) -> list[str]:
        """Those of a table's columns that are read."""
        if not self.recognise(names):
            raise self.no_field(names)
        return [name for name in names if _plain(name) in map(_plain, self._needed + self._optional)]

    def no_field(self, names: Iterable[Any], line: int | None = None) -> BadRecord:
        listed = ", ".join(repr(str(name)[:40]) for name in list(names)[:20]) or "no fields"
        wanted = self._options.text_field or " and ".join(self._needed)
        problem = f"no field {wanted!r}" if wanted else "no obvious text field"
        return BadRecord(f"there is {problem} among {listed}", "Set data.text_field to the one to train on", line=line)

    @property
    def has_responses(self) -> bool:
        return self._kind in ("chat", "instruction")

    def unwrap(self, row: Any) -> list[Any]:
        """The records in `{"data": [...]}` or in a table from pandas, or just the record."""
        if self._kind or not isinstance(row, dict):
            return [row]
        if rows := _from_pandas(row):
            return rows
        wrapped = (row[key] for key in row if _plain(key) in _WRAPPERS and isinstance(row[key], list))
        return [row] if self.recognise(row) else next(wrapped, [row])

    def record(self, row: Any, line: int) -> Record | None:
        """None if there is nothing to learn from it."""
        if isinstance(row, BadRecord):
            raise row
        if isinstance(row, str) and not self._kind:
            text = self._string(row, "the record")
            return Record(text) if text.strip() else None
        if not isinstance(row, dict):
            raise BadRecord(f"the record is {_describe(row)}, not an object with fields")
        if not self._kind and not self.recognise(row):
            raise self.no_field(row)
        values = [self._get(row, name) for name in self._needed]
        if self._kind == "nested":
            for name in (self._options.text_field or "").split(".")[1:]:
                values = [self._get(values[0] if isinstance(values[0], dict) else {}, name)]
        if self._kind in ("text", "nested"):
            text = self._string(values[0], self._options.text_field or self._needed[0])
            return Record(text) if text.strip() else None
        extras = {name: self._get(row, name, required=False) for name in self._optional}
        # pandas writes an empty cell as NaN, the one value that differs from itself.
        extras = {name: self._string(v, name) for name, v in extras.items() if v is not None and v == v}
        extras = {name: text for name, text in extras.items() if text.strip()}
        turns = [{"role": "system", "content": extras.pop("system")}] if "system" in extras else []
        if self._kind == "chat":
            turns += self._turns(values[0])
        else:
            instruction, response = map(self._string, values, self._needed)
            turns.append({"role": "user", "content": "\n\n".join([instruction, *extras.values()])})
            turns.append({"role": "assistant", "content": response})
        learnt = (turn for turn in turns if turn["role"] == "assistant" or self._options.train_on_prompts)
        return Record(turns=turns, line=line) if any(turn["content"].strip() for turn in learnt) else None

    def _get(self, row: Mapping[Any, Any], name: str, *, required: bool = True) -> Any:
        if name in row:
            return row[name]
        found = [value for key, value in row.items() if _plain(key) == _plain(name)]
        if len(found) > 1:
            raise BadRecord(f"several fields are named like {name!r}", "Set data.text_field to one's exact name")
        if not found and required:
            raise self.no_field(row)
        return found[0] if found else None

    def _turns(self, messages: Any) -> list[dict[str, str]]:
        if isinstance(messages, str):  # a CSV cell
            try:
                messages = json.loads(messages or "[]")
            except (ValueError, RecursionError):
                raise BadRecord(f"{self._needed[0]} is not a list of turns", "Set data.text_field") from None
        if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
            raise BadRecord(f"{self._needed[0]} is not a list of turns", "Set data.text_field")
        turns = []
        for message in messages:
            fields = {_plain(key): value for key, value in message.items()}
            role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
            if not isinstance(role, str) or _plain(role) not in _ROLES:
                raise BadRecord(f"a turn's role is {_describe(role)}, not one of {', '.join(_ROLES)}")
            if fields.get("tool_calls") or fields.get("function_call"):
                raise BadRecord("a turn has tool calls, which are not read", "Write them into its content")
            if isinstance(content, list) and all(isinstance(part, dict) for part in content):
                content = "".join(self._string(part.get("text"), "the text of a turn's part") for part in content)
            turns.append({"role": _ROLES[_plain(role)], "content": self._string(content, "a turn's content")})
        return turns

    def _string(self, value: Any, name: str) -> str:
        if isinstance(value, bytes):  # older Parquet writers do not mark their strings
            value = value.decode(self._options.encoding or "utf-8", MARK_UNDECODABLE)
        if self._kind == "instruction" and type(value) is int:  # the answer to a sum
            value = str(value)
        if not isinstance(value, str):
            raise BadRecord(f"{name} is {_describe(value)}, not text", "Fix it or set data.text_field")
        if len(value) > MAX_RECORD_CHARS:
            raise too_long()
        return check_text(value, self._options.encoding)


def _from_pandas(table: dict[str, Any]) -> list[Any]:
    """The rows that `DataFrame.to_json` writes by column, which is its default, by index or split. Else none."""
    names, rows = table.get("columns"), table.get("data")
    if isinstance(names, list) and isinstance(rows, list):
        fits = all(isinstance(row, list) and len(row) == len(names) for row in rows)
        return [dict(zip(map(str, names), row, strict=True)) for row in rows] if fits else []
    if not table or not all(isinstance(value, dict) for value in table.values()):
        return []
    if all(map(str.isdecimal, table)):
        return list(table.values())
    index = next(iter(table.values())).keys()
    if all(map(str.isdecimal, index)) and all(column.keys() == index for column in table.values()):
        return [{name: column[i] for name, column in table.items()} for i in index]
    return []


def _describe(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", type(None): "null or missing"}
    return kinds.get(type(value)) or ascii(value)[:40]
