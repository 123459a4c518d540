"""How a torchtrain process ends: one message for a known error, a traceback for a crash, and no orphans."""

import argparse
import faulthandler
import io
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, NoReturn

from torchtrain.addresses import masked_text
from torchtrain.errors import TorchtrainError, UserError, printable
from torchtrain.runtime.environment import Ranks

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
MEMORY_HINT = (
    "To train in less, lower training.micro_batch_size, set training.activation_checkpoint, raise "
    "parallelism.tensor_parallel_degree or lower parallelism.data_parallel_replicate_degree: none of them changes the "
    'losses. A fine-tuning run can also take lora.rank = 16, and with it lora.base_precision = "nf4". '
    "torchtrain plan CONFIG --gpus N --gpu-type T shows what fits."
)
_SECONDS_FOR_FIRST_RANK = 10


class Parser(argparse.ArgumentParser):
    """A wrong argument is a known error like any other."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


@contextmanager
def program() -> Iterator[None]:
    """Wrap the whole of a script or command in this."""
    ranks = Ranks.from_environment()
    _fill_closed_streams()
    with suppress(ValueError, OSError):  # stderr may not be a real file
        faulthandler.enable()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding == "ascii":
        sys.stdout.reconfigure(encoding="utf-8")  # a batch job often has no locale, and a printed config must be UTF-8
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_die_with_launcher, args=(os.getppid(),), daemon=True).start()
    try:
        yield
    except TorchtrainError as error:
        if ranks.local_rank > 0:
            # The first rank most likely has the same to say, and the launcher ends this one once it has.
            time.sleep(_SECONDS_FOR_FIRST_RANK)
        _leave(f"{wanted_traceback(error)}error: {error}", error.exit_status, ranks)
    except (KeyboardInterrupt, Exception) as error:
        if _began_with_ctrl_c(error):
            _leave(f"{wanted_traceback(error)}interrupted" if ranks.local_rank == 0 else "", 128 + signal.SIGINT, ranks)
        if isinstance(error, BrokenPipeError) and _has_no_reader(sys.stdout):  # as when `head` has had enough
            _leave("", 128 + signal.SIGPIPE, ranks)
        reason = masked_text(str(error)).strip().partition("\n")[0]
        opening = f"{wanted_traceback(error)}error: rank {ranks.rank}"
        if _is_out_of_memory(error):
            _leave(f"{opening} ran out of memory: {reason}\n{MEMORY_HINT}", 1, ranks)
        if ranks.size == 1:
            sys.excepthook = lambda _kind, crash, _frames: sys.stderr.write(_traceback_of(crash))
            raise
        if _is_lost_peer(error):
            _leave(f"{opening} lost a rank that died, or froze for job.timeout_seconds: {reason}", 1, ranks)
        _leave(f"rank {ranks.rank} crashed:\n{_traceback_of(error)}", 1, ranks)
    finally:
        _flush(sys.stdout)
    if ranks.size > 1:
        for number in signals_to_pass_on():  # the work is saved, and a late signal should not make it look failed
            signal.signal(number, signal.SIG_IGN)


def wanted_traceback(error: BaseException) -> str:
    """With TORCHTRAIN_TRACEBACK=1, where an explained error came from, and the causes that `from None` hides."""
    if os.environ.get("TORCHTRAIN_TRACEBACK", "") in ("", "0"):
        return ""
    link: BaseException | None = error
    while link is not None:
        link.__suppress_context__, link = False, link.__context__
    return _traceback_of(error)


def _traceback_of(error: BaseException) -> str:
    return printable(masked_text("".join(traceback.format_exception(error))))


def signals_to_pass_on() -> list[signal.Signals]:
    """The stop signals, and a hang-up unless that is ignored, as under nohup."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [*STOP_SIGNALS, *hang_up]


def killed_message(rank: int, number: int) -> str:
    """For a rank that a signal killed, and that so could not say why it ended."""
    name = {known.value: known.name for known in signal.Signals}.get(number, f"signal {number}")
    message = f"error: rank {rank} was killed by {name}."
    if number == signal.SIGKILL:
        message += f" If nobody sent that, the machine ran out of memory.\n{MEMORY_HINT}"
    return message


def discard_output(stream: IO[str]) -> None:
    """For a stream that nobody reads any more. Python's flush at exit would fail on it too."""
    with suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def _fill_closed_streams() -> None:
    """After `>&-` the next file to be opened would become the standard output, and get the log."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            nowhere = open(os.devnull, mode)  # noqa: SIM115
            setattr(sys, name, nowhere)
            os.set_inheritable(nowhere.fileno(), True)


def _flush(stream: IO[str]) -> None:
    with suppress(OSError, ValueError):
        try:
            stream.flush()
        except BrokenPipeError:
            discard_output(stream)


def _has_no_reader(stream: IO[str]) -> bool:
    with suppress(OSError):
        poll = select.poll()
        poll.register(stream.fileno(), select.POLLERR | select.POLLHUP)
        return bool(poll.poll(0))
    return False


def _began_with_ctrl_c(error: BaseException | None) -> bool:
    """A library that is interrupted while it is imported may raise an error of its own."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _began_with_ctrl_c(error.__context__))


def _is_out_of_memory(error: BaseException) -> bool:
    """By text: torch.OutOfMemoryError is only a GPU allocator's, and the driver and the CPU's raise other types."""
    return isinstance(error, RuntimeError) and any(x in str(error) for x in ("out of memory", "DefaultCPUAllocator"))


def _is_lost_peer(error: BaseException) -> bool:
    """gloo raises plain RuntimeErrors, which only their text tells from others."""
    return isinstance(error, RuntimeError) and "gloo/transport" in str(error)


def _leave(message: str, status: int, ranks: Ranks) -> NoReturn:
    _flush(sys.stdout)
    with suppress(OSError):
        sys.stderr.write(message and f"{message}\n")
        sys.stderr.flush()
    if ranks.size > 1:
        os._exit(status)  # an orderly exit would wait for threads that wait for other ranks
    raise SystemExit(status)


def _die_with_launcher(launcher: int) -> None:
    """torchrun's workers outlive a `kill -9` of it, and would keep their GPUs and the dump folder's lock."""
    while os.getppid() == launcher:
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def term_as_interrupt() -> Iterator[None]:
    """SIGTERM acts as Ctrl-C, so that a command which is cancelled removes its scratch files."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
