"""The actor that watches over one rank. The script gets its own process, since only a main thread takes signals."""

import faulthandler
import os
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

from monarch.actor import Actor, endpoint

from torchtrain.runtime.malloc import malloc_variables
from torchtrain.runtime.program import STOP_SIGNALS

# It leads the rank's process group, and kills that group when its input closes: also if this actor is killed.
_GUARD = "trap '' TERM INT HUP QUIT USR1 USR2; echo; read _; kill -KILL 0"


class End(NamedTuple):
    time: float
    status: int  # negative for a signal


class News(NamedTuple):
    lines: list[tuple[str, bytes]]  # since the last report, each with "stdout" or "stderr"
    end: End | None


class Supervisor(Actor):
    def __init__(self, patience: float | None) -> None:
        """With a `patience`, this ends its rank and itself when the launcher has not called for that many seconds."""
        self.called = threading.Event()
        if patience:
            threading.Thread(target=self._die_in_silence, args=(patience,), daemon=True).start()

    @endpoint
    def free_port(self) -> int:
        with socket.create_server(("", 0)) as server:
            return server.getsockname()[1]

    @endpoint
    def start(self, command: list[str], python: bool, folder: str, variables: dict[str, str]) -> None:
        self.called.set()
        self.lines: deque[tuple[str, bytes]] = deque()
        self.end: End | None = None
        pipe = subprocess.PIPE
        self.guard = subprocess.Popen(["sh", "-c", _GUARD], stdin=pipe, stdout=pipe, process_group=0)
        assert self.guard.stdout
        self.guard.stdout.readline()  # signals no longer harm it
        if python:
            command = [os.environ.get("PYTHON_EXEC", sys.executable), "-u", *command]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HYPERACTOR_")}
        environment = inherited | malloc_variables() | variables
        threading.Thread(target=self._run, args=(command, folder, environment), daemon=True).start()

    @endpoint
    def report(self, signals: list[int]) -> News:
        """Pass these signals on, and tell what has happened."""
        self.called.set()
        for number in signals:
            with suppress(ProcessLookupError):
                os.killpg(self.guard.pid, number)
        end = self.end  # read first, so that no line can come after it
        return News([self.lines.popleft() for _ in range(len(self.lines))], end)

    def _die_in_silence(self, seconds: float) -> None:
        """Monarch leaves the processes of a killed launcher running on other hosts."""
        self.called.wait()
        while self.called.wait(seconds):
            self.called.clear()
        os._exit(1)

    def _run(self, command: list[str], folder: str, environment: dict[str, str]) -> None:
        try:
            rank = subprocess.Popen(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=self.guard.pid,
            )
        except OSError as error:
            self.lines.append(("stderr", f"cannot start on {socket.gethostname()}: {error}\n".encode()))
            self.end = End(time.time(), 127)
            return
        streams = {"stdout": rank.stdout, "stderr": rank.stderr}
        readers = [threading.Thread(target=self._read, args=stream, daemon=True) for stream in streams.items()]
        for reader in readers:
            reader.start()
        with _outlasting_stop_signals():
            status = rank.wait()
        end = End(time.time(), status)
        self.guard.communicate()  # ends whatever the script left running
        for reader in readers:
            reader.join(5)  # a daemon that left the group may hold the pipe for ever
        self.end = end

    def _read(self, name: str, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                self.lines.append((name, line))


@contextmanager
def _outlasting_stop_signals() -> Iterator[None]:
    """A scheduler signals all of a job's processes, and this one's death would kill its rank before that has saved."""
    with open(os.devnull, "w") as nowhere:
        for number in STOP_SIGNALS:
            faulthandler.register(number, nowhere, all_threads=False)  # signal.signal works only on the main thread
        yield
        for number in STOP_SIGNALS:
            faulthandler.unregister(number)
