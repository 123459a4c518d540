"""One way to lay a job out on its ranks."""

from dataclasses import dataclass, replace
from typing import Self

from torchtrain.commands.plan.own_workload import OwnWorkload
from torchtrain.commands.plan.workload import Workload
from torchtrain.config import JobConfig
from torchtrain.config.degrees import ceil_div, check_experts
from torchtrain.config.schema import ActivationCheckpoint
from torchtrain.config.stages import largest_stage
from torchtrain.parallelisms.expert_parallel import refuse_unused_degree
from torchtrain.startup.own_model import BuildModel


@dataclass(frozen=True, kw_only=True)
class Candidate:
    workload: Workload
    batch_size: int
    first_batch_size: int  # before any stage changes it
    dp: int
    tp: int
    cp: int
    ep: int
    replicas: int
    activation_checkpoint: ActivationCheckpoint
    rows: int  # the sequences in each micro-batch, on every rank: one that is short of them pads

    @classmethod
    def of(cls, config: JobConfig, n_ranks: int, device: str = "cuda", build: BuildModel | None = None) -> Self:
        """The config's largest stage, with replicas, cp and ep lowered as in training. Training may refuse its mesh."""
        tp = config.parallelism.tensor_parallel_degree
        dp = ceil_div(n_ranks, tp)
        degrees, _ = config.parallelism.replace({"data_parallel_degree": -1}).fitted(dp * tp)
        cp = degrees.context_parallel_degree
        stage = largest_stage(config, dp // cp)
        if stage.training.precision == "auto":
            stage = stage.replace({"training.precision": "bfloat16"})
        batch_size = stage.training.sequences_a_step(dp // cp)
        return cls(
            workload=OwnWorkload(stage, device, build) if build else Workload(stage, device),
            batch_size=batch_size,
            first_batch_size=config.training.sequences_a_step(dp // cp),
            dp=dp,
            tp=tp,
            cp=cp,
            ep=degrees.expert_parallel_degree,
            replicas=degrees.data_parallel_replicate_degree,
            activation_checkpoint=stage.training.activation_checkpoint,
            rows=1,
        ).with_micro_batch(stage.training.micro_batch_size or batch_size)

    @property
    def shards(self) -> int:
        """The dp ranks that share one copy of the model."""
        return self.dp // self.replicas

    @property
    def expert_shards(self) -> int:
        """The ranks that share one copy of an expert."""
        return self.shards * self.tp // self.ep

    @property
    def positions(self) -> int:
        """Of each sequence, on a rank."""
        return ceil_div(self.workload.seq_len, self.cp)

    @property
    def tokens(self) -> int:
        """Of a micro-batch, on a rank."""
        return self.rows * self.positions

    @property
    def own_sequences(self) -> int:
        return ceil_div(self.batch_size, self.dp // self.cp)

    @property
    def n_micro_batches(self) -> int:
        return ceil_div(self.own_sequences, self.rows)

    @property
    def can_be_built(self) -> bool:
        """ep must divide a replica. A user's function may refuse replicas, or a mode of checkpointing."""
        if self.shards * self.tp % self.ep:
            return False
        return not (isinstance(self.workload, OwnWorkload) and self.workload.refusal(self.as_config(), self.dp))

    def with_micro_batch(self, limit: int) -> Self:
        """The fewest micro-batches within this limit, made equal as in training."""
        return replace(self, rows=ceil_div(self.own_sequences, ceil_div(self.own_sequences, limit)))

    def with_batch(self, n_micro_batches: int, rows: int) -> Self:
        return replace(self, batch_size=n_micro_batches * rows * self.dp // self.cp, rows=rows)

    def as_config(self) -> JobConfig:
        return self.workload.config.replace(
            {
                "training.activation_checkpoint": self.activation_checkpoint,
                "training.global_batch_size": self.batch_size,
                "training.micro_batch_size": self.rows,
                "parallelism.data_parallel_degree": -1,
                "parallelism.data_parallel_replicate_degree": self.replicas,
                "parallelism.tensor_parallel_degree": self.tp,
                "parallelism.context_parallel_degree": self.cp,
                "parallelism.expert_parallel_degree": self.ep,
            }
        )

    def check_mesh(self, n_ranks: int) -> None:
        """Raises what training would."""
        self.workload.config.parallelism.fitted(n_ranks)
        self.workload.check_mesh(self.dp, self.tp, self.cp)
        check_experts(self.ep, self.shards * self.tp, self.workload.n_experts)
        if not (self.workload.n_experts or self.workload.frozen):
            refuse_unused_degree(self.ep)
