"""What the tokenizer is fed: stretches of text short enough to spread over cores, and special tokens between them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

SEGMENT_CHARS = 1 << 12

# Tokenizers start a new piece at the one space between two words, so a cut there changes no token. Scripts without
# spaces are cut at a line break. Each pattern matches up to the last such place.
_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL), re.compile(r".*\n", re.DOTALL))


class Segment(NamedTuple):
    content: str | int  # text, or a special token's id
    is_target: bool = True
    continues: bool = False  # it goes on from the text before it
    opens: bool = False  # it is the first of a document


def cut_text(text: str) -> Iterator[str]:
    """Pieces of at most SEGMENT_CHARS that join up to `text`. No cut depends on what lies further on than that."""
    start = 0
    while len(text) - start > SEGMENT_CHARS:
        stop = start + SEGMENT_CHARS
        stop = next((match.end() for cut in _CUTS if (match := cut.match(text, start, stop))), stop)
        yield text[start:stop]
        start = stop
    yield text[start:]
