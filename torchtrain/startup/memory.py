"""A micro-batch size and activation checkpointing that fit the device, where a fine-tuning run leaves them unset.

The estimate is a formula that errs on the high side. `plan` is exact, but simulates steps, which takes too long here.
"""

import json
import logging
from typing import Any

import torch

from torchtrain.config import JobConfig
from torchtrain.config.any_shape import Shape, TransformersShape
from torchtrain.config.defaults import MEMORY_KEYS, open_keys, where_open
from torchtrain.config.degrees import ceil_div
from torchtrain.config.schema import ActivationCheckpoint
from torchtrain.config.stages import full_stages
from torchtrain.metrics.hardware import GIB
from torchtrain.models import LanguageModel, LlamaConfig, new_model
from torchtrain.models.experts import stacked_parameters
from torchtrain.models.loss import CHUNK_TOKENS
from torchtrain.models.nf4 import parameter_counts
from torchtrain.pretrained.model_source import open_source
from torchtrain.runtime.device import compute_dtype
from torchtrain.runtime.environment import Ranks, free_memory
from torchtrain.runtime.peers import Peers
from torchtrain.startup.build import adapt

logger = logging.getLogger(__name__)

_USABLE = 0.9  # the rest is for NCCL's buffers and the allocator's gaps
_MOST_CPU_TOKENS = 4096  # a larger micro-batch is no faster there


