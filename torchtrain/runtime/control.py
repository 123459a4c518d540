"""The ranks' shared decision to save or stop. A signal, or a clock, reaches each rank at a different step."""

import gc
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torchtrain.config.saving import CheckpointSection
from torchtrain.runtime.peers import Peers
from torchtrain.runtime.program import signals_to_pass_on

logger = logging.getLogger(__name__)

# A vote goes round a ring of all ranks. Above this size that would slow each step, so it is read a step later.
_RANKS_TO_WAIT_FOR = 8


class Decision(NamedTuple):
    save: bool
    stop: bool


class Control:
    def __init__(self, config: CheckpointSection, last_step: int, peers: Peers) -> None:
        self.config, self.last_step, self.peers = config, last_step, peers
        self.lag = int(peers.size > _RANKS_TO_WAIT_FOR)
        self._answer: Callable[[], list[bool]] = lambda: [False] * 3  # to the last step's vote
        self._signalled = self._stopping = False
        self._last_save = time.monotonic()

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        """Take over the stop signals, and garbage collection, whose pause on any one rank would hold up all."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.signal(number, self._note) for number in signals_to_pass_on() if in_main_thread}
        collecting = gc.isenabled()
        gc.disable()
        self._last_save = time.monotonic()
        try:
            yield
        finally:
            if collecting:
                gc.enable()
            for number, handler in handlers.items():
                # A stop signal often comes twice, and the second must not kill a rank that is leaving in good order.
                if not (self._signalled and self.peers.size > 1):
                    signal.signal(number, handler)

    def stop_requested(self, failing: bool = False) -> bool:
        """Whether any rank has had a signal, or is `failing`. All ranks must ask at the same point."""
        self._stopping |= self.peers.any(self._signalled or failing)[0]
        return self._stopping

    def agree(self, step: int, *, failing: bool = False) -> Decision:
        """The same answer on every rank. `failing` says that this rank has an error to raise, so all must stop.

        A signal, a failure and the clock take effect `lag` steps later.
        """
        if not self.lag:
            self._vote(failing)
        signalled, failed, is_time = self._answer()
        if is_time:
            self._last_save = time.monotonic()
        if signalled and step < self.last_step:
            logger.info(f"got a signal: stopping after step {step}")
        stop = signalled or failed or self._stopping or step == self.last_step
        if self.lag and not stop:
            self._vote(failing)
        is_interval = self.config.interval_type == "steps" and step % self.config.interval == 0
        is_milestone = self.config.keep_every > 0 and step % self.config.keep_every == 0
        if step % 50 == 0:
            gc.collect(2 if step % 1000 == 0 else 1)
        return Decision(save=self.config.enable and (is_time or is_interval or is_milestone or stop), stop=stop)

    def _vote(self, failing: bool) -> None:
        is_time = self.config.interval_type == "seconds" and time.monotonic() - self._last_save >= self.config.interval
        self._answer = self.peers.ask_any(self._signalled, failing, is_time)

    def _note(self, *_: Any) -> None:
        self._signalled = True
