"""Frozen matrices in 4-bit NormalFloat, as in QLoRA: each block of 64 weights along a row has its codes and one scale.

torchao quantises. Its `NF4Tensor` is not kept, since it quantises the scales again across blocks, and cannot be split
unevenly or by columns. Codes and scales are plain parameters instead, which tp and FSDP shard like any other.
"""

import logging
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from torchtrain.config.degrees import ceil_div
from torchtrain.errors import import_extra
from torchtrain.models.grouped_linear import GroupedLinear
from torchtrain.models.initialisation import Region
from torchtrain.placement import local
from torchtrain.torch_private import own_shard, shard_offsets

Read = Callable[[str, Region], Tensor]  # a region of the unquantised weight that has this name

BLOCK = 64
CODES, SCALES, TABLE = "nf4_codes", "nf4_scales", "nf4_table"  # the tensors that stand in the place of `weight`
_WEIGHTS_AT_ONCE = {"cpu": 1 << 16, "cuda": 1 << 20}  # torchao takes over 100 bytes for each weight that it quantises


def is_nf4(name: str) -> bool:
    return name.rpartition(".")[2] in (CODES, SCALES, TABLE)


class NF4Layer(nn.Module):
    """Goes in front of a layer's own class, whose code then reads a `weight` that exists only while it is used."""

    nf4_codes: Tensor  # [rows, blocks, 32], two weights to a byte. Experts have a dimension before the rows
    nf4_scales: Tensor  # [rows, blocks]
    nf4_table: Tensor  # the two values that each byte stands for
    whole_size: torch.Size
    whole_stride: tuple[int, ...]
    first_block: int  # of those that this tp rank's columns lie in
    own_columns: tuple[int, int]  # their start within those blocks, and their number
    recomputes: bool

    @property
    def weight(self) -> Tensor:
        codes, scales = local(self.nf4_codes), local(self.nf4_scales)
        own = _dequantised(codes, scales, self.nf4_table).narrow(-1, *self.own_columns).contiguous()
        if not isinstance(self.nf4_codes, DTensor):
            return own
        mesh, placements = self.nf4_codes.device_mesh, self.nf4_codes.placements
        return DTensor.from_local(own, mesh, placements, shape=self.whole_size, stride=self.whole_stride)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.recomputes and torch.is_grad_enabled():
            # Backward reads the weight, and would keep every layer's. It dequantises again instead.
            return checkpoint(super().forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
        return super().forward(*args, **kwargs)


def apply_nf4(blocks: Iterable[nn.Module], *, recomputes: bool) -> None:
    """Replace the frozen matrices in `blocks`, after tp has placed them. `load_nf4` gives the values.

    `recomputes` is for blocks that no activation checkpointing surrounds.
    """
    for block in blocks:
        for layer in block.modules():
            if isinstance(layer, nn.Linear | GroupedLinear) and not layer.weight.requires_grad:
                _replace_weight(layer, recomputes)


def _replace_weight(layer: Any, recomputes: bool) -> None:
    weight = layer.weight
    own, first_column = own_shard(weight), shard_offsets(weight)[-1]
    splits_columns = isinstance(weight, DTensor) and weight.placements[0].is_shard(weight.ndim - 1)
    n_parts = weight.device_mesh.size() if splits_columns else 1
    width = ceil_div(weight.size(-1), n_parts)
    # Blocks are those of the whole matrix. One that tp cuts is kept on both sides, and every rank holds equally many.
    n_blocks = ceil_div(width, BLOCK) + (1 if n_parts > 1 and width % BLOCK else 0)
    for name, last, dtype in ((CODES, [BLOCK // 2], torch.uint8), (SCALES, [], weight.dtype)):
        x = own.new_zeros(*own.shape[:-1], n_blocks, *last, dtype=dtype)
        if isinstance(weight, DTensor):
            whole = torch.empty(*weight.shape[:-1], n_parts * n_blocks, *last, device="meta")
            x = DTensor.from_local(x, weight.device_mesh, weight.placements, shape=whole.shape, stride=whole.stride())
        layer.register_parameter(name, nn.Parameter(x, requires_grad=False))
    layer.register_buffer(TABLE, own.new_zeros(256, 2), persistent=False)
    layer.init = getattr(layer, "init", {}) | dict.fromkeys((CODES, SCALES, TABLE), 0.0)
    layer.whole_size, layer.whole_stride, layer.recomputes = weight.shape, weight.stride(), recomputes
    layer.first_block, layer.own_columns = first_column // BLOCK, (first_column % BLOCK, own.size(-1))
    del layer.weight
    layer.__class__ = _nf4_class(layer.__class__)


@cache  # one class for layers that are alike, so that blocks share a compilation
def _nf4_class(layer_class: type) -> type:
    return type(f"NF4{layer_class.__name__}", (NF4Layer, layer_class), {})


def nf4_layers(model: nn.Module) -> dict[str, NF4Layer]:
    """By the names of the weights that they stand for."""
    return {f"{name}.weight": layer for name, layer in model.named_modules() if isinstance(layer, NF4Layer)}


@torch.no_grad()
def load_nf4(model: nn.Module, read: Read) -> None:
    """Quantise this rank's shards, one matrix at a time."""
    for name, layer in nf4_layers(model).items():
        codes, scales = own_shard(layer.nf4_codes), own_shard(layer.nf4_scales)
        layer.nf4_table.copy_(_table())
        if scales.numel():
            offsets, width = shard_offsets(layer.nf4_scales), layer.whole_size[-1]
            rows = [slice(at, at + n) for at, n in zip(offsets[:-1], scales.shape[:-1], strict=True)]
            left = min(layer.first_block * BLOCK, width)
            _quantise(read(name, (*rows, slice(left, min(left + scales.size(-1) * BLOCK, width)))), codes, scales)


def rounded_to_nf4(rows: Tensor) -> Tensor:
    """The values with which a 4-bit base computes, for whole rows of a matrix."""
    scales = torch.empty(*rows.shape[:-1], ceil_div(rows.size(-1), BLOCK), dtype=torch.float32, device=rows.device)
    codes = scales.new_empty(*scales.shape, BLOCK // 2, dtype=torch.uint8)
    _quantise(rows, codes, scales)
    return _dequantised(codes, scales, _table().to(rows.device))[..., : rows.size(-1)]


def parameter_counts(model: nn.Module) -> dict[Tensor, int]:
    """The number of weights that each parameter stands for."""
    counts: dict[Tensor, int] = {p: p.numel() for p in model.parameters()}
    for layer in nf4_layers(model).values():
        counts |= {layer.nf4_codes: layer.whole_size.numel(), layer.nf4_scales: 0}
    return counts


@cache
def quantiser() -> Any:
    """torchao's, or an error that says how to install it."""
    logging.getLogger("torchao").setLevel(logging.ERROR)  # it warns of kernels of its own, which this does not use
    return import_extra("torchao.quantization", "nf4", 'lora.base_precision = "nf4"').to_nf4


def _quantise(rows: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Fill `codes` and `scales`. Zeros complete the blocks that `rows` leave short."""
    if rows.ndim > 2:
        for expert in zip(rows, codes, scales, strict=True):
            _quantise(*expert)
        return
    width = scales.size(1) * BLOCK
    step = ceil_div(_WEIGHTS_AT_ONCE[codes.device.type], width)
    for part, its_codes, its_scales in zip(rows.split(step), codes.split(step), scales.split(step), strict=True):
        padded = F.pad(part.to(codes.device, torch.float32), (0, width - part.size(1))).contiguous()
        its_codes.copy_(quantiser()(padded, BLOCK, 1).quantized_data.view_as(its_codes))
        its_scales.copy_(padded.unflatten(1, (-1, BLOCK)).abs().amax(-1))


@cache
def _table() -> Tensor:
    levels = quantiser()(torch.ones(BLOCK, dtype=torch.float32, device="cpu"), BLOCK, 1).nf4
    return torch.cartesian_prod(levels, levels)


def _dequantised(codes: Tensor, scales: Tensor, table: Tensor) -> Tensor:
    # One look-up for each byte. torchao's own way makes 64-bit indices, and five tensors of the matrix's size.
    return F.embedding(codes.int(), table).flatten(-2).mul_(scales[..., None]).flatten(-2)
