"""What a whole run needs beside its GPUs: disk for tokens and checkpoints, and host memory for a save."""

from torchtrain.commands.plan.layout import Job
from torchtrain.commands.plan.trace import outline
from torchtrain.config import JobConfig
from torchtrain.config.degrees import share


def saved_bytes(job: Job) -> int:
    """One checkpoint: the weights that train, and their optimizer's state."""
    return outline(job.unsharded).saved_bytes


def staged_bytes(job: Job) -> int:
    """A rank's copy of its shards in host memory, while they are written."""
    return share(saved_bytes(job), job.shards * job.tp)


def checkpoints_on_disk(config: JobConfig) -> int:
    """The most at one time. An old one goes only when the new one is whole."""
    return config.checkpoint.keep_latest_k + 1
