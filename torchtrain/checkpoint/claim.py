"""One job to a folder, and all of its ranks in the same one."""

import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from torchtrain.errors import UserError
from torchtrain.runtime.peers import Peers

_SECONDS_TO_DIE = 3  # for the ranks of a job that has just been killed
_SECONDS_TO_APPEAR = 10  # for a new file on a network file system


@contextmanager
def claim_folder(folder: Path, peers: Peers) -> Iterator[None]:
    """Make the folder and lock it. The system drops the lock when rank 0 dies, so a killed job blocks nobody."""
    with ExitStack() as held:
        with peers.together(f"lock {folder}"):
            if peers.rank == 0:
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    held.enter_context(filelock.FileLock(folder / ".lock", timeout=_SECONDS_TO_DIE))
                except filelock.Timeout:
                    raise UserError(
                        f"another job is running in {folder}. Stop it, or give this one its own job.dump_folder."
                    ) from None
                except OSError as error:
                    raise UserError(f"cannot write to {folder}: {error.strerror}. Change job.dump_folder.") from None
        yield


def check_shared(folder: Path, peers: Peers) -> None:
    """Each rank writes its own part of a checkpoint, so all must see one folder."""
    probe = folder / peers.from_first(f".probe-{uuid.uuid4().hex}")
    with peers.together(f"write to {folder}"):
        if peers.rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
            probe.touch()
    with peers.together(f"read {folder}", patient=True):
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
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
