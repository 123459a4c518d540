"""Profiler traces, one file for each rank."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from torchtrain.config.schema import ProfilingSection
from torchtrain.runtime.peers import Peers

logger = logging.getLogger(__name__)


@contextmanager
def maybe_profile(step: int, config: ProfilingSection, dump_folder: Path, peers: Peers) -> Iterator[None]:
    """Trace the block if `step` is due."""
    if not config.enable or step % config.interval:
        yield
        return
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it would announce each start and stop, on every rank
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        yield
    folder = dump_folder / config.folder / f"iteration_{step}"
    with peers.together(f"write a trace to {folder}", patient=True):
        folder.mkdir(parents=True, exist_ok=True)  # on every rank, since nodes may share no disk
        profile.export_chrome_trace(str(folder / f"rank{peers.rank}_trace.json"))
    logger.info(f"wrote each rank's trace to {folder}")
