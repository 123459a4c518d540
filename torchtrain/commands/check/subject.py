"""What the parts of the check work with: the ranks, the user's config, and a scratch folder with a little data."""

import io
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchtrain.commands.check.process_pool import ProcessPool
from torchtrain.config import JobConfig, load_config
from torchtrain.datasets.tokenizer.raw_bytes import BYTES_MODEL, ByteTokenizer
from torchtrain.errors import UserError
from torchtrain.files import replace_bytes
from torchtrain.launch.script import Script
from torchtrain.runtime.device import set_up_device
from torchtrain.runtime.environment import Ranks
from torchtrain.runtime.peers import Peers, join_job

Keys = dict[str, Any]
_N_TOKENS = 2**21
_PATIENCE_SECONDS = 1e6  # the part's own limit ends a wait, and says where each rank was


@dataclass
class Subject:
    pool: ProcessPool
    scratch: Path  # beside the dump folder, so on the disk that a run would use
    config: JobConfig
    has_config: bool  # whether the user has named a job, and not only a device or a folder
    gpus: int | None  # of the larger job that the config is for
    script: Script  # the user's own model, objective and optimizers, if any
    known: dict[str, Any] = field(default_factory=dict)  # what earlier parts have found

    def keys(self, more: Keys) -> Keys:
        """For a new run on the scratch data."""
        name = self.known["runs"] = self.known.get("runs", 0) + 1
        keys = {
            "job.dump_folder": str(self.scratch / f"run-{name}"),
            "job.device": self.pool.device,
            "job.timeout_seconds": _PATIENCE_SECONDS,
            "tokenizer.path": str(self.scratch / "tokenizer.model"),
            "data.dataset": str(self.scratch / "tokens.npy"),
            "data.cache_folder": str(self.scratch / "cache"),
            "checkpoint.enable": False,
        }
        return keys | more

    def new_run(self, more: Keys) -> JobConfig:
        return load_config(overrides=self.keys(more))


@contextmanager
def scratch_folder(config: JobConfig, pool: ProcessPool) -> Iterator[Path]:
    """One path on all nodes. A node that does not see rank 0's files there writes its own."""
    folder = config.checkpoint_folder
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.is_dir())
    scratch = pool.gather(existing / f".torchtrain-check-{uuid.uuid4().hex[:8]}")[0]
    try:
        for is_my_turn in (pool.own.rank == 0, pool.own.rank > 0 and pool.own.local_rank == 0):
            if is_my_turn and not (scratch / "tokens.npy").exists():
                write_data(scratch)
            pool.gather(None)
        yield scratch
    finally:
        if pool.own.local_rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def write_data(scratch: Path) -> None:
    """Random ids, the low ones commoner so that there is something to learn, in documents of about 200."""
    tokenizer, random = ByteTokenizer({}, {}), np.random.RandomState(0)
    ids = np.where(random.rand(_N_TOKENS) < 0.005, tokenizer.eos_id or 0, random.zipf(1.3, _N_TOKENS) % 256)
    np.save(array := io.BytesIO(), ids.astype(np.uint16))
    try:
        replace_bytes(scratch / "tokenizer.model", BYTES_MODEL)
        replace_bytes(scratch / "tokens.npy", array.getvalue())
    except OSError as error:
        raise UserError(f"cannot write to {scratch.parent}: {error.strerror}. Set --job.dump_folder.") from None


def own_device(kind: str) -> torch.device:
    return set_up_device(kind, Ranks.from_environment())


@contextmanager
def joined(kind: str) -> Iterator[tuple[torch.device, Peers]]:
    """As a training run connects to its other ranks."""
    device = own_device(kind)
    with join_job(device, Ranks.from_environment(), _PATIENCE_SECONDS) as peers:
        yield device, peers
