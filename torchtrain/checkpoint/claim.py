"""One job to a folder, and all of its ranks in the same one. Neither check leaves a file behind."""

import errno
import fcntl
import logging
import os
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import psutil

from torchtrain.checkpoint.store import Store, file_system
from torchtrain.errors import UserError
from torchtrain.files import NO_LOCKS
from torchtrain.runtime.peers import Peers
from torchtrain.threads import in_background

logger = logging.getLogger(__name__)

# Only one machine mounts these. On any other, a file lock may bind just its own node, and nothing says so.
_LOCAL_DISKS = {"apfs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "hfs", "overlay", "tmpfs", "xfs", "zfs"}
_SECONDS_TO_RENEW = 3.0
_SECONDS_TO_EXPIRE = 20.0
_SECONDS_TO_DIE = 3  # for the ranks of a job that has just been killed
_SECONDS_TO_APPEAR = 10
_SECONDS_TO_APPEAR_REMOTELY = 150  # a mount remembers that a name was missing: NFS for 60 s, blobfuse2 for 120 s
_PROBE = bytes(1 << 16)

MakeRoom = Callable[[], object]  # frees space on a full disk


@contextmanager
def claim_folders(dump_folder: Path, store: Store | None, peers: Peers) -> Iterator[None]:
    """All that a run needs of its folders. No rank but the first looks one up before it exists."""
    with ExitStack() as held:
        is_first = peers.rank == 0
        if store and peers.from_first(is_first and not store.folder.resolve().is_relative_to(dump_folder.resolve())):
            held.enter_context(claim_folder(store.folder, peers, store.sweep))
        held.enter_context(claim_folder(dump_folder, peers, store.sweep if store else bool))
        if store:
            if is_first and not os.path.exists(store.folder):
                held.callback(_remove_if_empty, store.folder)
            check_shared(store.folder, peers, store.sweep)
        yield


@contextmanager
def claim_folder(folder: Path, peers: Peers, make_room: MakeRoom = bool) -> Iterator[None]:
    """Make the folder and lock it. The lock ends when rank 0 dies, so a killed job blocks nobody."""
    with ExitStack() as held:
        with peers.together(f"lock {folder}", patient=True):
            if peers.rank == 0:
                try:
                    is_new = not folder.exists()
                    folder.mkdir(parents=True, exist_ok=True)
                    is_local = file_system(folder) in _LOCAL_DISKS
                    if is_local and is_new:
                        held.callback(_remove_if_empty, folder)
                    if not (is_local and _lock(folder, held)):
                        held.enter_context(_lease(folder, make_room))
                except filelock.Timeout:
                    raise UserError(
                        f"another job is running in {folder}. Stop it, or give this one its own job.dump_folder."
                    ) from None
                except OSError as error:
                    raise UserError(f"cannot write to {folder}: {error.strerror}. Change job.dump_folder.") from None
        yield


def check_shared(folder: Path, peers: Peers, make_room: MakeRoom = bool) -> None:
    """Each rank writes its own part of a checkpoint, so all must see one folder, and it must take a file."""
    is_one_machine = len(set(peers.gather((socket.gethostname(), psutil.boot_time(), os.path.abspath(folder))))) == 1
    probe = None
    with peers.together(f"write to {folder}", patient=True):
        if peers.rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
            if not (is_one_machine and file_system(folder) in _LOCAL_DISKS):
                probe = f".probe-{uuid.uuid4().hex}"
            _with_room(lambda: (folder / probe).write_bytes(_PROBE) if probe else _write_unnamed(folder), make_room)
    probe = peers.from_first(probe)
    if not probe:
        return
    with peers.together(f"read {folder}", patient=True):
        seen = _appears(folder / probe)
    blind = [rank for rank in peers.gather(None if seen else f"rank {peers.rank} on {socket.gethostname()}") if rank]
    if peers.rank == 0:
        with suppress(OSError):
            for used in folder.glob(".probe-*"):
                used.unlink()
    if blind:
        raise UserError(
            f"the nodes do not share {folder}: {blind[0]} cannot see a file that rank 0 wrote there. "
            "Put job.dump_folder on a disk that all nodes mount, or set checkpoint.enable = false."
        )


def _appears(path: Path) -> bool:
    seconds = _SECONDS_TO_APPEAR if file_system(path.parent) in _LOCAL_DISKS else _SECONDS_TO_APPEAR_REMOTELY
    deadline = time.monotonic() + seconds
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
        with suppress(OSError):  # listing a folder makes NFS ask its server again about the names in it
            os.listdir(next(parent for parent in path.absolute().parents if parent.exists()))
    return True


def _write_unnamed(folder: Path) -> None:
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(_PROBE)


def _with_room(write: Callable[[], object], make_room: MakeRoom) -> None:
    """A killed job's half-written checkpoint may be what fills the disk."""
    try:
        write()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        make_room()
        write()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _lock(folder: Path, held: ExitStack) -> bool:
    """Lock the folder itself until `held` closes, since a lock file would change it. False if the disk has no locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    held.callback(os.close, descriptor)
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise filelock.Timeout(str(folder)) from None
            time.sleep(0.05)
        except OSError as error:
            if error.errno in NO_LOCKS:
                return False
            raise
    if not (folder.exists() and os.path.samestat(os.fstat(descriptor), folder.stat())):
        raise filelock.Timeout(str(folder))  # the job that held it has just removed it
    return True


@contextmanager
def _lease(folder: Path, make_room: MakeRoom) -> Iterator[None]:
    """A lock that binds all nodes on any shared disk or bucket. Raises filelock.Timeout if a live job has it.

    The job keeps renewing a file, and a newcomer watches for that: no clocks are compared, and a killed job only delays
    the next. Each renewal has a new name, since mounts cache a file's content for longer than a listing.
    filelock's SoftFileLease keeps its file open, and a bucket shows a file to other nodes only once it is closed.
    """
    prefix, done = f".lease-{uuid.uuid4().hex}-", threading.Event()

    def make_room_unless_live() -> None:
        _outlast_others(folder, prefix)
        make_room()

    # Before looking, so that of two jobs that start together at least one sees the other.
    _with_room(lambda: (folder / f"{prefix}0").write_bytes(b""), make_room_unless_live)
    renewing = in_background(lambda: _keep_renewing(folder, prefix, done))
    try:
        _outlast_others(folder, prefix)
        yield
    finally:
        done.set()
        renewing.result()
        with suppress(OSError):
            for file in folder.glob(f"{prefix}*"):
                file.unlink()


def _outlast_others(folder: Path, prefix: str) -> None:
    earlier, deadline = _other_leases(folder, prefix), time.monotonic() + _SECONDS_TO_EXPIRE
    if earlier:
        logger.info(f"waiting up to {_SECONDS_TO_EXPIRE:.0f} s to see whether another job runs in {folder}")
    while earlier and time.monotonic() < deadline:
        time.sleep(_SECONDS_TO_RENEW / 3)
        if _other_leases(folder, prefix) - earlier:
            raise filelock.Timeout(str(folder))
    for name in earlier:
        (folder / name).unlink(missing_ok=True)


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
