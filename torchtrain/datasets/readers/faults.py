"""What can be wrong with a file or a record, and the count of what was left out."""

import codecs
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

from torchtrain.errors import UserError

MAX_RECORD_CHARS = 64 << 20
MAX_RECORD_VALUES = 4 << 20  # in memory, each takes up to a hundred bytes
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
OTHER_TEMPLATE = "Set tokenizer.chat_template to another template"

# Undecodable bytes become a character that no valid text holds, so that they spoil one record and not the rest.
UNDECODABLE = "\udfff"
MARK_UNDECODABLE = "torchtrain.mark"  # the `errors` argument of a decoder that does so
codecs.register_error(MARK_UNDECODABLE, lambda error: (UNDECODABLE, error.end))

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_UNKNOWN_SHARE = 0.001  # below which a rare symbol is no cause for a warning

_PHRASES = {
    "empty": "left out {n:,} empty record{s}",
    "unanswered": "left out {n:,} record{s} with no response, which data.train_on_prompts = true would keep",
    "unlabelled": "left out {n:,} record{s} whose labels or turn weights leave no target",
    "marked_false": "left out {n:,} record{s} whose label is false or whose weight is 0",
    "titles": "left out {n:,} line{s} above a table's header",
    "bad": "skipped {n:,} bad record{s}",
    "cut_short": "skipped all or the rest of {n:,} file{s}",
}


class BadRecord(UserError):
    """Readers yield one where they can go on after it, and raise one where the rest of the file is lost."""

    def __init__(self, problem: str, fix: str = "Fix it", *, line: int | None = None) -> None:
        super().__init__(problem)
        self.problem, self.fix, self.line = problem, fix, line


@dataclass
class Tally:
    """What was left out, and what was kept though a part of it was not read as its author may have meant."""

    empty: int = 0
    unanswered: int = 0
    unlabelled: int = 0
    marked_false: int = 0
    titles: int = 0
    bad: int = 0
    cut_short: int = 0
    first_bad: str = ""
    examples: int = 0  # records with responses that were kept
    notes: dict[str, int] = field(default_factory=dict)  # each remark, and how many records it is true of
    # In a sample of the text: how many "tokens" and "targets" there are, and how many "unknown tokens" and so on.
    sampled: dict[str, int] = field(default_factory=dict)

    def note(self, remarks: Iterable[str]) -> None:
        for remark in remarks:
            self.notes[remark] = self.notes.get(remark, 0) + 1

    def __add__(self, other: "Tally") -> "Tally":
        counts = {name: getattr(self, name) + getattr(other, name) for name in (*_PHRASES, "examples")}
        notes = dict(Counter(self.notes) + Counter(other.notes))
        sampled = dict(Counter(self.sampled) + Counter(other.sampled))
        return Tally(**counts, first_bad=self.first_bad or other.first_bad, notes=notes, sampled=sampled)

    def __str__(self) -> str:
        """Sentences with no last full stop. Empty if there is nothing to warn of."""
        counts = [(getattr(self, name), phrase) for name, phrase in _PHRASES.items()]
        said = [", ".join(phrase.format(n=n, s="s" * (n != 1)) for n, phrase in counts if n)]
        said.append(self.first_bad and f"The first: {self.first_bad}")
        remarks = [f"{n:,} record{'s' * (n != 1)}, {remark}" for remark, n in self.notes.items()]
        shares = [self.sampled.get(f"unknown {of}", 0) / self.sampled.get(of, 1) for of in ("targets", "tokens")]
        if max(shares) >= _UNKNOWN_SHARE:
            remarks.append(
                "a sample, {:.1%} of the targets and {:.1%} of all tokens are the unknown token. "
                "Set tokenizer.path to a tokenizer that covers this text".format(*shares)
            )
        for remark in remarks:
            said.append(f"{'In' if any(said) else 'in'} {remark}")
        return ". ".join(filter(None, said))


def too_long(line: int | None = None) -> BadRecord:
    return BadRecord(f"a record has more than {MAX_RECORD_CHARS:,} characters", "Split it", line=line)


def too_many_values(json: str, start: int = 0, stop: int | None = None) -> BadRecord | None:
    """Found before parsing, which may take thirty times the text's size in memory."""
    if (len(json) if stop is None else stop) - start <= MAX_RECORD_VALUES:
        return None
    if sum(map((text := json[start:stop]).count, ",[{")) <= MAX_RECORD_VALUES:
        return None
    outside, at = 0, 0  # the separators that are in no string
    for string in chain(_JSON_STRING.finditer(text), [None]):
        outside += sum(text.count(mark, at, string.start() if string else len(text)) for mark in ",[{")
        if outside > MAX_RECORD_VALUES:
            return BadRecord(f"a record has more than {MAX_RECORD_VALUES:,} values", "Split it")
        at = string.end() if string else at
    return None


def damaged(error: Exception) -> BadRecord:
    return BadRecord(f"the file is truncated or damaged ({' '.join(str(error).split())})", "Fetch it again")


def undecodable(encoding: str | None, line: int | None = None) -> BadRecord:
    fix = 'Set data.encoding to the file\'s encoding ("cp1252" is usual on Windows)'
    return BadRecord(f"the text is not valid {encoding or 'UTF-8'}", fix, line=line)


def check_text(text: str, encoding: str | None) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            if text[error.start] == UNDECODABLE:
                raise undecodable(encoding) from None
            raise BadRecord(f"the text has half a surrogate pair, {text[error.start]!a}") from None
    return text
