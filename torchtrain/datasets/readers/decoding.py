"""An open file's bytes as text: decompressed, decoded, and with plain line ends."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

from torchtrain.datasets.readers.compression import decompressed
from torchtrain.datasets.readers.faults import MARK_UNDECODABLE, MAX_RECORD_CHARS, BadRecord, too_long

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {b"PK\x03\x04": "a zip archive or an Office file", b"%PDF-": "a PDF file", b"PAR1\x15": "a Parquet file"}
_CONTROLS = re.compile("[\0-\x07\x0e-\x19]")
_HEAD = 4096


def open_text(raw: io.BufferedReader, encoding: str | None) -> io.TextIOWrapper:
    stream = decompressed(raw)
    head = stream.peek(_HEAD)[:_HEAD]
    if encoding and codecs.lookup(encoding).name == "utf-16":  # Python's codec insists on a mark
        encoding = "utf-16-be" if _guess_encoding(head) == "utf-16-be" else "utf-16-le"
    encoding = next((name for bom, name in _BOMS.items() if head.startswith(bom)), encoding or _guess_encoding(head))
    start = head.decode(encoding, "replace")
    kind = next((kind for magic, kind in _NOT_TEXT.items() if head.startswith(magic)), None)
    if head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]:
        raise BadRecord("this is a tar archive", "Unpack it and name the folder")
    if kind or len(_CONTROLS.findall(start)) > 2 + len(start) / 50:
        fix = "Convert it to text, JSON, CSV or Parquet; set data.format or data.encoding if it is one"
        raise BadRecord(f"this is {kind or 'a binary file'}, not text", fix)
    return io.TextIOWrapper(stream, encoding, MARK_UNDECODABLE)


def numbered_lines(text: IO[str], first: int = 1) -> Iterator[tuple[int, str | BadRecord]]:
    """Lines with their ends. One that is too long is never held whole."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARS + 1), ""), first):
        if len(line) <= MAX_RECORD_CHARS or line.endswith("\n"):
            # Files joined with `cat` keep their byte-order marks, and DOS ends a file with Ctrl-Z.
            yield number, line.lstrip("\ufeff").removesuffix("\x1a")
            continue
        yield number, too_long(number)
        while (rest := text.readline(1 << 20)) and not rest.endswith("\n"):
            pass


def _guess_encoding(head: bytes) -> str:
    """UTF-16 without a mark shows as zeros in every other byte."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
