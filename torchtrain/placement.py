"""Where values are: on the host, on this rank's device, or spread over the ranks as a DTensor."""

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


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
