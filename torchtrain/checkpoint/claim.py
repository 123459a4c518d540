"""One job to a folder, and all of its ranks in the same one."""

import errno
import fcntl
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from torchtrain.checkpoint.store import on_bucket
from torchtrain.errors import UserError
from torchtrain.runtime.peers import Peers
from torchtrain.threads import in_background

logger = logging.getLogger(__name__)

_SECONDS_TO_RENEW = 3.0
_SECONDS_TO_EXPIRE = 20.0
_SECONDS_TO_DIE = 3  # for the ranks of a job that has just been killed
_SECONDS_TO_APPEAR = 10  # for a new file on a network file system
_SECONDS_TO_APPEAR_ON_BUCKET = 150  # a mount remembers that a file was missing, blobfuse2 for 120 s


@contextmanager
def claim_folder(folder: Path, peers: Peers) -> Iterator[None]:
    """Make the folder and lock it. The system drops the lock when rank 0 dies, so a killed job blocks nobody."""
    with ExitStack() as held:
        with peers.together(f"lock {folder}", patient=True):
            if peers.rank == 0:
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    if on_bucket(folder) or not _lock(held.enter_context((folder / ".lock").open("ab"))):
                        held.enter_context(_lease(folder))
                except BlockingIOError:
                    raise UserError(
                        f"another job is running in {folder}. Stop it, or give this one its own job.dump_folder."
                    ) from None
                except OSError as error:
                    raise UserError(f"cannot write to {folder}: {error.strerror}. Change job.dump_folder.") from None
        yield


def _lock(file: BinaryIO) -> bool:
    """Lock the file until it is closed. False if its disk has no locks, as Lustre and NFS can be mounted."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                return False
            if not isinstance(error, BlockingIOError) or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def check_shared(folder: Path, peers: Peers) -> None:
    """Each rank writes its own part of a checkpoint, so all must see one folder."""
    probe = folder / peers.from_first(f".probe-{uuid.uuid4().hex}")
    with peers.together(f"write to {folder}"):
        if peers.rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
            probe.write_bytes(b"")
    with peers.together(f"read {folder}", patient=True):
        deadline = time.monotonic() + (_SECONDS_TO_APPEAR_ON_BUCKET if on_bucket(folder) else _SECONDS_TO_APPEAR)
        while not (seen := probe.exists()) and time.monotonic() < deadline:
            time.sleep(0.1)
    blind = [rank for rank in peers.gather(None if seen else f"rank {peers.rank} on {socket.gethostname()}") if rank]
    if peers.rank == 0:
        for used in folder.glob(".probe-*"):
            used.unlink()
    if blind:
        raise UserError(
            f"the nodes do not share {folder}: {blind[0]} cannot see a file that rank 0 wrote there. "
            "Put job.dump_folder on a disk that all nodes mount, or set checkpoint.enable = false."
        )


@contextmanager
def _lease(folder: Path) -> Iterator[None]:
    """A lock for a bucket, where a file lock binds only its own node. Raises BlockingIOError if a live job has it.

    The job keeps renewing a file, and a newcomer watches for that: no clocks are compared, and a killed job only delays
    the next. Each renewal has a new name, since mounts cache a file's content for longer than a listing.
    """
    prefix, done = f".lease-{uuid.uuid4().hex}-", threading.Event()
    # Before looking, so that of two jobs that start together at least one sees the other.
    (folder / f"{prefix}0").write_bytes(b"")
    renewing = in_background(lambda: _keep_renewing(folder, prefix, done))
    try:
        earlier, deadline = _other_leases(folder, prefix), time.monotonic() + _SECONDS_TO_EXPIRE
        if earlier:
            logger.info(f"waiting up to {_SECONDS_TO_EXPIRE:.0f} s to see whether another job runs in {folder}")
        while earlier and time.monotonic() < deadline:
            time.sleep(_SECONDS_TO_RENEW / 3)
            if _other_leases(folder, prefix) - earlier:
                raise BlockingIOError
        for name in earlier:
            (folder / name).unlink(missing_ok=True)
        yield
    finally:
        done.set()
        renewing.result()
        with suppress(OSError):
            for file in folder.glob(f"{prefix}*"):
                file.unlink()


def _other_leases(folder: Path, prefix: str) -> set[str]:
    return {name for name in os.listdir(folder) if name.startswith(".lease-") and prefix not in name}


def _keep_renewing(folder: Path, prefix: str, done: threading.Event) -> None:
    renewal = 0
    while not done.wait(_SECONDS_TO_RENEW):
        with suppress(OSError):  # a bucket fails now and then, and the next try is well in time
            if f"{prefix}{renewal}" not in os.listdir(folder) and _other_leases(folder, prefix):
                logger.error(f"error: another job took {folder} over while this one was frozen or cut off.")
                os._exit(1)  # at once, before this one saves or prunes there
            (folder / f"{prefix}{renewal + 1}").write_bytes(b"")
            renewal += 1
            (folder / f"{prefix}{renewal - 1}").unlink()
