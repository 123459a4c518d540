"""What can be wrong with a file or a record, and the count of what was left out."""

import codecs
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from torchtrain.errors import UserError

MAX_RECORD_CHARS = 64 << 20
LFS_POINTER = b"version https://git-lfs.github.com/spec/"

# Undecodable bytes become a character that no valid text holds, so that they spoil one record and not the rest.
UNDECODABLE = "\udfff"
MARK_UNDECODABLE = "torchtrain.mark"  # the `errors` argument of a decoder that does so
codecs.register_error(MARK_UNDECODABLE, lambda error: (UNDECODABLE, error.end))

_PHRASES = {
    "empty": "left out {n:,} empty record{s}",
    "unanswered": "left out {n:,} record{s} with no response, which data.train_on_prompts = true would keep",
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
    marked_false: int = 0
    titles: int = 0
    bad: int = 0
    cut_short: int = 0
    first_bad: str = ""
    examples: int = 0  # records with responses that were kept
    notes: dict[str, int] = field(default_factory=dict)  # each remark, and how many records it is true of

    def note(self, remarks: Iterable[str]) -> None:
        for remark in remarks:
            self.notes[remark] = self.notes.get(remark, 0) + 1

    def __add__(self, other: "Tally") -> "Tally":
        counts = {name: getattr(self, name) + getattr(other, name) for name in (*_PHRASES, "examples")}
        notes = dict(Counter(self.notes) + Counter(other.notes))
        return Tally(**counts, first_bad=self.first_bad or other.first_bad, notes=notes)

    def __str__(self) -> str:
        """Sentences with no last full stop. Empty if there is nothing to warn of."""
        counts = [(getattr(self, name), phrase) for name, phrase in _PHRASES.items()]
        said = [", ".join(phrase.format(n=n, s="s" * (n != 1)) for n, phrase in counts if n)]
        said.append(self.first_bad and f"The first: {self.first_bad}")
        for remark, n in self.notes.items():
            said.append(f"{'In' if any(said) else 'in'} {n:,} record{'s' * (n != 1)}, {remark}")
        return ". ".join(filter(None, said))


def too_long(line: int | None = None) -> BadRecord:
    return BadRecord(f"a record has more than {MAX_RECORD_CHARS:,} characters", "Split it", line=line)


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
