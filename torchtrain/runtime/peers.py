"""The job's process groups, and agreement among ranks that never waits for a GPU."""

import functools
import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from torchtrain.errors import TorchtrainError, UserError
from torchtrain.runtime.environment import Ranks
from torchtrain.runtime.network import allow_many_sockets, choose_gloo_interface
from torchtrain.runtime.program import wanted_traceback

T = TypeVar("T")

_TIME_TO_START = timedelta(minutes=10)  # on a cold shared disk, ranks finish importing torch minutes apart
_PATIENCE = timedelta(days=7)
_JOINS = itertools.count()


class Peers:
    """All ranks, over a gloo group of their own. A thread that talks to other ranks needs its own instance."""

    def __init__(self, timeout: timedelta) -> None:
        self.group = dist.new_group(backend="gloo", timeout=max(timeout, _TIME_TO_START))
        self.rank, self.size, self.timeout = dist.get_rank(), dist.get_world_size(), timeout
        self.group.set_timeout(timeout)

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank has it set."""
        if self.size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, group=self.group)
        return [bool(vote) for vote in votes.numpy()]

    def gather(self, value: T) -> list[T]:
        """Each rank's value, on every rank."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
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
            self.group.set_timeout(_PATIENCE)
        (failed,) = self.any(failure is not None)
        if patient:
            self.group.set_timeout(self.timeout)
        if failed:
            raise next(error for error in self.gather(failure) if error is not None)

    def limit_waits(self, mesh: DeviceMesh, model: torch.nn.Module) -> None:
        """Give the job's timeout to the meshes' groups, which ignore the one that `init_process_group` got."""
        meshes = {mesh, *(getattr(p, "device_mesh", mesh) for p in model.parameters())}  # replicas have a finer one
        for group in (*(group for each in meshes for group in each.get_all_groups()), dist.group.WORLD):
            assert group is not None
            group.set_timeout(self.timeout)


@contextmanager
def join_job(device: torch.device, ranks: Ranks, timeout_seconds: float) -> Iterator[Peers]:
    """Connect to the other ranks, unless the calling program has done so."""
    timeout = timedelta(seconds=timeout_seconds)
    allow_many_sockets()
    ours = not dist.is_initialized()
    if ours:
        if ranks.size == ranks.local_size:  # loopback works whatever the host name resolves to
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        else:
            choose_gloo_interface()
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            # The store outlives a run, and the next one in this process must not read its addresses.
            store=dist.HashStore() if ranks.size == 1 else dist.PrefixStore(f"run-{next(_JOINS)}", _launchers_store()),
            rank=ranks.rank,
            world_size=ranks.size,
            timeout=max(timeout, _TIME_TO_START),
            device_id=device if device.type == "cuda" else None,
        )
    orderly = ranks.size == 1  # after a failure the other ranks may be gone, and shutting down would wait for them
    try:
        peers = Peers(timeout)
        yield peers
        peers.any(False)  # nobody hangs up while another still reads
        orderly = True
    finally:
        if ours and orderly:
            dist.destroy_process_group()


@functools.cache
def _launchers_store() -> dist.Store:
    """Kept, since rank 0 may be its server, which must not close on a rank that is ahead."""
    store, _, _ = next(dist.rendezvous("env://", timeout=_TIME_TO_START))
    return store
