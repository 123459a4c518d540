"""The `[parallelism]` section, and how its degrees fit the ranks and the model. A launcher checks this first."""

import math
from typing import Self

from pydantic import (
    Field,
    PositiveInt,
    field_validator,
    model_validator,
)

from torchtrain.config.section import Section
from torchtrain.errors import UserError

_WITHIN_DP = ("data_parallel_replicate_degree", "context_parallel_degree")


class ParallelismSection(Section):
    """The (dp, tp) mesh. It changes speed and memory, not the losses."""

    data_parallel_degree: int = Field(default=-1, description="Ranks that share the batch; -1 is all that tp leaves.")
    data_parallel_replicate_degree: PositiveInt = Field(
        default=1,
        description="Copies of the model among the dp ranks; must divide dp. Each is sharded over a group of "
        "neighbouring ranks, so with one copy a node, weights are gathered only within nodes. Where dp is -1, a "
        "degree that does not divide it is lowered to one that does.",
    )
    context_parallel_degree: PositiveInt = Field(
        default=1,
        description="Neighbouring dp ranks that take the same sequences, each a part of the positions. Must divide dp, "
        "and be at most the attention heads of a tp rank. Where dp is -1, it is lowered to a divisor if need be.",
    )
    tensor_parallel_degree: PositiveInt = Field(
        default=1,
        description="Ranks that split each matrix and each sequence. Must divide the heads, and either divide the KV "
        "heads or be a multiple of them.",
    )
    expert_parallel_degree: PositiveInt = Field(
        default=1,
        description="Neighbouring ranks that divide each layer's experts among them, and send tokens to each other. "
        "Must divide the experts, and the dp x tp ranks of a replica. Where dp is -1, it is lowered if need be.",
    )
    reshard_after_forward: bool = Field(
        default=True, description="Free a block's gathered weights until backward; false trades memory for traffic."
    )

    @field_validator("data_parallel_degree")
    @classmethod
    def _positive_or_rest(cls, degree: int) -> int:
        if degree < 1 and degree != -1:
            raise ValueError("should be at least 1, or -1 for all the ranks that tp leaves")
        return degree

    @model_validator(mode="after")
    def _degrees_fit_dp(self) -> Self:
        if self.data_parallel_degree != -1:
            self.dp_size(self.data_parallel_degree * self.tensor_parallel_degree)
        return self

    def dp_size(self, world_size: int) -> int:
        """The size of the dp axis, if all the degrees fit this many ranks."""
        dp = resolve_dp(self.data_parallel_degree, self.tensor_parallel_degree, world_size)
        check_replicas(self.data_parallel_replicate_degree, dp)
        check_context(self.context_parallel_degree, dp)
        check_experts(self.expert_parallel_degree, self.replica_size(dp))
        return dp

    def replica_size(self, dp: int) -> int:
        """The ranks that hold one copy of the model."""
        return dp // self.data_parallel_replicate_degree * self.tensor_parallel_degree

    def fewest_dp(self) -> int:
        """The smallest dp that all the degrees fit."""
        ep, tp = self.expert_parallel_degree, self.tensor_parallel_degree
        return math.lcm(self.data_parallel_replicate_degree * ep // math.gcd(ep, tp), self.context_parallel_degree)

    def fitted(self, world_size: int) -> tuple[Self, str | None]:
        """The degrees for this many ranks, and a warning if they differ from those asked for.

        Where dp is -1 a job must go on after it loses a node, so a degree that no longer divides dp is lowered.
        """
        dp = resolve_dp(self.data_parallel_degree, self.tensor_parallel_degree, world_size)
        asked = {key: getattr(self, key) for key in _WITHIN_DP if dp % getattr(self, key)}
        fits = {key: max(d for d in divisors(dp) if d < degree) for key, degree in asked.items()}
        warnings = [
            f"parallelism.{key} = {degree} does not divide dp, which is {dp}, so this run uses {fits[key]}"
            for key, degree in asked.items()
        ]
        ep, n_ranks = self.expert_parallel_degree, self.model_copy(update=fits).replica_size(dp)
        if n_ranks % ep:
            fits["expert_parallel_degree"] = lowered = math.gcd(ep, n_ranks)  # which still divides the experts
            warnings.append(
                f"parallelism.expert_parallel_degree = {ep} does not divide a replica's ranks, which are {n_ranks}, "
                f"so this run uses {lowered}"
            )
        return self.model_copy(update=fits), "; ".join(warnings) or None


def resolve_dp(dp: int, tp: int, world_size: int) -> int:
    """The size of the dp axis, where `dp` may be -1."""
    if tp < 1 or world_size < 1 or (dp < 1 and dp != -1):
        raise UserError(f"dp = {dp}, tp = {tp} and world_size = {world_size} must be at least 1, or -1 for dp.")
    ranks = f"{world_size} rank{'s' * (world_size > 1)}"
    if dp == -1 and world_size % tp:
        raise UserError(
            f"parallelism.tensor_parallel_degree = {tp} does not divide the world size, {ranks}. "
            f"Start a multiple of {tp} ranks (NGPU or --nproc), or change the degree."
        )
    if dp != -1 and dp * tp != world_size:
        raise UserError(
            f"parallelism.data_parallel_degree = {dp} x parallelism.tensor_parallel_degree = {tp} is {dp * tp}, but "
            f"the world size is {ranks}. Start {dp * tp} (NGPU or --nproc), or set data_parallel_degree = -1 and a "
            f"tensor_parallel_degree that divides {world_size}."
        )
    return world_size // tp


def check_replicas(replicas: int, dp: int) -> None:
    if replicas < 1 or dp % replicas:
        raise UserError(
            f"parallelism.data_parallel_replicate_degree = {replicas} does not divide dp, which is {dp} and counts "
            f"the ranks of all replicas. Use {list_divisors(dp)}."
        )


def check_context(degree: int, dp: int, n_heads: int | None = None, tp: int = 1, kind: str = "attention") -> None:
    """Each rank needs a query head to attend with. Nothing else need divide: not the heads, and not the sequence."""
    most = dp if n_heads is None else n_heads // tp
    if degree < 1 or dp % degree:
        fault = f"does not divide dp, which is {dp} and counts the ranks that share a sequence too"
    elif degree > most:
        fault = f"is more than the {most} {kind} heads of {'each tp rank' if tp > 1 else 'the model'}"
    else:
        return
    raise UserError(f"parallelism.context_parallel_degree = {degree} {fault}. Use {list_divisors(dp, most)}.")


def check_experts(degree: int, n_ranks: int, n_experts: int = 0) -> None:
    """`n_ranks` are those of one replica."""
    if degree < 1 or n_ranks % degree:
        fault = f"a replica's ranks (dp x tp / replicas), which are {n_ranks}"
    elif n_experts % degree:
        fault = f"the model's {n_experts} experts"
    else:
        return
    choices = list_divisors(math.gcd(n_ranks, n_experts))
    raise UserError(f"parallelism.expert_parallel_degree = {degree} does not divide {fault}. Use {choices}.")


def check_vocabulary(n_rows: int, tp: int) -> None:
    if not splits_vocabulary(n_rows, tp):
        raise UserError(f"a vocabulary of {n_rows} is too small to give each of {tp} tp ranks a part. Use fewer.")


def splits_vocabulary(n_rows: int, tp: int) -> bool:
    return ceil_div(n_rows, tp) * (tp - 1) < n_rows


def ceil_div(size: int, parts: int) -> int:
    """Also the largest part of an uneven split, which is the first rank's."""
    return -(-size // parts)


def divisors(n: int) -> list[int]:
    """In order; all of them, unless `n` is above 2**32."""
    small = [d for d in range(1, min(math.isqrt(n), 2**16) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})


def list_divisors(n: int, most: float = math.inf) -> str:
    """Such as "1, 2, 3 or 6"."""
    *smaller, largest = (str(d) for d in divisors(n) if d <= most)
    return f"{', '.join(smaller)} or {largest}" if smaller else largest
