"""Weights as a function of (seed, name, position), so that any rank can fill any shard alone."""

import hashlib
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from torchtrain.config.flavors import LlamaConfig

Region = tuple[slice, ...]

# Each tile has its own generator. The size is part of what a seed means: another would change every run's weights.
_TILE_ROWS, _TILE_COLUMNS = 64, 1024


@torch.no_grad()
def fill_parameters(model: nn.Module, source: Callable[[str, Region], Tensor]) -> None:
    """Set the part of each parameter that this rank holds to `source(name, its region of the whole)`."""
    for name, parameter in model.named_parameters():
        local: Tensor = parameter
        offsets = [0] * parameter.ndim
        if hasattr(parameter, "__create_chunk_list__"):  # how a DTensor tells checkpoints where its shard lies
            local, offsets = parameter.to_local(), parameter.__create_chunk_list__()[0].offsets  # type: ignore[attr-defined]
        if local.numel():
            local.copy_(source(name, tuple(slice(o, o + n) for o, n in zip(offsets, local.shape, strict=True))))


def initial_values(config: LlamaConfig, seed: int, name: str, region: Region) -> Tensor:
    """One region of one parameter of a new Llama."""
    *path, module, _ = name.split(".")
    if module.endswith("norm"):
        return torch.ones(region[0].stop - region[0].start)
    if module == "output" or (module == "tok_embeddings" and config.tie_embeddings):
        return _normal(seed, name, region, cut=3.0).mul_(config.dim**-0.5)
    if module == "tok_embeddings":
        return _normal(seed, name, region)
    if module in ("wo", "w2", "w3"):
        depth = int(path[1]) + 1 if config.depth_init else config.n_layers
        return _normal(seed, name, region).mul_(0.02 / math.sqrt(2 * depth))
    return _normal(seed, name, region).mul_(0.02)


def _normal(seed: int, name: str, region: Region, cut: float | None = None) -> Tensor:
    """A region of an endless standard normal matrix."""
    rows, columns = region
    out = np.empty((rows.stop - rows.start, columns.stop - columns.start), dtype=np.float32)
    for top in range(rows.start - rows.start % _TILE_ROWS, rows.stop, _TILE_ROWS):
        for left in range(columns.start - columns.start % _TILE_COLUMNS, columns.stop, _TILE_COLUMNS):
            r0, r1 = max(top, rows.start), min(top + _TILE_ROWS, rows.stop)
            c0, c1 = max(left, columns.start), min(left + _TILE_COLUMNS, columns.stop)
            tile = _tile(f"{seed}/{name}/{top}/{left}", c1 - left, cut)
            out[r0 - rows.start : r1 - rows.start, c0 - columns.start : c1 - columns.start] = tile[
                r0 - top : r1 - top, c0 - left :
            ]
    return torch.from_numpy(out)


def _tile(key: str, n_columns: int, cut: float | None) -> np.ndarray:
    """The first columns of a tile. It is drawn column by column, so a narrow matrix pays only for its own."""
    # NumPy's generator, because torch's keeps 32 bits of a seed: among a 70B model's million tiles some would repeat.
    generator = np.random.default_rng(int.from_bytes(hashlib.blake2b(key.encode(), digest_size=16).digest()))
    count = _TILE_ROWS * n_columns
    values = np.empty(0, dtype=np.float32)
    while len(values) < count:
        drawn = generator.standard_normal(count - len(values), dtype=np.float32)
        values = np.concatenate((values, drawn if cut is None else drawn[np.abs(drawn) <= cut]))
    return values.reshape(n_columns, _TILE_ROWS).T
