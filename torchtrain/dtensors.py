"""From a tensor that may be a DTensor to a plain one."""

from torch import Tensor
from torch.distributed.tensor import DTensor


def local(x: Tensor) -> Tensor:
    """The part that this rank holds."""
    return x.to_local() if isinstance(x, DTensor) else x


def gathered(x: Tensor) -> Tensor:
    """The whole of it. All ranks that hold a part call this."""
    return x.full_tensor() if isinstance(x, DTensor) else x
