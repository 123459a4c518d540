"""Turns of a conversation to segments, through a chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any, NoReturn

from torchtrain.datasets.readers.faults import BadRecord
from torchtrain.datasets.segments import Segment, cut_text
from torchtrain.errors import UserError

if TYPE_CHECKING:
    from torchtrain.datasets.tokenizer.base import Tokenizer

Turns = Sequence[Mapping[str, str]]

# The layout for a tokenizer that has no template: each turn follows its heading. A response ends with EOS, and any
# other turn with TURN_END. An export carries it as PLAIN_TEMPLATE, while training needs no jinja for it.
HEADINGS = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n", "tool": "### Tool:\n"}
TURN_END = "\n\n"
PLAIN_TEMPLATE = (
    "{% set headings = " + json.dumps(HEADINGS) + " %}{{ bos_token or '' }}{% for message in messages %}"
    "{{ headings[message.role] + message.content + ((eos_token or '') if message.role == 'assistant' else "
    + repr(TURN_END)
    + ") }}{% endfor %}{% if add_generation_prompt %}{{ headings.assistant }}{% endif %}"
)

# Lone surrogates, which no record that reaches this module holds. Two mark the responses on their way through the
# template; the third breaks up a special token's name in a record, so that only the template's own are found.
_OPEN, _CLOSE, _BREAK = "\ud800", "\ud801", "\ud802"


class ChatFormat:
    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        names = {token: name for name, token in tokenizer.specials.items()}
        self._bos, self._eos = (names.get(i, "") if i is not None else "" for i in (tokenizer.bos_id, tokenizer.eos_id))
        self._names = re.compile("|".join(map(re.escape, tokenizer.specials)) or "(?!)")
        self._marks = re.compile(f"({_OPEN}|{_CLOSE}|{tokenizer.special_pattern or '(?!)'})")
        self._template = _compile(tokenizer.chat_template) if tokenizer.chat_template else None
        # The marks would shield a response's outer white space from a template that trims it.
        probe = [{"role": "user", "content": "a"}, {"role": "assistant", "content": f"{_OPEN}\t"}]
        self._trims = f"{_OPEN}\t" not in self._render(probe, prompt=False)

    def segments(self, turns: Turns, *, prompt: bool = False, all_targets: bool = False) -> list[Segment]:
        """One document, whose targets are the responses, each with the special token that ends it."""
        text = self._render([self._mark(turn) for turn in turns], prompt)
        # A space before a response belongs to its first word, as tokenizers see it.
        parts = self._marks.split((text.removesuffix(" ") if prompt else text).replace(f" {_OPEN}", f"{_OPEN} "))
        segments: list[Segment] = []
        inside = False  # a response
        ending = False  # just after one
        ended = False  # a special token has closed the latest
        continues = False
        for text, mark in zip(parts[::2], [*parts[1::2], ""], strict=True):
            special = self._tokenizer.specials.get(mark, self._tokenizer.specials.get(mark.strip()))
            ending = ending and special is not None and not text.strip()
            # A template that takes a response apart, to lay out its reasoning, may drop the opening mark.
            is_target = all_targets or inside or ending or mark == _CLOSE
            if text := text.replace(_BREAK, ""):
                for piece in cut_text(text):
                    segments.append(Segment(piece, is_target, continues, opens=not segments))
                    continues = True
            if special is not None:
                segments.append(Segment(special, is_target, opens=not segments))
                continues = not self._tokenizer.prefix_after_special
            ended = ending or (ended and mark != _CLOSE)
            inside, ending = mark == _OPEN or (inside and mark != _CLOSE), mark == _CLOSE
        if not prompt and not any(segment.is_target for segment in segments):
            raise BadRecord("the tokenizer's chat template leaves out the responses", "Change tokenizer.path")
        if not prompt and not ended and self._tokenizer.eos_id is not None and turns[-1]["role"] == "assistant":
            segments.append(Segment(self._tokenizer.eos_id))  # or the model would never learn to stop
        return segments

    def end_ids(self) -> list[int]:
        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        last = [segment.content for segment in self.segments(exchange) if segment.is_target][-1:]
        return [token for token in last if isinstance(token, int)]

    def _mark(self, turn: Mapping[str, str]) -> dict[str, str]:
        content = self._names.sub(lambda match: _BREAK.join(match[0]) + _BREAK, turn["content"])
        if turn["role"] == "assistant":
            content = _OPEN + (content.strip() if self._trims else content) + _CLOSE
        return {"role": turn["role"], "content": content}

    def _render(self, turns: Turns, prompt: bool) -> str:
        if self._template is None:
            ends = dict.fromkeys(HEADINGS, TURN_END) | {"assistant": self._eos}
            body = "".join(HEADINGS[turn["role"]] + turn["content"] + ends[turn["role"]] for turn in turns)
            return self._bos + body + HEADINGS["assistant"] * prompt
        names = {key: name for key, name in self._tokenizer.config.items() if name is not None}
        names |= {"bos_token": self._bos, "eos_token": self._eos}
        try:
            return self._template.render(
                names, messages=turns, add_generation_prompt=prompt, tools=None, documents=None
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRecord(f"the chat template of tokenizer.path fails on these turns ({error})") from None


def _compile(source: str) -> Any:
    """In the environment that `transformers` gives a template."""
    import jinja2.sandbox

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, ensure_ascii=False, indent=None, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, **options
    )
    # Today's date would give other tokens tomorrow. This is the one that Llama 3's templates fall back on.
    environment.globals.update(raise_exception=raise_exception, strftime_now=date(2024, 7, 26).strftime)
    # The generation tag marks responses for `transformers`, as our own marks do here.
    source = re.sub(r"(\{%[-+]?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if true"), source)
    try:
        return environment.from_string(source)
    except (jinja2.TemplateError, RecursionError) as error:
        raise UserError(f"the chat template of tokenizer.path is broken: {error}.") from None
