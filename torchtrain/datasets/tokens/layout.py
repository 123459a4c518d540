"""How records become tokens, and a digest of that behaviour for the cache's keys.

The digest is of what the code does, not of its text: a new prompt format changes it, and a new comment does not. It
covers a sample of a part's own files and, since later records may differ from those, the probes below.
"""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

from torchtrain.config.reading import ReadOptions
from torchtrain.datasets.cache import key_of
from torchtrain.datasets.files.sources import DataFile
from torchtrain.datasets.readers.faults import BadRecord, Tally
from torchtrain.datasets.readers.reader import Reader
from torchtrain.datasets.segments import Segment, cut_text
from torchtrain.datasets.tokenizer.base import Tokenizer
from torchtrain.datasets.tokenizer.chat import ChatFormat

SAMPLE_CHARS = 1 << 17
_SAMPLE_FILES = 32
_PROSE = ("text", "topics")  # formats that are not tables of records

# For each kind of content, small files with its rarer cases. Editing one makes the cache build that kind again.
_TEXT = " \n\tTwo  words <s> caf\xe9 e\u0301 \ufb01\xa0\u200b\u4e2d <b>&amp; http://a.b 12 \r\n\n\n\ufeffEND \n"
_ROLES = ("system", "developer", "user", "assistant", "tool", "model", "human", "gpt", "user", "chatgpt")
_CONVERSATIONS = [
    {"messages": [{"role": role, "content": _TEXT} for role in _ROLES], "system": "a"},
    {"messages": [{"role": "user", "content": "unanswered"}]},
    {"conversations": [{"from": "gpt", "value": [{"text": "a"}, {"text": "b"}]}, {"from": "human", "value": "c"}]},
    {"instruction": _TEXT, "input": "a", "output": 1, "system": "b"},
    {"instruction": "", "input": " ", "output": _TEXT},
    {"instruction": "a", "context": "b", "input": "c", "response": "d"},
    {"prompt": "a ", "completion": " b", "system": "c"},
]
_PROBES = {
    "text": [_TEXT + "long line " * 500 + "\n\0\n" + _TEXT + "\x1a"],
    "json": [(json.dumps({"id": 1, " Text": _TEXT}) + '\n{"text": " "}\n{broken\n{"text": 1}\n{"text": "a"}') * 2],
    "csv": [f'Title\nid;text\n1;"{_TEXT}"""\n\n2;\nid;text\n3;a;b\n4; a \n5; a '],
    "turns": list(map(json.dumps, _CONVERSATIONS)),
}
_TEMPLATE = "{% for m in messages %}{{ bos_token + m.role }}: {{ m.content | trim }}{{ eos_token }}\n{% endfor %}"

# What the probes gave in version 0.1, whose cache keys have no digest.
FIRST_RELEASE = {
    "text": "34ad62e572b89ac46a291e5303d008bb",
    "json": "24af27b0f5c15cd68b4c10c0a4b4c6eb",
    "csv": "af494e3deed94f52bbb1f1e44bc1ef71",
    "turns": "ab8bce20d57a75ad533af8d2b5bb12d1",
    "template": "7b1c83998474ef142f4e6a99df89e698",
}


class Sample(NamedTuple):
    start: list[Segment]  # how the part begins
    later: list[Segment]  # how some of its other files begin
    is_whole: bool
    probes: dict[str, str]  # for each kind of content that may lie beyond the sample
    tally: Tally  # of `start`


def segments_of(files: Iterable[DataFile], reader: Reader, tokenizer: Tokenizer) -> Iterator[Segment]:
    bos = [] if tokenizer.bos_id is None else [Segment(tokenizer.bos_id, opens=True)]
    eos = [] if tokenizer.eos_id is None else [Segment(tokenizer.eos_id)]
    for file in files:
        owed: list[Segment] = []  # a text's EOS, due once the next record shows that the text does not go on
        for record in reader.records(file):
            if record.turns:
                chat = tokenizer.chat  # a template that fails on any turns is no fault of this record
                try:
                    yield from chat.segments(record.turns, all_targets=reader.options.train_on_prompts)
                except BadRecord as bad:
                    reader.reject(file, bad, record.line)
                else:
                    reader.tally.examples += 1
                continue
            if not (continues := record.continues):
                yield from owed + bos
            for piece in cut_text(record.text):
                yield Segment(piece, continues=continues, opens=not continues and not bos)
                continues = True
            owed = eos
        yield from owed


def sample_of(files: list[DataFile], options: ReadOptions, tokenizer: Tokenizer) -> Sample:
    def head(files: list[DataFile], chars: int, reader: Reader) -> tuple[list[Segment], bool]:
        taken = []
        for segment in segments_of(files, reader, tokenizer):
            taken.append(segment)
            if (chars := chars - len(str(segment.content))) < 0:
                return taken, False
        return taken, True

    start, is_whole = head(files, SAMPLE_CHARS, reader := Reader(options))
    if is_whole:
        return Sample(start, [], True, {}, reader.tally)
    formats = {file.format: file for file in files}
    spread = list(dict.fromkeys([*files[:: -(-len(files) // _SAMPLE_FILES)], *formats.values()]))
    later = [segment for file in spread for segment in head([file], SAMPLE_CHARS // _SAMPLE_FILES, Reader(options))[0]]
    kinds = kinds_in(spread, options, tokenizer)
    if any(file.format not in _PROSE and file not in spread for file in files):  # they may hold conversations
        kinds.add(_conversations(tokenizer))
    return Sample(start, later, False, {kind: probe(kind) for kind in kinds}, reader.tally)


def kinds_in(files: list[DataFile], options: ReadOptions, tokenizer: Tokenizer) -> set[str]:
    """The probes that stand for these files' content."""

    def has_responses(file: DataFile) -> bool:
        with closing(Reader(options).records(file)) as records:
            return any(not record.text for record in islice(records, 1))  # a file's first record decides for all

    kinds = {file.format for file in files} & _PROBES.keys()
    if tables := [file for file in files if file.format not in _PROSE]:
        kinds.add("json")  # its probe also shows how any table's fields are read
        if any(map(has_responses, tables)):
            kinds.add(_conversations(tokenizer))
    return kinds


def _conversations(tokenizer: Tokenizer) -> str:
    return "template" if tokenizer.chat_template else "turns"


class _ProbeFile(DataFile):
    def open(self) -> io.BufferedReader:
        return io.BufferedReader(io.BytesIO(self.path.encode()))  # its content stands in for its path


def probe(kind: str) -> str:
    """A digest of what today's code makes of one kind of content, whatever the tokenizer and options."""
    tokenizer: Any = SimpleNamespace(bos_id=1, eos_id=2, specials={"<s>": 1, "</s>": 2}, special_pattern="</?s>")
    tokenizer.config, tokenizer.prefix_after_special = {}, False
    tokenizer.chat_template = _TEMPLATE if kind == "template" else None
    tokenizer.chat = ChatFormat(tokenizer)
    format, contents = (kind, _PROBES[kind]) if kind in ("text", "json", "csv") else ("json", _PROBES["turns"])
    files = [_ProbeFile(content, format, len(content), 0, 0, 0) for content in contents]
    return key_of(list(segments_of(files, Reader(ReadOptions(skip_bad_records=True)), tokenizer)))
