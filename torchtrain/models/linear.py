"""The linear layer, and one matrix product for several layers that read the same input."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.fx import traceback
from torch.utils.checkpoint import checkpoint

from torchtrain.models.initialisation import Normal

Product = Callable[[Tensor, Tensor], Tensor]  # computes `F.linear(x, weight)`, for plain tensors of one type


class Ready(NamedTuple):
    """A layer's part of a shared product, and the input that it was computed from."""

    input: Tensor
    product: Tensor


class Linear(nn.Linear):
    """Computes in its input's type, whatever the weights are kept in.

    To change what a layer computes, subclass it: `side_by_side` reads the weight of a plain `Linear` directly.
    """

    product: Product | None = None  # another kernel, such as float8's. Under tp it gets this rank's shards
    takes_float8 = True

    def __init__(self, inputs: int, outputs: int, *, init: Normal, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)
        self.init = {"weight": init, "bias": 0.0}

    def forward(self, input: Tensor, *, ready: Ready | None = None) -> Tensor:
        bias = None if self.bias is None else self.bias.to(input.dtype)
        if ready is not None and ready.input is input:  # a hook may have replaced the input
            output = ready.product
        elif self.product is not None:
            (output,) = _multiply(input, [self.weight], self.product)
        else:
            return F.linear(input, self.weight.to(input.dtype), bias)
        return output if bias is None else output + bias


def projection(inputs: int, outputs: int, init: Normal, *, bias: bool) -> Linear:
    """For a `bias` that the config asks for. Only that one has a place in Hugging Face's files."""
    layer = Linear(inputs, outputs, init=init, bias=bias)
    vars(layer)["hf_names"] = {"bias": "bias"} if bias else {}
    return layer


def side_by_side(x: Tensor, *layers: Linear) -> list[Tensor]:
    """`[layer(x) for layer in layers]`, which in a compiled step is one product, forward and backward.

    Each layer is still called, so that its bias, its adapter and tensor parallelism's hooks apply.
    """
    if not (torch.compiler.is_compiling() and _can_share(x, layers)):
        return [layer(x) for layer in layers]
    parts = _multiply(x, [layer.weight for layer in layers], layers[0].product or F.linear)
    return [layer(x, ready=Ready(x, part)) for layer, part in zip(layers, parts, strict=True)]


def _can_share(x: Tensor, layers: Sequence[Linear]) -> bool:
    first = layers[0]
    return all(
        type(layer) is Linear
        and layer.product is first.product
        and layer.weight.requires_grad == first.weight.requires_grad  # or a frozen one's gradient would be computed
        and _placement(layer.weight) == (Shard(0) if isinstance(x, DTensor) else None)
        for layer in layers
    )


def _placement(x: Tensor) -> Placement | None:
    return x.placements[0] if isinstance(x, DTensor) else None


def _multiply(x: Tensor, weights: Sequence[Tensor], product: Product) -> Sequence[Tensor]:
    """`x` times each of `weights`, which tp has placed alike, by one call of `product` on this rank's shards."""
    split = _placement(weights[0])
    # Selective checkpointing goes by the whole matrices, which the operands of this product no longer show.
    shapes = tuple((weight.size(0), weight.size(1)) for weight in weights)
    with traceback.annotate({"matrices": shapes, "row_parallel": split == Shard(1)}):
        if not isinstance(x, DTensor):
            return _multiply_plain(x, weights, product)
        needed, gradient, result = _layouts(split, features=Shard(x.ndim - 1))
        if _placement(x) != needed:
            x = x.redistribute(placements=[needed])
        shards = [weight.to_local() for weight in weights]  # type: ignore[attr-defined]
        parts = _multiply_plain(x.to_local(grad_placements=[gradient]), shards, product)
    outputs = []
    for part, weight in zip(parts, weights, strict=True):
        whole = torch.empty(*x.shape[:-1], len(weight), device="meta")  # shards may be uneven
        outputs.append(DTensor.from_local(part, x.device_mesh, [result], shape=whole.shape, stride=whole.stride()))
    return outputs


def _layouts(weight: Placement | None, features: Shard) -> tuple[Placement, Placement, Placement]:
    """The placements of a product's input, of that input's gradient, and of the result."""
    if weight == Shard(0):
        return Replicate(), Partial(), features
    if weight == Shard(1):
        return features, features, Partial()
    return Replicate(), Replicate(), Replicate()


def _multiply_plain(x: Tensor, weights: Sequence[Tensor], product: Product) -> Sequence[Tensor]:
    if len(weights) == 1:
        return [product(x, weights[0].to(x.dtype))]
    # Backward joins them anew. A copy that was kept would outlive FSDP's resharding, in every block at once.
    joined = checkpoint(_join, x.dtype, *weights, use_reentrant=False)
    return product(x, joined).split([len(weight) for weight in weights], dim=-1)


def _join(dtype: torch.dtype, *weights: Tensor) -> Tensor:
    return torch.cat([weight.to(dtype) for weight in weights])
