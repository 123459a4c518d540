"""The console log."""

import logging
import os
import sys

from torchtrain.runtime.environment import Ranks, log_ranks


def set_up_logging() -> None:
    """Print on the ranks in LOG_RANK, and only errors on the others. A program's own handlers are left in charge."""
    rank, shown = Ranks.from_environment().rank, log_ranks()
    logger = logging.getLogger("torchtrain")
    logger.setLevel(logging.INFO if rank in shown else logging.ERROR)
    if not logger.hasHandlers():
        handler = logging.StreamHandler(sys.stdout)
        prefix = "" if shown == [0] and rank == 0 else f"[rank{rank}] "
        handler.setFormatter(logging.Formatter(f"{prefix}%(asctime)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
        logger.propagate = False  # or each line would show twice once some library configures the root logger


def use_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and "SLURM_JOB_ID" not in os.environ
