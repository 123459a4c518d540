"""The peak of live tensor bytes, and the collectives, of whatever runs: on real tensors or on fake ones."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage

from torchtrain.commands.plan.candidate import Job
from torchtrain.torch_private import (
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    active_fake_mode,
    group_of,
    own_shard,
    tree_leaves,
)

_KINDS = {"gather": "all-gather", "scatter": "reduce-scatter", "reduce": "all-reduce", "all_to_all": "all-to-all"}
# These hand on a collective's result, where their fake versions would copy it.
_SAME_MEMORY = {"_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd"}
_IN_PLACE = {getattr(torch.ops.aten, name) for name in ("add_", "addcmul_", "copy_", "fill_", "mul_", "scatter_add_")}


class Traffic(NamedTuple):
    """Bytes that one rank sends in a step: `dp` among the ranks that share a copy of the model, `replicas` between."""

    tp: int
    dp: int
    replicas: int
    cp: int = 0


def sent(kind: str, n_ranks: int, whole_bytes: Any) -> Any:
    """Collectives count as rings: of n parts, a rank sends all but its own."""
    return (2 if kind == "all-reduce" else 1) * whole_bytes * (n_ranks - 1) / n_ranks


class _PlainOps(TorchDispatchMode):
    """Sees the operators that this rank runs on its own tensors."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Tensor, FakeTensor) for kind in types):
            return NotImplemented  # a DTensor's operator comes back as the plain ones that it is made of
        if active_fake_mode():  # DTensor works out a result's shape on whole tensors, which never exist
            return op(*args, **(kwargs or {}))
        if op is torch.ops.prim.device.default:  # half of all calls, so worth a short cut
            return args[0].fake_device
        return self.run(op, args, kwargs or {})

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class FakeFloats(_PlainOps):
    """Floating-point tensors get a shape and no memory. Integers stay real, as meshes and document lengths must.

    Directly under `FakeTensorMode`, DTensor would take itself for being compiled, and drop its caches.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.name() in _SAME_MEMORY:
            return args[0]
        if args and isinstance(args[0], FakeTensor):  # half of all calls, which need nothing of the slow fake mode
            if op.is_view:
                return self._view(op, *args, **kwargs)
            if op.overloadpacket in _IN_PLACE:
                return args[0]
        fake = any(isinstance(x, FakeTensor) for x in tree_leaves(args))
        if not fake and kwargs.get("device") == torch.device("cpu"):  # a new tensor, whose type a dry run tells
            fake = op(*args, **kwargs | {"device": torch.device("meta")}).is_floating_point()
        with self._fake if fake else nullcontext():
            return op(*args, **kwargs)

    def _view(self, op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        twin = torch.empty(0, dtype=x.dtype, device="meta")
        views = op(twin.set_(x.untyped_storage(), x.storage_offset(), x.size(), x.stride()), *args, **kwargs)
        fake = partial(FakeTensor, self._fake, device=torch.device("cpu"))
        return fake(views) if torch.is_tensor(views) else list(map(fake, views))


class Measurement(_PlainOps):
    """`collectives` counts each (kind, ranks, bytes of the whole tensor)."""

    def __init__(self) -> None:
        super().__init__()
        self._live: Any = 0
        self.peak_bytes = 0
        self.collectives: Counter[tuple[str, tuple[int, ...], int]] = Counter()
        self._sizes: dict[int, int] = {}
        self._freed: list[int] = []

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        for x in tree_leaves(result):
            if type(x) in (Tensor, FakeTensor):
                self.count(x.untyped_storage())
        # Muon's exchange is of none of these kinds. Its sizes depend on the other ranks, which a simulation lacks.
        kind = next((kind for word, kind in _KINDS.items() if word in op.__name__), None)
        if kind and (group := group_of(op, args)) is not None:
            whole = max(sum(x.nbytes for x in tree_leaves(part) if torch.is_tensor(x)) for part in (*args, result))
            self.collectives[kind, tuple(dist.get_process_group_ranks(group)), whole] += 1
        return result

    def by_axis(self, job: Job) -> list[dict[str, Any]]:
        """The collectives, each with the axis of `job` that it ran on. One over all ranks counts as dp's."""
        strides = {(job.tp, 1): "tp", (job.replicas, job.tp * job.shards): "replicas"}
        calls: Counter[tuple[str, str, int, int]] = Counter()
        for (kind, ranks, size), count in self.collectives.items():
            if len(ranks) > 1:
                axis = "cp" if kind == "all-to-all" else strides.get((len(ranks), ranks[1] - ranks[0]), "dp")
                calls[axis, kind, len(ranks), size] += count
        keys = ("axis", "kind", "ranks", "bytes", "calls")
        return [dict(zip(keys, (*call, count), strict=True)) for call, count in sorted(calls.items())]

    def traffic(self, job: Job) -> Traffic:
        totals = dict.fromkeys(Traffic._fields, 0)
        for each in self.by_axis(job):
            totals[each["axis"]] += round(each["calls"] * sent(each["kind"], each["ranks"], each["bytes"]))
        return Traffic(**totals)

    def parts(self, size: int) -> Any:
        """What a storage of this size adds to `live()`."""
        return size

    def live(self) -> Any:
        while self._freed:
            self._live = self._live - self.parts(self._sizes.pop(self._freed.pop()))
        return self._live

    def count(self, storage: UntypedStorage) -> None:
        live, size = self.live(), storage.nbytes()
        if (before := self._sizes.get(key := id(storage))) is None:
            weakref.finalize(storage, self._freed.append, key)  # perhaps from a collective's thread
        if size != before:
            self._live, self._sizes[key] = live + self.parts(size) - self.parts(before or 0), size
            self.peak_bytes = max(self.peak_bytes, sum(self._sizes.values()))

    @contextmanager
    def counting(self, tensors: Any) -> Iterator[Self]:
        """Measure the block, with these tensors counted as live from the start."""
        for x in tree_leaves([*tensors]):
            self.count(own_shard(x).untyped_storage())
        resize = UntypedStorage.resize_

        def counted_resize(storage: UntypedStorage, size: int) -> UntypedStorage:
            resize(storage, size)  # no operator, but how FSDP frees gathered weights and makes room for them again
            self.count(storage)
            return storage

        with replaced(UntypedStorage, "resize_", counted_resize), self:
            yield self


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
