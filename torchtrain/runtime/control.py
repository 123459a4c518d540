"""The ranks' shared decision to save or stop. A signal, or a clock, reaches each rank at a different step."""

import gc
import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torchtrain.config.saving import CheckpointSection
from torchtrain.runtime.peers import Peers
from torchtrain.runtime.program import STOP_SIGNALS

logger = logging.getLogger(__name__)


class Decision(NamedTuple):
    save: bool
    stop: bool


class Control:
    def __init__(self, config: CheckpointSection, last_step: int, peers: Peers) -> None:
        self.config, self.last_step, self.peers = config, last_step, peers
        self._signalled = False
        self._last_save = time.monotonic()

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        """Take over the stop signals, and garbage collection, whose pause on any one rank would hold up all."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.signal(number, self._note) for number in STOP_SIGNALS if in_main_thread}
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
        return self.peers.any(self._signalled or failing)[0]

    def agree(self, step: int, *, failing: bool = False) -> Decision:
        """The same answer on every rank. `failing` says that this rank has an error to raise, so all must stop."""
        if self.config.interval_type == "steps":
            due = step % self.config.interval == 0
        else:
            due = time.monotonic() - self._last_save >= self.config.interval
        signalled, failing, due = self.peers.any(self._signalled, failing, due)
        if signalled and step < self.last_step:
            logger.info(f"got a signal: stopping after step {step}")
        if due:
            self._last_save = time.monotonic()
        if step % 50 == 0:
            gc.collect(2 if step % 1000 == 0 else 1)
        stop = signalled or failing or step == self.last_step
        return Decision(save=self.config.enable and (due or stop), stop=stop)

    def _note(self, *_: Any) -> None:
        self._signalled = True
