"""All that torchtrain uses of torch's private names. After an upgrade of torch, look here first."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._guards import active_fake_mode
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchtrain.errors import UserError

__all__ = ["FakeTensor", "FakeTensorMode", "StorageInfo", "TorchDispatchMode", "active_fake_mode", "tree_leaves"]


def split_axis(axis: DeviceMesh, sizes: dict[str, int]) -> DeviceMesh:
    """One axis as several. No public call splits it so that FSDP can still join it with tp."""
    return axis._unflatten(0, tuple(sizes.values()), tuple(sizes))


def fsdp_placements(mesh: DeviceMesh) -> Callable[[Shard], Any]:
    """For `shard_placement_fn`, to shard some of a block's parameters over another mesh than the rest."""
    try:
        from torch.distributed.fsdp._fully_shard._fsdp_common import ShardPlacementResult
        from torch.distributed.fsdp._fully_shard._fsdp_init import _get_mesh_info
    except ImportError:
        raise UserError(
            f"torch {torch.__version__} cannot shard experts under expert or tensor parallelism. Install 2.13 or later."
        ) from None
    mesh_info: Any = _get_mesh_info(mesh)
    return partial(ShardPlacementResult, mesh_info=mesh_info)


def shard_offsets(x: Tensor) -> list[int]:
    """Where this rank's part of a DTensor starts in the whole, as checkpoints record it. Zeros for a plain tensor."""
    chunks = getattr(x, "__create_chunk_list__", None)
    return list(chunks()[0].offsets) if chunks else [0] * x.ndim


def own_shard(x: Tensor) -> Tensor:
    """`to_local()` with no autograd node, for code that runs below autograd."""
    return getattr(x, "_local_tensor", x)


def all_to_all(x: Tensor, n_sent: list[int], n_received: list[int], group_name: str) -> Tensor:
    """`all_to_all_single` in the form that the compiler traces, and that selective checkpointing can keep."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_to_all_single(x.contiguous(), n_received, n_sent, group_name))


def multiply_each(tensors: list[Tensor], factor: Tensor) -> None:
    """In place, and on a GPU in a few launches for all of them."""
    torch._foreach_mul_(tensors, factor)


def is_traced() -> bool:
    """Whether the compiler, fake tensors or a count of operators stand between this code and the kernels."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def was_written(x: Tensor) -> bool:
    """Whether an operation in place has changed this tensor."""
    return not x.is_inference() and x._version > 0


def expect_any_length(*tensors: Tensor) -> None:
    """Have one compilation serve every size of the first dimension, and still know the other sizes."""
    from torch._dynamo import maybe_mark_dynamic

    for x in tensors:
        maybe_mark_dynamic(x, 0)


def load_cpp(source: str, *flags: str) -> ctypes.CDLL:
    """Build a library for this CPU, with the compiler, the OpenMP and the cache that torch.compile uses."""
    from torch._inductor.codecache import CppCodeCache

    return CppCodeCache.load_async(source, extra_flags=flags)()


def declare_cpu_attention_not_random() -> None:
    """It has no dropout, but is tagged as if it had, and torch 2.13 fails to recompute a random op beside DTensors."""
    op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    op._tags = [tag for tag in op.tags if tag != torch.Tag.nondeterministic_seeded]


def allow_compilations(count: int) -> None:
    """Of one function. Past its limit, which is 8, torch runs the function eagerly."""
    from torch._dynamo import config

    config.recompile_limit = max(config.recompile_limit, count)


def trace_host_reads() -> None:
    """Have the compiler take the numbers from `tolist()` as symbols, where it would give up on a checkpointed block."""
    from torch._dynamo import config

    config.capture_scalar_outputs = True


def group_of(op: Any, args: Any) -> dist.ProcessGroup | None:
    """The group that an operator runs on, if it is a collective."""
    if op.namespace == "c10d":
        return dist.ProcessGroup.unbox(next(x for x in args if isinstance(x, torch.ScriptObject)))
    if op.namespace == "_c10d_functional" and isinstance(args[-1], str):
        return dist.distributed_c10d._resolve_process_group(args[-1])  # type: ignore[arg-type]
    return None


@contextmanager
def fake_process_group(rank: int, world_size: int) -> Iterator[None]:
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torch.testing._internal.distributed.fake_pg import FakeStore

    excepthook = sys.excepthook  # which each group would wrap once more
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = excepthook
        _clear_sharding_prop_cache()  # it would give an equal mesh of a later job these dead groups


@contextmanager
def pretended_axis(size: int) -> Iterator[DeviceMesh]:
    """A mesh beside the job's, in which this process is the first of `size` ranks. Its collectives move nothing."""
    c10d, name, custom = dist.distributed_c10d, f"pretended_{size}", dist.ProcessGroup.BackendType.CUSTOM
    group: Any = dist.ProcessGroup(dist.HashStore(), 0, size)
    group._set_default_backend(custom)
    backend = torch._C._distributed_c10d.FakeProcessGroup._create_internal(0, size)
    group._register_backend(torch.device("cpu"), custom, backend)
    group._set_group_name(name)
    c10d._register_process_group(group.group_name, group)
    c10d._world.pg_group_ranks[group] = {dist.get_rank() + i: i for i in range(size)}
    try:
        # With a name of its own, since DTensor's caches would take it for a real mesh of the same ranks.
        yield DeviceMesh.from_group(group, "cpu", mesh_dim_names=(name,))
    finally:
        del c10d._world.pg_group_ranks[group]
        c10d._unregister_process_group(group.group_name)


@contextmanager
def fused_norm_on_cpu() -> Iterator[None]:
    """For fake tensors, which never call the kernel. Where there is one, as on CUDA, torch keeps the norm whole."""
    with torch.library._scoped_library("aten", "IMPL") as aten:
        aten.impl("_fused_rms_norm", lambda *_: NotImplemented, "CPU")
        yield


def fsdp_dtype(unit: Any) -> torch.dtype | None:
    """The type that FSDP gathers this module's weights in, if not their own."""
    return unit._get_fsdp_state()._mp_policy.param_dtype


def is_compiled(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")
