"""What decides a step's memory and traffic."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from torchtrain.config import JobConfig
from torchtrain.config.degrees import share
from torchtrain.config.model import LlamaConfig
from torchtrain.config.schema import ActivationCheckpoint, Precision

# No trace depends on these, or it takes them from the job's own fields.
_LAYOUT: Any = {"parallelism": True, "training": {"global_batch_size", "micro_batch_size", "activation_checkpoint"}}


@dataclass(frozen=True, kw_only=True)
class Job:
    config: JobConfig = field(compare=False)
    settings: str  # the config without its layout, as text, so that jobs can be the keys of a cache
    shape: LlamaConfig = field(hash=False)
    seq_len: int
    batch_size: int
    micro_batch_size: int  # the limit; `rows` is what a rank takes
    dp: int
    tp: int
    replicas: int
    activation_checkpoint: ActivationCheckpoint
    reshard: bool
    precision: Precision
    device: str

    @classmethod
    def of(cls, config: JobConfig, shape: LlamaConfig, n_ranks: int, device: str = "cuda") -> Self:
        """The config as it stands. Its degrees need not fit `n_ranks`."""
        training, degrees = config.training, config.parallelism
        dp = share(n_ranks, degrees.tensor_parallel_degree)
        batch_size = training.sequences_a_step(dp)
        return cls(
            config=config,
            settings=config.model_dump_json(exclude=_LAYOUT),
            shape=shape,
            seq_len=training.seq_len,
            batch_size=batch_size,
            micro_batch_size=training.micro_batch_size or batch_size,
            dp=dp,
            tp=degrees.tensor_parallel_degree,
            replicas=degrees.data_parallel_replicate_degree,
            activation_checkpoint=training.activation_checkpoint,
            reshard=degrees.reshard_after_forward,
            precision="bfloat16" if training.precision == "auto" else training.precision,
            device=device,
        )

    @property
    def shards(self) -> int:
        """The dp ranks that share one copy of the model."""
        return self.dp // self.replicas

    @property
    def reshards(self) -> bool:
        return self.reshard and self.shards > 1

    @property
    def itemsize(self) -> int:
        return 4 if self.precision == "float32" else 2

    @property
    def unsharded(self) -> Self:
        """What all layouts of this job have in common."""
        return replace(self, dp=1, tp=1, replicas=1, batch_size=1, micro_batch_size=1, activation_checkpoint="none")

    @property
    def n_micro_batches(self) -> int:
        return share(share(self.batch_size, self.dp), self.micro_batch_size)

    @property
    def rows(self) -> int:
        """Of each micro-batch, on every rank: one that is short of rows pads."""
        return share(share(self.batch_size, self.dp), self.n_micro_batches)

    def as_config(self) -> JobConfig:
        config = self.config.model_copy(deep=True)
        training, degrees = config.training, config.parallelism
        training.precision, training.activation_checkpoint = self.precision, self.activation_checkpoint
        training.global_batch_size, training.micro_batch_size = self.batch_size, self.rows
        degrees.data_parallel_degree, degrees.data_parallel_replicate_degree = -1, self.replicas
        degrees.tensor_parallel_degree = self.tp
        return config

    def with_batch(self, n_micro_batches: int, rows: int) -> Self:
        return replace(self, batch_size=n_micro_batches * rows * self.dp, micro_batch_size=rows)
