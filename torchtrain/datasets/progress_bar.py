"""Progress through some bytes: a bar on a terminal, and else a log line now and then. Short work shows neither."""

import logging
import sys
import time
from contextlib import suppress

logger = logging.getLogger(__name__)

BAR_AFTER_SECONDS = 1.0
LOG_EVERY_SECONDS = 15.0


class ProgressBar:
    def __init__(self, title: str, total: int, rank: int) -> None:
        self._title, self._total = title, max(total, 1)
        self._finished = self._done = 0.0
        self._logged = time.monotonic()
        self._bar = None
        if rank == 0 and sys.stderr is not None and sys.stderr.isatty():
            with suppress(ImportError):
                from tqdm import tqdm

                self._bar = tqdm(desc=title, total=total, unit="B", unit_scale=True, delay=BAR_AFTER_SECONDS)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, n_bytes: float) -> None:
        """Count a finished piece of work."""
        self._finished += n_bytes
        self.reach(0)

    def reach(self, n_bytes: float) -> None:
        """Say how far the current piece has come. The bar never goes back, though a piece may be read twice."""
        self._done = min(max(self._done, self._finished + n_bytes), self._total)
        now = time.monotonic()
        if self._bar is not None:
            self._bar.update(int(self._done) - self._bar.n)
        elif now - self._logged >= LOG_EVERY_SECONDS:
            self._logged = now
            logger.info("%s: %.0f%% of %s MB", self._title, 100 * self._done / self._total, f"{self._total / 1e6:,.0f}")
