"""All that torchtrain uses of torch's private names. After an upgrade of torch, look here first."""

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh


def split_axis(axis: DeviceMesh, sizes: dict[str, int]) -> DeviceMesh:
    """One axis as several. No public call splits it so that FSDP can still join it with tp."""
    return axis._unflatten(0, tuple(sizes.values()), tuple(sizes))


def shard_offsets(x: Tensor) -> list[int]:
    """Where this rank's part of a DTensor starts in the whole, as checkpoints record it. Zeros for a plain tensor."""
    chunks = getattr(x, "__create_chunk_list__", None)
    return list(chunks()[0].offsets) if chunks else [0] * x.ndim


def own_shard(x: Tensor) -> Tensor:
    """`to_local()` with no autograd node, for code that runs below autograd."""
    return getattr(x, "_local_tensor", x)