class MemoryEstimate:
    """A rank's bytes at the peak of a step."""

    def __init__(self, config: JobConfig, shape: Shape, dp: int, device_type: str) -> None:
        degrees, model = config.parallelism, adapt(new_model(shape), config, device_type)
        self._shape, self._tp = shape, degrees.tensor_parallel_degree
        self._n_layers = len(model.layers)
        if isinstance(shape, TransformersShape):  # whose activations are whole on each tp rank, for all that is known
            self._block = self._tp * model.block_activations(config.training.seq_len)  # type: ignore[operator]
            self._selective = self._block // 2
        else:
            self._block, self._selective = _block_activations(shape)
        self._itemsize = itemsize = compute_dtype(config.training.precision, device_type).itemsize
        shards = dp // degrees.data_parallel_replicate_degree

        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        state = sum(p.nbytes for p in model.parameters()) + 12 * trained  # with a gradient and two moments
        if device_type == "cpu" and config.checkpoint.enable and config.checkpoint.async_save:
            state += 12 * trained  # the copy that is being saved
        counts = parameter_counts(model)
        for p in stacked_parameters(model):  # ep splits these, where tp splits the rest
            counts[p] = counts[p] * self._tp // degrees.expert_parallel_degree
        block = max(sum(counts[p] for p in layer.parameters()) for layer in model.layers)
        head = model.output.weight
        # Weights in the compute type: all that train without FSDP, else those that it has gathered.
        if dp == 1:
            in_use = trained * itemsize if itemsize < 4 else 0
        elif degrees.reshard_after_forward:
            in_use = (2 * head.numel() + 2 * block) * itemsize
        else:
            in_use = model.n_parameters * itemsize
        # Whole float32 gradients on their way to the shards, and the loss's chunk of logits with its gradient.
        in_use += 8 * max(block, head.numel() if head.requires_grad else 0)
        in_use += 8 * CHUNK_TOKENS[device_type] * len(head)
        self._fixed = (state // shards + in_use) // self._tp

    def peak(self, tokens: int, mode: ActivationCheckpoint) -> int:
        """With a micro-batch of so many `tokens` on each dp rank."""
        shape, block = self._shape, self._block
        kept = {"none": block, "selective": self._selective, "full": shape.dim}[mode]
        # On top of what all blocks keep, one is recomputed and has gradients. Its input is whole on each tp rank.
        elements = (self._n_layers * kept + 2 * block) // self._tp + 4 * shape.dim
        return self._fixed + tokens * elements * self._itemsize


def _block_activations(shape: LlamaConfig) -> tuple[int, int]:
    """The numbers that a block keeps for each token: with no checkpointing, and with selective."""
    mixer = mixed = (shape.n_heads + shape.kv_heads) * shape.dim_per_head
    if shape.is_hybrid:
        keys, values = shape.delta_key_heads * shape.delta_key_dim, shape.delta_value_heads * shape.delta_value_dim
        mixer, mixed = max(mixer, 2 * keys + values), max(mixed, values)
    hidden = shape.hidden_dim
    if shape.n_experts:  # each of a token's experts also gets a copy of it
        routed = shape.experts_per_token * (shape.expert_dim + shape.dim // 2)
        hidden = max(routed + shape.shared_expert_dim + shape.n_experts, hidden if shape.dense_layers else 0)
    return 6 * shape.dim + 4 * mixer + 4 * hidden, 3 * shape.dim + 2 * mixed


def fit_memory(
    config: JobConfig, shape: Shape, dp: int, device: torch.device, peers: Peers, teacher: Shape | None = None
) -> JobConfig:
    """All ranks call this, and get the same values. `config` has its batch size. `teacher` spares opening it."""
    unset = set(MEMORY_KEYS).intersection(open_keys(config))
    if not unset:
        return config
    room = _USABLE * min(peers.gather(_free_bytes(device)))
    if name := config.objective.teacher:  # which is loaded later. DPO's reference is freed before the first step
        room -= _frozen_bytes(new_model(teacher or open_source(name, peers).shape), config, dp, device.type)
    estimate, training = MemoryEstimate(config, shape, dp, device.type), config.training
    cp = config.parallelism.context_parallel_degree
    stages = full_stages(config, training.sequences_a_step(dp // cp))
    positions = ceil_div(max(stage.seq_len for stage in stages), cp)
    rows = ceil_div(max(stage.global_batch_size for stage in stages), dp // cp)
    if "training.micro_batch_size" in unset:
        fewest = 1
        if device.type == "cpu":
            rows = min(rows, ceil_div(_MOST_CPU_TOKENS, positions))
    else:
        fewest = rows = min(rows, training.micro_batch_size or rows)

    mode = training.activation_checkpoint
    if "training.activation_checkpoint" in unset:  # accumulating is cheaper than recomputing
        modes: list[ActivationCheckpoint] = ["none", "selective"]
        mode = next((each for each in modes if estimate.peak(fewest * positions, each) <= room), "full")
    while rows > fewest and estimate.peak(rows * positions, mode) > room:
        rows = ceil_div(rows, 2)

    chosen: dict[str, Any] = {"training.micro_batch_size": rows, "training.activation_checkpoint": mode}
    chosen, peak = where_open(config, chosen), estimate.peak(rows * positions, mode)
    values = ", ".join(f"{key} = {json.dumps(value)}" for key, value in chosen.items())
    logger.info(f"chosen for a rank's {room / GIB:.1f} GiB of memory: {values}")
    if peak > room:
        fix = 'set lora.base_precision = "nf4", ' if config.lora.rank else "set lora.rank = 16, "
        logger.warning(
            f"a step may need up to {peak / GIB:.1f} GiB on each rank. If it runs out of memory, "
            f"{'' if config.lora.is_nf4 else fix}lower training.seq_len or use more GPUs"
        )
    return config.replace(chosen)


def _frozen_bytes(model: LanguageModel, config: JobConfig, dp: int, device_type: str) -> int:
    """A rank's shards of a teacher or a reference, and its head, which stays gathered."""
    degrees, itemsize = config.parallelism, compute_dtype(config.training.precision, device_type).itemsize
    values = model.n_parameters * degrees.data_parallel_replicate_degree // dp + model.output.weight.numel()
    return values * itemsize // degrees.tensor_parallel_degree


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":  # what torch holds but does not use is free too, as after an earlier run in this process
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return free_memory() // Ranks.from_environment().local_size
