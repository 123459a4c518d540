"""A conversation's turns, from the ways that data sets spell them, as `transformers` passes them to a template."""

from typing import Any, NamedTuple

from torchtrain.config.reading import ReadOptions
from torchtrain.datasets.readers.faults import BadRecord
from torchtrain.datasets.readers.field_names import REASONING
from torchtrain.datasets.readers.fields import (
    ONLY_TEXT,
    describe,
    is_blank,
    json_data,
    parsed,
    plain,
    refuse_media,
    spelt,
    string,
)
from torchtrain.datasets.readers.tool_calls import read_calls
from torchtrain.datasets.readers.unused import refuse_unless_ignored, weight_of

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "function_response": "tool",
    "ipython": "tool",
    "observation": "tool",
}
# Fields that say whether a turn is learnt. `masked` says the opposite.
_SWITCHES = ("weight", "loss", "loss_weight", "loss_mask", "train", "training", "learn", "masked")
_READ = {"role", "from", "content", "value", "tool_calls", "function_call", *_SWITCHES}


class ReadTurn(NamedTuple):
    message: dict[str, Any]
    is_trained: bool = True  # if it is a response


class TurnReader:
    def __init__(self, options: ReadOptions) -> None:
        self.options, self._encoding = options, options.encoding

    def turns(self, value: Any, name: str) -> list[ReadTurn]:
        messages = [] if value == "" else parsed(value)
        if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
            raise BadRecord(f"{name} is not a list of turns", "Set data.text_field")
        return list(map(self._turn, messages))

    def said_by(self, role: str, value: Any, name: str) -> ReadTurn:
        return ReadTurn({"role": role, "content": string(spelt(value), name, self._encoding)})

    def history(self, value: Any) -> list[ReadTurn]:
        """Alpaca's pairs of an instruction and its response, or turns."""
        pairs = parsed(value)
        if are_turns(pairs):
            return self.turns(pairs, "history")
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise BadRecord("history is not a list of [instruction, response] pairs")
        roles = ("user", "assistant")
        return [self.said_by(role, text, "history") for pair in pairs for role, text in zip(roles, pair, strict=True)]

    def is_learnt(self, role: str, switch: Any, name: str) -> bool:
        """Whether a flag or a weight lets a turn be learnt."""
        is_on = weight_of(switch, name, self.options) != (name == "masked")
        if is_on and role != "assistant" and not self.options.train_on_prompts:
            problem = f"{name} marks a {role} turn for training, but only responses are targets"
            fix = "Set data.train_on_prompts = true to train on all turns"
            refuse_unless_ignored(name, problem, fix, self.options, "train on the responses alone")
        return is_on

    def _turn(self, given: dict[str, Any]) -> ReadTurn:
        # JSON that was exported from a table gives each turn the fields of all, and null where it has none.
        fields = {plain(key): value for key, value in given.items() if value is not None}
        role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
        if not isinstance(role, str) or plain(role) not in _ROLES:
            raise BadRecord(f"a turn's role is {describe(role)}, not one of {', '.join(_ROLES)}")
        refuse_media(given, "a turn")
        calls = fields.get("tool_calls") or fields.get("function_call")
        if plain(role) == "function_call":  # ShareGPT's way: the calls are the turn's text
            calls, content = content, None
        message: dict[str, Any] = {"role": _ROLES[plain(role)]}
        stated = [fields[name] for name in REASONING if name in fields]
        reasoning = min(stated, key=is_blank, default=None)  # the first that is filled in
        if message["role"] == "tool" and isinstance(content, dict | list) and not _are_parts(content):
            message["content"] = json_data(content, "a tool's result", self._encoding)
        elif isinstance(content, list) and all(isinstance(part, dict) for part in content):
            message["content"], thoughts = self._join(content)
            reasoning = reasoning or thoughts or None
        elif content is not None or not calls:
            content = "" if content is None and reasoning else content
            message["content"] = string(spelt(content), "a turn's content", self._encoding)
        if calls and not is_blank(parsed(calls)):
            if message["role"] != "assistant":
                raise BadRecord(f"a {message['role']} turn has tool calls")
            message["tool_calls"] = read_calls(calls, self.options)
        # The template may read any other field, such as name or tool_call_id.
        others = {key: value for key, value in given.items() if value is not None and plain(key) not in _READ}
        message |= {key: value for key, value in others.items() if self._is_data(value)}
        if reasoning is not None:
            message |= reasoning_fields(string(reasoning, "a turn's reasoning", self._encoding))
        switches = [name for name in _SWITCHES if not is_blank(fields.get(name))]
        return ReadTurn(message, all(self.is_learnt(message["role"], fields[name], name) for name in switches))

    def _join(self, parts: list[dict[str, Any]]) -> tuple[str, str]:
        """The text, and the reasoning, of content that comes in parts."""
        texts: list[str] = []
        thoughts: list[str] = []
        for part in parts:
            kind = str(part.get("type") or "text")
            value = next((part[key] for key in ("text", "value", kind, "content") if part.get(key) is not None), None)
            if kind not in REASONING and not kind.endswith("text"):
                is_tool = "tool" in kind or "function" in kind
                fix = 'Write calls as tool_calls, and results as turns with the role "tool"' if is_tool else ONLY_TEXT
                raise BadRecord(f"a turn has a part of type {kind[:40]!r}", fix)
            text = string(value, "the text of a turn's part", self._encoding)
            (thoughts if kind in REASONING else texts).append(text)
        return "".join(texts), "".join(thoughts)

    def _is_data(self, value: Any) -> bool:
        try:
            json_data(value, "", self._encoding)
        except BadRecord:  # such as a Parquet file's time stamp, which no template reads
            return False
        return True


def reasoning_fields(text: str) -> dict[str, str]:
    """Templates look for reasoning under either name."""
    return {"reasoning_content": text, "thinking": text}


def are_turns(value: Any) -> bool:
    """Whether `value` is a list of turns, and not text that happens to be JSON."""
    is_list = isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)
    return is_list and all({"role", "from"} & set(map(plain, item)) for item in value)


def _are_parts(content: Any) -> bool:
    kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
    return isinstance(content, list) and all(
        (isinstance(kind, str) and (kind.endswith("text") or kind.startswith("image")))
        or (isinstance(part, dict) and list(part) == ["text"])
        for kind, part in zip(kinds, content, strict=True)
    )
