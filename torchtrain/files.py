"""Writing files so that a kill, at any moment, leaves nothing half written under a real name."""

import errno
import itertools
import os
import uuid
from collections.abc import Iterable
from pathlib import Path

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # what flock says on a disk that has none


def replace_stream(path: Path, chunks: Iterable[bytes]) -> None:
    """Write a file, and make its folder. Readers see the old content or the new, even if several processes write."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(chunks)
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace_bytes(path: Path, content: bytes) -> None:
    replace_stream(path, [content])


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode())


def delete_partial_files(folder: Path) -> None:
    """What killed writers left, in a folder where nobody else writes now."""
    for partial in folder.glob(f"*.{'[0-9a-f]' * 32}.partial"):
        partial.unlink()


def flush(path: Path) -> None:
    """Put a file's content, or a folder's names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot flush a folder, and need not
            raise
    finally:
        os.close(descriptor)


def unused_path(path: Path) -> Path:
    """`path`, or the first numbered variant of it that does not exist."""
    variants = (path.with_stem(f"{path.stem}-{n}") for n in itertools.count(2))
    return next(variant for variant in itertools.chain([path], variants) if not variant.exists())
