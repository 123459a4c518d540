"""Activation checkpointing: recompute in backward what forward did not keep."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from torchtrain.config.schema import ActivationCheckpoint

# Small results that are dear to recompute. By name, because not every torch build has every one.
_ALWAYS_KEPT = {
    "aten::_scaled_dot_product_cudnn_attention",
    "aten::_scaled_dot_product_efficient_attention",
    "aten::_scaled_dot_product_flash_attention",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "torch_attn::_varlen_attn",
    "_c10d_functional::reduce_scatter_tensor",
}


def apply_activation_checkpointing(blocks: Iterable[nn.Module], mode: ActivationCheckpoint) -> None:
    """Checkpoint each block, in place. No wrapper is added, so parameters keep their names."""
    if mode not in ("none", "selective", "full"):
        raise ValueError(f'activation_checkpoint = {mode!r} should be "none", "selective" or "full".')
    if mode == "none":
        return
    options: dict[str, Any] = {"use_reentrant": False}
    if mode == "selective":
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _policy)
        # torch.compile warns on every rank that in-place ops would be unsafe here, whether or not there are any.
        logging.getLogger("torch._higher_order_ops.wrap").addFilter(_is_not_the_in_place_warning)
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, **options)


def _policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """Keep attention, reduce-scatters, and the matrix products whose result is no larger than their input."""
    name = op.name()
    keep = name in _ALWAYS_KEPT or (name in ("aten::mm", "aten::addmm") and _narrows(args[-1]))
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


def _narrows(matrix: Tensor) -> bool:
    # By this rank's shard: a row-parallel product is a whole-width partial sum, and its reduce-scatter is kept instead.
    inputs, outputs = getattr(matrix, "_local_tensor", matrix).shape
    return outputs <= inputs


def _is_not_the_in_place_warning(record: logging.LogRecord) -> bool:
    return "Detected that context_fn is passed" not in record.getMessage()
