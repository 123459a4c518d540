"""Weights as a function of (seed, name, position), so that any rank can fill any shard alone."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from torchtrain.errors import UserError
from torchtrain.torch_private import own_shard, shard_offsets

Region = tuple[slice, ...]

# Each tile has its own generator. The size is part of what a seed means: another would change every run's weights.
_TILE_ROWS, _TILE_COLUMNS = 64, 1024


@dataclass(frozen=True)
class Normal:
    std: float
    cut: float | None = None  # in standard deviations


@torch.no_grad()
def fill_shards(tensors: Iterable[tuple[str, Tensor]], source: Callable[[str, Region], Tensor]) -> None:
    """Set the part of each tensor that this rank holds to `source(name, its region of the whole)`."""
    for name, x in tensors:
        if (local := own_shard(x)).numel():
            region = tuple(slice(at, at + n) for at, n in zip(shard_offsets(x), local.shape, strict=True))
            local.copy_(source(name, region))


def initial_values(model: nn.Module, seed: int, name: str, region: Region) -> Tensor:
    """One region of a parameter or buffer. Its module's `init` gives each of its tensors a `Normal` or a constant."""
    path, _, own = name.rpartition(".")
    module = model.get_submodule(path)
    if (init := getattr(module, "init", {}).get(own)) is None:
        raise UserError(
            f'{name} has no initial value. Give its {type(module).__name__} an entry in `init`, such as {{"{own}": '
            f'Normal(0.02)}} or {{"{own}": 0.0}}.'
        )
    if isinstance(init, Normal):
        return _normal(seed, name, region, init.cut).mul_(init.std)
    return torch.full([part.stop - part.start for part in region], init, device="cpu")


def _normal(seed: int, name: str, region: Region, cut: float | None) -> Tensor:
    """A region of an endless standard normal matrix, or of a row or a stack of them."""
    if len(region) < 2:
        return _normal(seed, name, (slice(0, 1), *region), cut)[0]
    if len(region) > 2:
        layers = range(region[0].start, region[0].stop)
        return torch.stack([_normal(seed, f"{name}/{i}", region[1:], cut) for i in layers])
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
