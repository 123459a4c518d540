"""The (dp, tp) mesh, and what puts a model on it."""

from torchtrain.parallelisms.activation_checkpoint import apply_activation_checkpointing
from torchtrain.parallelisms.context import apply_context_parallel, count_targets
from torchtrain.parallelisms.fsdp import apply_fsdp
from torchtrain.parallelisms.mesh import ParallelDims, data_rank_and_size
from torchtrain.parallelisms.parallelize import parallelize_llama
from torchtrain.parallelisms.reductions import clip_grad_norm_, dist_max, dist_mean, dist_sum
from torchtrain.parallelisms.tensor_parallel import apply_tensor_parallel
from torchtrain.placement import gathered

__all__ = [
    "ParallelDims",
    "apply_activation_checkpointing",
    "apply_context_parallel",
    "apply_fsdp",
    "apply_tensor_parallel",
    "clip_grad_norm_",
    "count_targets",
    "data_rank_and_size",
    "dist_max",
    "dist_mean",
    "dist_sum",
    "gathered",
    "parallelize_llama",
]
