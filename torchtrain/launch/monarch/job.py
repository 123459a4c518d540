"""Start a supervisor for each rank, then relay output one way and signals the other until all have ended."""

import os
import signal
import socket
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torchtrain.errors import TorchtrainError, UserError, import_extra
from torchtrain.launch.monarch.options import parse_options
from torchtrain.runtime.network import address_towards
from torchtrain.runtime.program import killed_message, signals_to_pass_on

_SECONDS_TO_STOP = 5  # for the ranks that are left when one has failed
_SECONDS_OF_SILENCE = 120  # after which remote ranks take the launcher for dead; Monarch needs up to 90 to miss a host


def launch(argv: Sequence[str]) -> int:
    """Run a job, given torchrun's arguments. Returns its exit status."""
    options = parse_options(argv)
    monarch = import_extra("monarch.actor", "monarch", "The Monarch launcher")
    from monarch._rust_bindings.monarch_hyperactor.supervision import SupervisionError  # it has no public name

    from torchtrain.launch.monarch.supervisor import Supervisor

    monarch.unhandled_fault_hook = lambda _: None  # type: ignore[attr-defined]  # the next call raises it
    addresses = [_reachable(*worker) for worker in options.hosts or []]
    if addresses:
        # Workers call back, and Monarch would offer them this host's name, which may not resolve there.
        monarch.enable_transport(f"tcp://{address_towards(addresses[0][0])}:0")
        workers = [f"tcp://{address}:{port}" for address, port in addresses]
        hosts = monarch.attach_to_workers(ca="trust_all_connections", workers=workers)
    else:
        hosts = monarch.this_host()
    options.master_addr = options.master_addr or (addresses[0][0] if addresses else "127.0.0.1")
    processes = hosts.spawn_procs(per_host={"ranks": options.nproc_per_node})
    try:
        ranks = processes.spawn("supervisor", Supervisor, _SECONDS_OF_SILENCE if addresses else None).flatten("rank")
        return _Job(options, ranks).run()
    except SupervisionError as error:
        raise TorchtrainError(f"Monarch lost a host or one of its processes: {error}") from None
    finally:
        with suppress(Exception):  # a host may be gone. The workers stay, for the next job
            processes.stop().get(timeout=20)


def _reachable(host: str, port: int) -> tuple[str, int]:
    try:
        address = socket.gethostbyname(host)
        socket.create_connection((address, port), timeout=20).close()
    except OSError as error:
        raise UserError(
            f"no Monarch worker answers at {host}:{port} ({error}). "
            f"Start one there with python -m torchtrain.launch.monarch.worker ITS_ADDRESS:{port}."
        ) from None
    return address, port


class _Job:
    def __init__(self, options: Namespace, ranks: Any) -> None:
        self.options, self.ranks, self.size = options, ranks, ranks.size()
        self.signals: deque[int] = deque()
        self.signalled = False

    def run(self) -> int:
        options = self.options
        command = [*(["-m"] if options.module else []), *options.command]
        for restart in range(options.max_restarts + 1):
            free_port, *_ = self.ranks.free_port.call().get().values()  # this also waits until all are up
            for number in signals_to_pass_on():
                signal.signal(number, self._note)
            for rank in range(self.size):
                variables = self._variables(rank, options.master_port or free_port, restart)
                self.ranks.slice(rank=rank).start.call_one(command, not options.no_python, os.getcwd(), variables).get()
            status = self._watch()
            if status == 0 or self.signalled:
                break
        return status

    def _note(self, number: int, _: object) -> None:
        self.signalled = True
        self.signals.append(signal.SIGTERM if number == signal.SIGHUP else number)

    def _variables(self, rank: int, port: int, restart: int) -> dict[str, str]:
        options, per_host = self.options, self.options.nproc_per_node
        variables = {
            **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), self.size),
            "LOCAL_RANK": rank % per_host,
            "LOCAL_WORLD_SIZE": per_host,
            "GROUP_RANK": rank // per_host,
            "GROUP_WORLD_SIZE": self.size // per_host,
            "ROLE_NAME": options.role,
            "MASTER_ADDR": options.master_addr,
            "MASTER_PORT": port,
            "TORCHELASTIC_RUN_ID": options.rdzv_id,
            "TORCHELASTIC_RESTART_COUNT": restart,
            "TORCHELASTIC_MAX_RESTARTS": options.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": False,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", 1 if per_host > 1 else None),
            "TORCHTRAIN_KEEP_THREADS": 1 if "OMP_NUM_THREADS" in os.environ else None,
            **{name: os.environ.get(name) for name in ("LOG_RANK", "TORCHTRAIN_TRACEBACK")},
        }
        return {name: str(value) for name, value in variables.items() if value is not None}

    def _watch(self) -> int:
        """Until every rank has ended. The first to fail stops the others, and its status is the job's."""
        shown = self.options.local_ranks_filter or range(self.options.nproc_per_node)
        hidden: list[deque[bytes]] = [deque(maxlen=100) for _ in range(self.size)]
        deadline = None
        while True:
            signals = [self.signals.popleft() for _ in range(len(self.signals))]
            reports = list(self.ranks.report.call(signals).get().values())
            for rank, news in enumerate(reports):
                for stream, line in news.lines:
                    if rank % self.options.nproc_per_node in shown:
                        _show(rank, stream, line)
                    elif stream == "stderr":
                        hidden[rank].append(line)
            failures = [(news.end, rank) for rank, news in enumerate(reports) if news.end and news.end.status]
            if all(news.end for news in reports):
                break
            if failures and deadline is None:
                deadline = time.monotonic() + _SECONDS_TO_STOP
                self.signals.append(signal.SIGTERM)
            elif deadline and time.monotonic() > deadline:
                self.signals.append(signal.SIGKILL)
            time.sleep(0.1)
        self.signals.clear()
        if not failures:
            return 0
        (_, status), rank = min(failures)
        for line in hidden[rank]:
            _show(rank, "stderr", line)
        message = killed_message(rank, -status) if status < 0 else f"error: rank {rank} exited with status {status}."
        _write("stderr", f"{message}\n".encode())
        return status if status > 0 else 128 - status


def _show(rank: int, stream: str, line: bytes) -> None:
    _write(stream, b"[rank%d]: %s\n" % (rank, line.removesuffix(b"\n")))


def _write(stream: str, text: bytes) -> None:
    output = getattr(sys, stream).buffer
    try:
        output.write(text)
        output.flush()
    except OSError:  # the terminal has closed, or Ctrl-C has ended `tee` too, and the ranks still have to save
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
