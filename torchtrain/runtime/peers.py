"""The job's process groups, and agreement among ranks that never waits for a GPU."""

import functools
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from torchtrain.errors import TorchtrainError, UserError, first_line
from torchtrain.runtime.environment import Ranks
from torchtrain.runtime.network import allow_many_sockets, choose_gloo_interface
from torchtrain.runtime.program import wanted_traceback
from torchtrain.threads import in_background

logger = logging.getLogger(__name__)

T = TypeVar("T")

_LEAST_TIME_TO_START = timedelta(seconds=60)  # ranks finish importing torch many seconds apart
_PATIENCE = timedelta(days=7)
_JOINS = itertools.count()
# Kept, since rank 0 may be its server, which must not close on a rank that is ahead.
_LAUNCHERS_STORE: list[dist.Store] = []


class Peers:
    """All ranks, over a gloo group of their own. A thread that talks to other ranks needs its own instance."""

    def __init__(self, timeout: timedelta) -> None:
        with _connecting_on_first_use():
            self.group = dist.new_group(backend="gloo", timeout=max(timeout, _LEAST_TIME_TO_START))
        self.rank, self.size, self.timeout = dist.get_rank(), dist.get_world_size(), timeout
        self.any(False)  # connects the ring, with the time that a start is given
        _set_timeout(self.group, timeout)

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank has it set."""
        return self.ask_any(*flags)()

    def ask_any(self, *flags: bool) -> Callable[[], list[bool]]:
        """As `any`, in the background. The function that it returns waits for the answer."""
        if self.size == 1:
            return lambda: list(flags)
        votes = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        counting = dist.all_reduce(votes, dist.ReduceOp.MAX, group=self.group, async_op=True)

        def answer() -> list[bool]:
            counting.wait()
            return [bool(vote) for vote in votes.numpy()]

        return answer

    def gather(self, value: T) -> list[T]:
        """Each rank's value, on every rank."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def to_first(self, value: T) -> list[T]:
        """Each rank's value on rank 0, and an empty list on the others."""
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def from_first(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]

    def check_same_data(self, fingerprints: dict[str, str]) -> None:
        """Nodes with disks of their own may have other files under one name."""
        first, *others = self.gather(fingerprints)
        for rank, theirs in enumerate(others, 1):
            if differing := [what for what in first if theirs[what] != first[what]]:
                raise UserError(
                    f"rank {rank} and rank 0 differ in their {' and '.join(differing)}. Give every node the same files "
                    'for data.dataset and tokenizer.path, and for "stdlib" the same Python.'
                )

    @contextmanager
    def together(self, task: str, *, patient: bool = False) -> Iterator[None]:
        """Wait for all ranks to finish a block that has no collective. If one cannot `task`, all raise its error.

        `patient` lifts the timeout, for work that may take one rank hours longer than another.
        """
        failure: Exception | None = None
        try:
            yield
        except (TorchtrainError, OSError) as error:
            is_explained = isinstance(error, TorchtrainError)
            failure = error if is_explained else TorchtrainError(f"rank {self.rank} cannot {task}: {error}")
            if origin := wanted_traceback(error):  # a traceback does not travel to other ranks, but a note does
                failure.add_note(f"It began on rank {self.rank}:\n{origin}")
        if patient:
            _set_timeout(self.group, _PATIENCE)
        (failed,) = self.any(failure is not None)
        if patient:
            _set_timeout(self.group, self.timeout)
        if failed:
            raise next(error for error in self.gather(failure) if error is not None)

    def at_own_pace(self, task: str, work: Callable[[], T]) -> T:
        """As `together`, for work of any length. Ranks keep answering meanwhile, so a frozen one still times out."""
        if self.size > 1:
            outcome, beat = in_background(work), min(1.0, self.timeout.total_seconds() / 4)
            while self.any(bool(futures.wait([outcome], beat).not_done))[0]:
                pass
            work = outcome.result
        with self.together(task):
            result = work()
        return result

    def limit_waits(self, mesh: DeviceMesh, model: torch.nn.Module) -> None:
        """Give the job's timeout to the meshes' groups, which ignore the one that `init_process_group` got."""
        meshes = {mesh, *(getattr(p, "device_mesh", mesh) for p in model.parameters())}  # replicas have a finer one
        meshes.add(getattr(model, "context_mesh", mesh))
        for group in (*(group for each in meshes for group in each.get_all_groups()), dist.group.WORLD):
            assert group is not None
            _set_timeout(group, self.timeout)


