"""What decides a step's memory and traffic."""

from dataclasses import dataclass, replace
from typing import Self

from torchtrain.config import JobConfig
from torchtrain.config.degrees import share
from torchtrain.config.flavors import LlamaConfig
from torchtrain.config.schema import ActivationCheckpoint


@dataclass(frozen=True, kw_only=True)
class Job:
    shape: LlamaConfig
    seq_len: int
    batch_size: int
    micro_batch_size: int  # the limit; `rows` is what a rank takes
    dp: int
    tp: int
    replicas: int
    activation_checkpoint: ActivationCheckpoint
    reshard: bool
    itemsize: int  # bytes of a number in the computation
    mask_documents: bool
    device: str

    @classmethod
    def of(cls, config: JobConfig, shape: LlamaConfig, n_ranks: int, device: str = "cuda") -> Self:
        """The config as it stands. Its degrees need not fit `n_ranks`."""
        training, degrees = config.training, config.parallelism
        dp = share(n_ranks, degrees.tensor_parallel_degree)
        batch_size = training.sequences_a_step(dp)
        return cls(
            shape=shape,
            seq_len=training.seq_len,
            batch_size=batch_size,
            micro_batch_size=training.micro_batch_size or batch_size,
            dp=dp,
            tp=degrees.tensor_parallel_degree,
            replicas=degrees.data_parallel_replicate_degree,
            activation_checkpoint=training.activation_checkpoint,
            reshard=degrees.reshard_after_forward,
            itemsize=4 if training.precision == "float32" else 2,
            mask_documents=config.data.mask_documents,
            device=device,
        )

    @property
    def shards(self) -> int:
        """The dp ranks that share one copy of the model."""
        return self.dp // self.replicas

    @property
    def n_micro_batches(self) -> int:
        return share(share(self.batch_size, self.dp), self.micro_batch_size)

    @property
    def rows(self) -> int:
        """Of each micro-batch, on every rank: one that is short of rows pads."""
        return share(share(self.batch_size, self.dp), self.n_micro_batches)

    def shortened(self, n_micro_batches: int) -> Self:
        """The same micro-batches, but at most this many."""
        n_rows = min(self.n_micro_batches, n_micro_batches) * self.rows
        return replace(self, batch_size=n_rows * self.dp, micro_batch_size=self.rows)
