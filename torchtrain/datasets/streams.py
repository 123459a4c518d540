"""An open file's bytes as text: decompressed, decoded, and with plain line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from typing import IO, Any

from torchtrain.errors import UserError, import_extra

MAX_RECORD_CHARS = 64 << 20
LFS_POINTER = b"version https://git-lfs.github.com/spec/"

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

# Undecodable bytes become a character that no valid text holds, so that they spoil one record and not the rest.
UNDECODABLE = "\udfff"
codecs.register_error("torchtrain.mark", lambda error: (UNDECODABLE, error.end))


class BadRecord(UserError):
    """Readers yield one where they can go on after it, and raise one where the rest of the file is lost."""

    def __init__(self, problem: str, mend: str = "Mend it", *, line: int | None = None) -> None:
        super().__init__(problem)
        self.problem, self.mend, self.line = problem, mend, line


def too_long(line: int | None = None) -> BadRecord:
    return BadRecord(f"a record has more than {MAX_RECORD_CHARS:,} characters", "Split it", line=line)


def damaged(error: Exception) -> BadRecord:
    return BadRecord(f"the file is truncated or damaged ({' '.join(str(error).split())})", "Fetch it again")


def undecodable(encoding: str | None, line: int | None = None) -> BadRecord:
    mend = 'Set data.encoding to the file\'s encoding ("cp1252" is usual on Windows)'
    return BadRecord(f"the text is not valid {encoding or 'UTF-8'}", mend, line=line)


def check_text(text: str, encoding: str | None) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            if text[error.start] == UNDECODABLE:
                raise undecodable(encoding) from None
            raise BadRecord(f"the text has half a surrogate pair, {text[error.start]!a}") from None
    return text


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
        mend = "Convert it to text, JSON, CSV or Parquet; set data.format or data.encoding if it is one"
        raise BadRecord(f"this is {kind or 'a binary file'}, not text", mend)
    return io.TextIOWrapper(stream, encoding, "torchtrain.mark")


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


def decompressed(raw: io.BufferedReader) -> Any:
    """By the first bytes and not the name, as browsers unpack files without renaming them."""
    head = raw.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return io.BufferedReader(gzip.GzipFile(fileobj=raw))
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", head):
        return io.BufferedReader(bz2.BZ2File(raw))
    if head.startswith(b"\xfd7zXZ\0"):
        return io.BufferedReader(lzma.LZMAFile(raw))
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):
        # The `zstandard` package's reader takes a truncated file for a complete one; this one raises.
        return io.BufferedReader(import_extra("pyarrow", "hf", "A zstd file").CompressedInputStream(raw, "zstd"))
    return raw


def _guess_encoding(head: bytes) -> str:
    """UTF-16 without a mark shows as zeros in every other byte."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
