"""How the parallel degrees fit a number of ranks. The launcher checks this before it starts any."""

from torchtrain.errors import UserError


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
        divisors = ", ".join(str(n) for n in range(1, min(dp, 4096) + 1) if dp % n == 0)
        raise UserError(
            f"parallelism.data_parallel_replicate_degree = {replicas} does not divide dp, which is {dp} and counts "
            f"the ranks of all replicas. Use one of {divisors}."
        )
