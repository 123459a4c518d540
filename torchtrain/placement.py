"""Where values are: on the host, on this rank's device, or spread over the ranks as a DTensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partialmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtrain.errors import UserError


def onto(values: np.ndarray, device: torch.device) -> Tensor:
    """The host does not wait for the copy, which takes pinned memory."""
    if device.type != "cuda":
        return torch.from_numpy(values).to(device)
    with torch.cuda.device(device):
        return torch.from_numpy(values).pin_memory().to(device, non_blocking=True)


def local(x: Tensor) -> Tensor:
    """The part of a tensor that this rank holds."""
    return x.to_local() if isinstance(x, DTensor) else x


def gathered(x: Tensor) -> Tensor:
    """The whole of a tensor. All ranks that hold a part call this."""
    return x.full_tensor() if isinstance(x, DTensor) else x


@contextmanager
def refusing_to_read_parts() -> Iterator[None]:
    """torch's `float(weight.norm())` gives the norm of this rank's shard, and so another number on each mesh."""
    added = [name for name in ("item", "__float__") if name not in vars(DTensor)]
    for name in added:
        setattr(DTensor, name, partialmethod(_read_if_whole, name))
    try:
        yield
    finally:
        for name in added:
            delattr(DTensor, name)


def _read_if_whole(x: DTensor, method: str) -> Any:
    if any(x.device_mesh.size(dim) > 1 and not each.is_replicate() for dim, each in enumerate(x.placements)):
        raise UserError(
            "after_step reads a number from a DTensor, of which this rank has only a part. Write float(gathered(x)), "
            "on every rank, with gathered from torchtrain.parallelisms."
        )
    return getattr(Tensor, method)(x)
