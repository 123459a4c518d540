"""Token ids made elsewhere: NumPy's .npy, nanoGPT's .bin and llm.c's .bin. They are read where they lie."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from torchtrain.config.degrees import ceil_div
from torchtrain.datasets.cache import CODE_KEY, Cache, key_of, remembered
from torchtrain.datasets.progress_bar import ProgressBar
from torchtrain.datasets.readers.faults import LFS_POINTER
from torchtrain.datasets.sources.file_groups import FileGroup, check_unchanged
from torchtrain.datasets.sources.remote import is_remote
from torchtrain.datasets.sources.source import DataFile
from torchtrain.datasets.store.checked import CheckedFile, block_sums, chunks_of, keep_sums
from torchtrain.datasets.store.shards import Boundaries, Damaged, Window
from torchtrain.datasets.tokenizer import Tokenizer
from torchtrain.errors import TorchtrainError, UserError

_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first int32 of a 1024-byte header
_SCAN_TOKENS = 1 << 20


@dataclass(frozen=True, eq=False, slots=True)
class TokenArray:
    path: str
    cache_root: Path
    bos_id: int | None
    eos_id: int | None
    offset: int
    dtype: str
    n_tokens: int
    digest: str
    sha256: str  # of the ids' bytes
    n_switches: int = 0  # every token is a target

    def read(self, start: int, stop: int) -> Window:
        width, before = np.dtype(self.dtype).itemsize, min(start, 1)
        end = self.offset + width * self.n_tokens
        file = CheckedFile(self.path, self.offset, end, self.sha256, self.cache_root / "sums" / self.sha256)
        try:
            content = file.read(width * (start - before), width * min(stop, self.n_tokens))
        except Damaged as damage:
            raise TorchtrainError(f"{damage}. Put back the file that this run began with, and run again.") from None
        ids = np.frombuffer(content, self.dtype).astype(np.int64)
        tokens = ids[before:]
        # Only the ids themselves tell where documents open: after an EOS, or at a BOS that is another token.
        opens = np.append(start == 0 or ids[0] == self.eos_id, tokens[:-1] == self.eos_id)
        if self.bos_id != self.eos_id:
            opens |= tokens == self.bos_id
        return Window(tokens, np.ones(len(tokens), bool), opens)

    def boundaries(self) -> Boundaries:
        none = np.zeros(0, np.int64)
        spans = range(0, self.n_tokens, _SCAN_TOKENS)
        starts = [at + np.flatnonzero(self.read(at, at + _SCAN_TOKENS).opens) for at in spans]
        return np.concatenate([none, *starts]), none


def open_token_arrays(groups: Sequence[FileGroup], tokenizer: Tokenizer, cache: Cache) -> list[TokenArray]:
    """Each file is read once, to check its ids against the vocabulary and to keep checksums of them."""
    source, vocab_size = groups[0].source, tokenizer.vocab_size
    how = [source.options.token_dtype, vocab_size, CODE_KEY]

    def examined(group: FileGroup) -> list[Any]:
        examine = partial(_examine, group.files[0], source.options.token_dtype, vocab_size, cache)
        row = remembered(cache.root / "arrays" / f"{key_of(group.content, how)}.json", examine)
        bar.update(group.size)
        return row

    with ProgressBar(f"Checking {source.name}", sum(group.size for group in groups), cache.rank) as bar:
        rows = cache.map_once(["arrays", [group.content for group in groups], how], examined, groups)
    files = (group.files[0] for group in groups)
    paths = (file.path if is_remote(file.path) else str(Path(file.path).absolute()) for file in files)
    return [
        TokenArray(path, cache.root, tokenizer.bos_id, tokenizer.eos_id, *row)
        for path, row in zip(paths, rows, strict=True)
    ]


def _examine(file: DataFile, given: str | None, vocab_size: int, cache: Cache) -> list[Any]:
    """A TokenArray's fields from `offset` to `sha256`."""
    offset, dtype, n_tokens = _locate_ids(file, given, vocab_size)
    end = offset + n_tokens * np.dtype(dtype).itemsize
    whole, of_ids, sums, seen = hashlib.sha256(b"".join(chunks_of(file.path, 0, offset))), hashlib.sha256(), [], 0
    for chunk in chunks_of(file.path, offset, end):
        ids = np.frombuffer(chunk, dtype)
        if ids.min() < 0 or ids.max() >= vocab_size:
            at = int(np.argmax((ids < 0) | (ids.astype(np.uint64) >= vocab_size)))
            raise UserError(
                f"{file.path}: token {seen + at:,} has the id {ids[at]}, outside the tokenizer's "
                f"{vocab_size} tokens. Set tokenizer.path to the tokenizer that made the file."
            )
        seen += len(ids)
        whole.update(chunk)
        of_ids.update(chunk)
        sums.append(block_sums(chunk))
    for chunk in chunks_of(file.path, end, file.size):
        whole.update(chunk)
    check_unchanged([file])
    keep_sums(cache.root / "sums" / of_ids.hexdigest(), b"".join(sums))
    return [offset, dtype, n_tokens, key_of(key_of([(file.format, whole.hexdigest())]), dtype), of_ids.hexdigest()]


def _locate_ids(file: DataFile, dtype: str | None, vocab_size: int) -> tuple[int, str, int]:
    """Where the ids start, their type and their number."""
    with file.open() as raw:
        head = raw.peek(4096)[:4096]
        magic = int.from_bytes(head[:4], "little")
        if head.startswith(LFS_POINTER):
            raise UserError(f"{file.path} is a Git LFS pointer, not the data. Run git lfs pull.")
        if not file.name.lower().endswith((".npy", ".bin")):
            raise UserError(f"{file.path}: token ids are read where they lie, so they cannot be compressed. Unpack it.")
        if head.startswith(b"\x93NUMPY") or file.name.lower().endswith(".npy"):
            try:
                first = np.lib.format.read_magic(raw) == (1, 0)
                read_header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
                shape, by_column, kind = read_header(raw)
            except (ValueError, SyntaxError, TokenError) as error:
                raise UserError(f"{file.path} is not a NumPy array ({error}). Name raw ids .bin.") from None
            if kind.kind not in "iu" or by_column:
                order = " in Fortran order" if by_column else ""
                raise UserError(f"{file.path} holds {kind}{order}. Save the ids as one integer array in C order.")
            offset, dtype, n_tokens = raw.tell(), kind.str, math.prod(shape)
        elif magic in _LLM_C_TYPES:
            offset, dtype, n_tokens = 1024, _LLM_C_TYPES[magic], int.from_bytes(head[8:12], "little")
        else:
            # Wider ids would pass for valid ones here, with a zero after each.
            halves = np.frombuffer(head, "<u2", len(head) // 2)
            if dtype is None and (vocab_size > 2**16 or (halves[::2].any() and not halves[1::2].any())):
                raise UserError(f'{file.path} may hold 32-bit ids. Set data.token_dtype to "uint32" or "uint16".')
            offset, dtype = 0, "<u4" if dtype == "uint32" else "<u2"
            n_tokens = ceil_div(file.size, np.dtype(dtype).itemsize)
    if file.size < offset + n_tokens * np.dtype(dtype).itemsize:
        raise UserError(f"{file.path} is truncated: it ends before the last of its {n_tokens:,} ids. Fetch it again.")
    return offset, dtype, n_tokens
