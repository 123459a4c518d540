"""Crash testing: do some work in a forked process, and at its nth file operation kill it, or make that call fail.

    for n in itertools.count():
        outcome = crash_at(n, "kill", work, folder)
        ...  # check what is left in the folder, and that the same work now succeeds
        if not outcome.operation:  # the work has fewer than n operations
            break

Operations are those that Python code makes under `folder`: opening, listing, making, renaming and deleting, fsync, and
the first write to each open file, which is cut off half way. What a C library opens by itself is not seen.
"""

import builtins
import errno
import gc
import io
import itertools
import os
import pickle
import signal
import sys
import tempfile
import traceback
from typing import Any, NamedTuple

# The audit events that count, each with the place among its arguments of the folder that a name is relative to.
_CHANGES = {"os.mkdir": 2, "os.remove": 1, "os.rename": 2, "os.rmdir": 1, "os.link": 2, "os.truncate": None}
_LISTINGS = ("os.listdir", "os.scandir")


class Outcome(NamedTuple):
    operation: str | None  # the one that was hit, such as "os.rename checkpoint/.partial-2"
    result: Any = None  # what the work returned, if it did
    error: BaseException | None = None  # what it raised, with its traceback as a note
    killed: bool = False


def crash_at(n, how, work, folder, *, reads=False):
    """`how` is "kill" or "fail", and `n` counts from 0. With `reads`, listing and opening to read count too."""
    assert how in ("kill", "fail")
    with tempfile.TemporaryFile(buffering=0) as report:
        if not (child := os.fork()):
            try:
                gc.freeze()  # or a collection would copy all of the parent's pages
                _watch(os.path.realpath(folder), _Trap(n, how, report), reads)
                report.write(pickle.dumps(_attempt(work)))
            finally:
                os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        end, facts = report.tell(), {"operation": None}
        report.seek(0)
        while report.tell() < end:
            facts |= pickle.load(report)
    killed = bool(how == "kill" and facts["operation"])
    assert code == (-signal.SIGKILL if killed else 0), f"the process ended with {code} after {facts['operation']}"
    return Outcome(**facts, killed=killed)


def _attempt(work):
    try:
        facts = {"result": work()}
        pickle.dumps(facts)
    except BaseException as error:
        error.add_note(traceback.format_exc())
        try:
            facts = {"error": pickle.loads(pickle.dumps(error))}
        except Exception:
            facts = {"error": RuntimeError(error.__notes__[-1])}
    return facts


class _Trap:
    def __init__(self, n, how, report):
        self.n, self.how, self.report, self.count = n, how, report, itertools.count()

    def __call__(self, operation, first=lambda: None):
        if next(self.count) == self.n:
            first()
            self.report.write(pickle.dumps({"operation": operation}))
            if self.how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.EIO, os.strerror(errno.EIO))


def _watch(folder, trap, reads):
    def note(what, path, parent=None, **options):
        if isinstance(path, int):
            path = os.readlink(f"/proc/self/fd/{path}")
        base = os.readlink(f"/proc/self/fd/{parent}") if parent not in (None, -1) else ""
        path = os.path.abspath(os.path.join(base, os.fsdecode(path or ".")))
        if path == folder or path.startswith(folder + os.sep):
            trap(f"{what} {os.path.relpath(path, folder)}", **options)

    def listen(event, arguments):
        if event in _CHANGES:
            note(event, arguments[0], _CHANGES[event] and arguments[_CHANGES[event]])
        elif event == "open" and not isinstance(arguments[0], int):
            if reads or arguments[2] & (os.O_WRONLY | os.O_RDWR):
                note(event, arguments[0])
        elif reads and event in _LISTINGS:
            note(event, arguments[0])

    def watched_open(*arguments, **options):
        file = real_open(*arguments, **options)
        raw = getattr(buffer := getattr(file, "buffer", file), "raw", buffer)

        def first_write(data):
            del raw.write
            half = bytes(data)[: memoryview(data).nbytes // 2]
            note("write", raw.fileno(), first=lambda: raw.write(half))
            return raw.write(data)

        if raw.writable():
            raw.write = first_write
        return file

    def watched_fsync(file):
        note("os.fsync", file if isinstance(file, int) else file.fileno())  # and skips it, as a kill cannot tell

    real_open = io.open
    builtins.open = io.open = watched_open
    os.fsync = watched_fsync
    sys.addaudithook(listen)