@contextmanager
def join_job(
    device: torch.device, ranks: Ranks, timeout_seconds: float, dump_folder: Path | None = None
) -> Iterator[Peers]:
    """Connect to the other ranks, unless the calling program has done so."""
    timeout = timedelta(seconds=timeout_seconds)
    allow_many_sockets()
    ours = not dist.is_initialized()
    orderly = ranks.size == 1  # after a failure the other ranks may be gone, and shutting down would wait for them
    # After a hang NCCL's flight recorder writes each rank's last collectives, by default to that node's ~/.cache.
    dumps = str(dump_folder.absolute() / "nccl_trace_rank_") if dump_folder else None
    with _by_default(("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"), dumps), _connecting_on_first_use():
        try:
            with _explaining_absence(ranks, timeout):
                if ours:
                    _start_default_group(device, ranks, max(timeout, _LEAST_TIME_TO_START))
                peers = Peers(timeout)
            yield peers
            peers.any(False)  # nobody hangs up while another still reads
            orderly = True
        finally:
            if ours and orderly and dist.is_initialized():
                dist.destroy_process_group()


def _start_default_group(device: torch.device, ranks: Ranks, timeout: timedelta) -> None:
    if ranks.size == ranks.local_size:  # loopback works whatever the host name resolves to
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    else:
        choose_gloo_interface()
    if ranks.size > 1 and not _LAUNCHERS_STORE:
        _LAUNCHERS_STORE.append(next(dist.rendezvous("env://", timeout=timeout))[0])
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        # The store outlives a run, and the next one in this process must not read its addresses.
        store=dist.HashStore() if ranks.size == 1 else dist.PrefixStore(f"run-{next(_JOINS)}", _LAUNCHERS_STORE[0]),
        rank=ranks.rank,
        world_size=ranks.size,
        timeout=timeout,
        device_id=device if device.type == "cuda" else None,
    )


@contextmanager
def _explaining_absence(ranks: Ranks, timeout: timedelta) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = first_line(error)
        if not any(words in reason.lower() for words in ("timeout", "timed out")):
            raise
        raise TorchtrainError(
            f"rank {ranks.rank} waited {max(timeout, _LEAST_TIME_TO_START).total_seconds():g} s, and not all "
            f"{ranks.size} ranks joined: {reason}. If they are only slow to start, raise job.timeout_seconds."
        ) from None


def _connecting_on_first_use() -> AbstractContextManager[None]:
    """Otherwise each rank of a new gloo group asks the store for every other's address, and connects to all."""
    return _by_default(("TORCH_GLOO_LAZY_INIT",), "1")


@contextmanager
def _by_default(spellings: tuple[str, ...], value: str | None) -> Iterator[None]:
    """Set an environment variable for a block, unless the user has."""
    if value is None or os.environ.keys() & spellings:
        yield
        return
    os.environ[spellings[0]] = value
    try:
        yield
    finally:
        os.environ.pop(spellings[0], None)


def _set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    try:
        group.set_timeout(timeout)
    except RuntimeError:
        if dist.get_debug_level() != dist.DebugLevel.DETAIL:
            raise
        _warn_of_fixed_timeouts()  # torch 2.11 wraps each group in one that checks it, and that has no such setting


@functools.cache
def _warn_of_fixed_timeouts() -> None:
    logger.warning(
        "with TORCH_DISTRIBUTED_DEBUG=DETAIL this torch cannot change a group's timeout. So job.timeout_seconds also "
        "limits the preparing of data, and the mesh's groups keep torch's own timeout"
    )
