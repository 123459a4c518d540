"""Turns of a conversation to segments, through a chat template or the plain layout."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from torchtrain.datasets.readers.faults import OTHER_TEMPLATE, BadRecord
from torchtrain.datasets.readers.pairs import shared_length
from torchtrain.datasets.segments import Segment, cut_text
from torchtrain.datasets.tokenizer.omissions import SYSTEM, Omission, omissions, shows
from torchtrain.datasets.tokenizer.responses import PROBE_TOOL, Response, TemplateFormat, Turn
from torchtrain.errors import UserError

if TYPE_CHECKING:
    from torchtrain.datasets.tokenizer.tokenizer import Tokenizer

Turns = Sequence[Turn]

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

SPELT_OUT = (
    "the text has the name of a special token, which is read as ordinary characters. "
    "Set data.parse_special_tokens = true to read it as that token"
)

# Breaks up a special token's name in a record, so that only the template's own are found. No record holds it.
_BREAK = "\ud802"
_HEADING_CHARS = 8  # enough to tell whether a generation prompt ends as the text before a response does
_LAST_WORD, _FIRST_WORD = re.compile(r"\s*\S*\s*\Z"), re.compile(r"\s{0,32}\S{0,32}")


@dataclass
class _Document:
    """A conversation, or its first turns, as the template writes it."""

    turns: Turns
    text: str
    responses: list[Response]
    own: set[int] = field(default_factory=set)  # the turns whose responses are not just context here

    def response(self, turn: int) -> Response | None:
        return next((response for response in self.responses if response.turn == turn), None)


class ChatFormat:
    def __init__(self, tokenizer: "Tokenizer", template: str | None) -> None:
        self._tokenizer = tokenizer
        by_id = {token: name for name, token in tokenizer.specials.items()}
        self._bos, self._eos = (by_id.get(i, "") if i is not None else "" for i in (tokenizer.bos_id, tokenizer.eos_id))
        self._names = {key: name for key, name in tokenizer.config.items() if name is not None}
        self._names |= {"bos_token": self._bos, "eos_token": self._eos}
        self._format = TemplateFormat(template, tokenizer, self._names) if template else None
        self._cuts_cleanly = lru_cache(maxsize=1 << 16)(self._encodes_alike)

    def segments(
        self,
        turns: Turns,
        *,
        all_targets: bool = False,
        untrained: Collection[int] = (),
        variables: Mapping[str, Any] | None = None,
        parse_special_tokens: bool = False,
        may_ignore: Callable[[str], bool] = lambda _: False,
        notes: list[str] | None = None,
    ) -> list[Segment]:
        """One document or more, in which each response is a target once, with the token that ends it.

        Responses at the indices in `untrained` are context only. `variables`, such as `tools`, go to the template.
        Raises BadRecord where the template leaves out a part that `may_ignore` does not let go.
        """
        turns, variables = list(turns), variables or {}
        breaks: list[str] = []
        if not parse_special_tokens:
            turns, variables, breaks = self._as_text(turns, variables)
        if breaks and notes is not None:
            notes.append(SPELT_OUT)
        documents = self._documents(turns, variables, untrained)
        whole = documents[-1]
        if not whole.responses and not all_targets:
            raise BadRecord("the chat template leaves out the responses", OTHER_TEMPLATE)
        left_out = list(self._unused(turns, variables, whole.text, prompt=False))
        if not all_targets:
            documents = [each for each in documents if each.own.difference(untrained)] or [whole]
        segments = []
        for document in documents:
            trained = document.own.difference(untrained)
            left_out += omissions(document.turns, document.text, document.responses, trained)
            marks = []  # for what comes before each response, and for the response
            for response in document.responses:
                marks += [all_targets and response.turn in document.own, response.turn in trained]
            marks.append(all_targets and document is whole)
            segments += self._document_segments(document, marks, breaks)
        for part, what in left_out:
            if not may_ignore(part):
                fix = f'Set tokenizer.chat_template to one that fits, such as "chatml", or add "{part}" to data.ignore'
                raise BadRecord(self._leaves_out(what), fix)
        return segments

    def prompt_segments(self, turns: Turns, variables: Mapping[str, Any]) -> list[Segment]:
        """The turns, up to where the next response starts. Raises UserError if the model would not see all of them."""
        turns, variables, breaks = self._as_text(list(turns), variables)
        text = self.text(turns, variables, prompt=True)
        left_out = list(self._unused(turns, variables, text, prompt=True))
        left_out += [SYSTEM for turn in turns if turn["role"] == "system" and not shows(text, turn["content"])]
        if left_out:
            raise UserError(f"{self._leaves_out(left_out[0].what)}. Omit --{left_out[0].part}, or use another model.")
        # A space before a response belongs to its first word, as tokenizers see it.
        return list(self._cut(text.removesuffix(" "), [], [False], turns, breaks))

    def text(self, turns: Turns, variables: Mapping[str, Any], *, prompt: bool) -> str:
        """What `apply_chat_template` gives. `prompt` is its `add_generation_prompt`."""
        if format := self._format_for(variables):
            return format.render(turns, variables, prompt=prompt).text
        return self._plain(turns).text + (HEADINGS["assistant"] if prompt else "")

    def sample(self) -> str:
        """What the template writes around plain turns."""
        return "".join(each.text for each in self._laid_out(self._format.plain_probes())) if self._format else ""

    @cached_property
    def end_tokens(self) -> list[str]:
        """The tokens that end a response. The first is that of a plain last turn."""
        probes = [*self._format.plain_probes(), *self._format.other_probes()] if self._format else []
        ends, insides = [], []
        for document in self._laid_out(probes):
            for _, start, stop, token in document.responses:
                ends.append(token or self._eos)
                insides.append(document.text[start:stop].removesuffix(token or ""))
        first, *others = dict.fromkeys(ends or [self._eos])
        # What ends an earlier turn may also stand between a last turn's reasoning and its answer.
        return [first, *(token for token in others if not any(token in text for text in insides))]

    def _laid_out(self, probes: Sequence[Turns]) -> list[_Document]:
        documents = []
        for turns in probes:
            with suppress(BadRecord):
                documents.append(self._lay_out(turns, {}))
        return documents

    def _documents(self, turns: Turns, variables: Mapping[str, Any], untrained: Collection[int]) -> list[_Document]:
        """The whole conversation comes last. Before it are the starts of it that some responses need.

        A template may write a response in one way while it is the last turn, which is how a model generates it, and
        in another once more turns follow: Qwen3's then drops its reasoning. Such a response gets its own document.
        """
        whole = self._lay_out(turns, variables)
        documents = [whole]
        for i in reversed([i for i, turn in enumerate(turns) if turn["role"] == "assistant"]):
            home = whole
            if self._format and i < len(turns) - 1 and i not in untrained:
                with suppress(BadRecord):  # a template may refuse a conversation's start
                    start = self._lay_out(turns[: i + 1], variables)
                    home = next((each for each in documents if self._continues(each, start)), start)
                    if home is start:
                        documents.insert(0, start)
            home.own.add(i)
        return documents

    def _continues(self, document: _Document, start: _Document) -> bool:
        """Whether `document` has the last response of `start` as it is generated: in that context, and with an end."""
        turn = len(start.turns) - 1
        generated, later = start.response(turn), document.response(turn)
        if generated is None or later is None:
            return generated is None
        if later.end_token is None and self._eos:
            return False
        text = start.text[: generated.stop]
        if later.end_token in self.end_tokens:  # one end is as good as another
            text = text.removesuffix(generated.end_token or "")
        return document.text.startswith(text)

    def _document_segments(self, document: _Document, marks: list[bool], breaks: list[str]) -> list[Segment]:
        responses, eos = document.responses, self._tokenizer.eos_id
        edges = [edge for response in responses for edge in (response.start, response.stop)]
        segments = list(self._cut(document.text, edges, marks, document.turns, breaks))
        has_no_end = responses and responses[-1].end_token is None and document.turns[-1]["role"] == "assistant"
        if has_no_end and eos is not None:
            segments.append(Segment(eos, marks[-2]))  # or the model would never learn to stop
        return [segment._replace(opens=True) for segment in segments[:1]] + segments[1:]

    def _unused(self, turns: Turns, variables: Mapping[str, Any], text: str, *, prompt: bool) -> Iterator[Omission]:
        """The tools and documents without which `text` would be the same."""
        format = self._format_for(variables)
        for name in filter(variables.get, ("tools", "documents")):
            with suppress(BadRecord):
                if not format or format.render(turns, {**variables, name: None}, prompt=prompt).text == text:
                    yield Omission(name, name)

    def _leaves_out(self, what: str) -> str:
        return f"the chat template leaves out {what}" if self._format else f"there is no chat template to write {what}"

    def _format_for(self, variables: Mapping[str, Any]) -> TemplateFormat | None:
        return self._tool_format if variables.get("tools") and self._tool_format else self._format

    @cached_property
    def _tool_format(self) -> TemplateFormat | None:
        """A tokenizer may have a second template, for conversations with tools. It need not work without any."""
        source = self._tokenizer.config.get("tool_template")
        return TemplateFormat(source, self._tokenizer, {**self._names, "tools": [PROBE_TOOL]}) if source else None

    def _lay_out(self, turns: Turns, variables: Mapping[str, Any]) -> _Document:
        format = self._format_for(variables)
        if not format:
            return self._plain(turns)
        rendered = format.render(turns, variables)
        document = _Document(turns, rendered.text, format.responses(turns, variables, rendered))
        last = document.response(len(turns) - 1)
        if last and turns[0]["role"] == "system" and not shows(document.text, turns[0]["content"]):
            # Mistral's templates write the system turn only while a question is the last turn, as it is when served.
            prompt = format.render(turns[:-1], variables, prompt=True)
            text, heading = prompt.text.removesuffix(" "), document.text[: last.start][-_HEADING_CHARS:]
            if shows(text, turns[0]["content"]) and text.endswith(heading):
                moved = last._replace(start=len(text), stop=len(text) + last.stop - last.start)
                earlier = format.responses(turns[:-1], variables, prompt)
                return _Document(turns, text + document.text[last.start :], [*earlier, moved])
        return document

    def _plain(self, turns: Turns) -> _Document:
        text, responses = self._bos, []
        for i, turn in enumerate(turns):
            if turn.get("tool_calls"):
                fix = 'Set tokenizer.chat_template to "chatml", or to a chat model'
                raise BadRecord("tool calls need a chat template, and there is none", fix)
            content = turn["content"]
            text += HEADINGS[turn["role"]]
            start = len(text)
            text += content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
            text += self._eos if turn["role"] == "assistant" else TURN_END
            if turn["role"] == "assistant":
                responses.append(Response(i, start, len(text), self._eos))
        return _Document(turns, text, responses)

    def _as_text(self, turns: list[Turn], variables: Mapping[str, Any]) -> tuple[list[Turn], Any, list[str]]:
        """Both, with the names of special tokens in them broken up; and the marks to take out of the text again."""
        if not self._names_special([turns, variables]):
            return turns, variables, []
        printed = ascii(_BREAK)[1:-1]  # how it comes out of a dictionary that a template prints
        return self._break_names(turns), self._break_names(variables), [_BREAK, printed]

    def _names_special(self, given: Any) -> bool:
        pending, texts = [given], []
        while pending:
            value = pending.pop()
            if isinstance(value, str):
                texts.append(value)
            elif isinstance(value, list | tuple):
                pending += value
            elif isinstance(value, Mapping):
                pending += (*value, *value.values())
        return bool(self._tokenizer.special_names.search(_BREAK.join(texts)))

    def _break_names(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.special_names.sub(lambda match: _BREAK.join(match[0]) + _BREAK, value)
        if isinstance(value, Mapping):
            return {self._break_names(key): self._break_names(item) for key, item in value.items()}
        return list(map(self._break_names, value)) if isinstance(value, list | tuple) else value

    def _cut(
        self, text: str, edges: list[int], marks: list[bool], turns: Turns, breaks: list[str]
    ) -> Iterator[Segment]:
        """`text` cut at its special tokens and at `edges`. `marks` says which stretches between edges are targets."""
        at, continues = 0, False
        for start, stop, token in (*self._tokenizer.find_specials(text), (len(text), len(text), None)):
            cuts = [at, *edges[bisect_right(edges, at) : bisect_left(edges, start)], start]
            run: list[Segment] = []
            for left, right in pairwise(cuts):
                stretch = text[left:right]
                for mark in breaks:
                    stretch = stretch.replace(mark, "")
                if stretch:
                    run.append(Segment(stretch, marks[bisect_right(edges, left)], continues))
                    continues = True
            # The plain layout keeps its cuts, so that a response never changes the tokens of its prompt.
            if self._format and not all(self._is_clean_cut(*pair) for pair in pairwise(run)):
                yield from self._encode_whole(run, turns)
            else:
                for content, is_target, goes_on, _ in run:
                    if goes_on and is_target and self._tokenizer.loses_start(str(content)):
                        yield Segment(self._tokenizer.unknown_id or 0)
                    for i, piece in enumerate(cut_text(str(content))):
                        yield Segment(piece, is_target, goes_on or i > 0)
            if token is not None:
                name_at = stop - len(text[start:stop].lstrip() or " ")
                yield Segment(token, marks[bisect_right(edges, name_at)])
                at, continues = stop, not self._tokenizer.prefix_after_special

    def _is_clean_cut(self, left: Segment, right: Segment) -> bool:
        last, first = _LAST_WORD.search(str(left.content)[-48:]), _FIRST_WORD.match(str(right.content))
        assert last and first
        return self._cuts_cleanly(last[0], first[0], left.continues or last[0] != left.content)

    def _encodes_alike(self, last: str, first: str, continues: bool) -> bool:
        texts = [Segment(last, True, continues), Segment(first, True, True), Segment(last + first, True, continues)]
        before, after, together = self._tokenizer.encode_segments(texts)
        return before + after == together

    def _encode_whole(self, run: list[Segment], turns: Turns) -> Iterator[Segment]:
        """Text whose tokens change when it is cut at a response's edge, as the ids of one call of the tokenizer.

        A token that lies across an edge is a target, as in `transformers`, unless it holds another speaker's text.
        """
        texts = list(accumulate(str(segment.content) for segment in run))
        *starts, ids = self._tokenizer.encode_segments([Segment(text, True, run[0].continues) for text in texts])
        others = [str(turn["content"]).replace(_BREAK, "") for turn in turns if turn["role"] != "assistant"]
        spoken = tuple(filter(None, map(str.strip, others)))
        is_target = [run[0].is_target] * len(ids)
        for start, (left, right) in zip(starts, pairwise(run), strict=True):
            n, lies_across = self._tokens_within(start, ids)
            is_target[n:] = [right.is_target] * (len(ids) - n)
            if lies_across and n < len(ids) and left.is_target != right.is_target:
                before, after = str(left.content), str(right.content).lstrip()
                is_target[n] = not (after.startswith(spoken) if left.is_target else before.endswith(spoken))
        return map(Segment, ids, is_target)

    def _tokens_within(self, start: list[int], ids: list[int]) -> tuple[int, bool]:
        """How many of a text's `ids` lie wholly within a prefix that has the ids `start`, and if one lies partly."""
        n = shared_length(start, ids)
        first = max(0, n - 4)  # a character may be spelt in four tokens
        wanted = self._tokenizer.decode(start[first:], special=True)

        def decoded(stop: int) -> str:
            return self._tokenizer.decode(ids[first:stop], special=True)

        while n < len(ids) and decoded(n) != wanted and wanted.startswith(decoded(n + 1).rstrip("\ufffd")):
            n += 1
        return n, decoded(n) != wanted
