"""What a launcher and the machine tell a process. No torch is needed to read it."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from torchtrain.errors import UserError


@dataclass(frozen=True)
class Ranks:
    """This process's place in the job, and on its machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> Self:
        if not launched():
            return cls()
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), local_rank, local_size)


def launched() -> bool:
    """Whether torchrun, or something with its interface, started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def has_gpu_files() -> bool:
    """Whether this machine has GPUs, usable or not."""
    return any(Path("/dev").glob("nvidia[0-9]*")) or has_amd_gpu()


def has_amd_gpu(root: Path = Path("/")) -> bool:
    """One that this process may open. The few units of a laptop processor's graphics do not count."""
    if not (root / "dev/kfd").exists():
        return False
    for node in (root / "sys/class/kfd/kfd/topology/nodes").glob("*/properties"):
        with suppress(OSError):  # a container may not read those of the GPUs that it was not given
            units = re.search(r"^simd_count (\d+)", node.read_text(), re.MULTILINE)
            if units and int(units[1]) >= 64:
                return True
    return False


def free_memory(root: Path = Path("/")) -> int:
    """In bytes, within the limits of the control groups by which Slurm and containers give out memory."""
    free = [psutil.virtual_memory().available]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            limit, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
            for group in (Path(path), *Path(path).parents):
                folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
                with suppress(OSError, ValueError):  # no such file, or no limit
                    statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    free.append(int((folder / limit).read_text()) - int(statistics.get(used, 0)))
    return min(free)


def log_ranks() -> list[int]:
    """The ranks that print their log, from LOG_RANK."""
    text = os.environ.get("LOG_RANK") or "0"
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise UserError(f"LOG_RANK={text} should be ranks with commas between them, such as 0,1.") from None
