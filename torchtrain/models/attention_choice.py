"""Which attention kernel a run gets, found out at its start by small calls."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import activate_flash_attention_impl, current_flash_attention_impl, restore_flash_attention_impl

from torchtrain.config.shape import LlamaConfig
from torchtrain.errors import UserError
from torchtrain.models.attention import Attend, DocumentAttention, causal_attention

logger = logging.getLogger(__name__)

_UNFUSED = "unfused, whose memory grows with the square of the sequence"
_VARIABLE_LENGTH = "variable-length FlashAttention"
# By a part of the name that each leaves in the autograd graph.
_KERNELS = {
    "CudnnAttention": "cuDNN",
    "FlashAttentionBackward": "FlashAttention",
    "varlen_attn": _VARIABLE_LENGTH,
    "EfficientAttention": "memory-efficient",
    "FlashAttentionForCpu": "FlashAttention for CPUs",
    "Softmax": _UNFUSED,
}
# By a GPU's major compute capability, the fastest first. Each is a package of its own, which torch can call in place of
# its built-in FlashAttention 2.
_FASTER_FLASH = {9: ("FA3", "FA4"), 10: ("FA4",)}
_FLASH_MODULES = {"FA3": "flash_attn_interface", "FA4": "flash_attn.cute.interface"}
_TOLERANCE = 0.05  # several times the rounding of two kernels in bfloat16


def kernel_names(
    shape: LlamaConfig, device: torch.device, dtype: torch.dtype, *, documents: bool, compiled: bool = False
) -> list[str]:
    """The kernels that train this model here."""
    if compiled and device.type == "cpu":
        return ["torchtrain's FlashAttention for CPUs"]
    results = _small_calls(shape, _small_inputs(shape, device, dtype), documents)
    nodes = [result.grad_fn for result in results]  # on torch 2.11 a node loses its name once its result is freed
    names = set()
    while nodes:
        if node := nodes.pop():
            names |= {name for word, name in _KERNELS.items() if word in node.name()}
            nodes += [earlier for earlier, _ in node.next_functions]
    flash = current_flash_attention_impl()
    return sorted(f"{name} ({flash})" if flash and name.endswith("FlashAttention") else name for name in names)


def refuse_unfused(shape: LlamaConfig, device: torch.device, dtype: torch.dtype) -> None:
    """On a GPU. Without FlashAttention each document takes the plain causal kernel, so masks change nothing here."""
    if device.type != "cuda" or _UNFUSED not in kernel_names(shape, device, dtype, documents=False):
        return
    names = {each: str(each).removeprefix("torch.") for each in (torch.bfloat16, torch.float16, torch.float32)}
    fused = [f'"{names[each]}"' for each in names if _UNFUSED not in kernel_names(shape, device, each, documents=False)]
    fix = f"Set training.precision to {' or '.join(fused)}" if fused else "Use a torch with fused kernels for this GPU"
    raise UserError(
        f"{torch.cuda.get_device_name(device)} has no fused attention kernel for {names[dtype]} heads of size "
        f"{shape.dim_per_head}, and the unfused one takes memory for the sequence's length squared. {fix}."
    )


@contextmanager
def fastest_flash(shape: LlamaConfig, device: torch.device, dtype: torch.dtype, *, documents: bool) -> Iterator[None]:
    """Give documents and windows the fastest FlashAttention that is installed and works for this model.

    Plain causal attention needs none of this: on these GPUs torch gives it to cuDNN.
    """
    is_chosen = current_flash_attention_impl() is not None  # by the user
    # Some builds of FlashAttention 3 ignore the request for a deterministic backward.
    may_choose = device.type == "cuda" and not is_chosen and not torch.are_deterministic_algorithms_enabled()
    activated = False
    if may_choose and _VARIABLE_LENGTH in kernel_names(shape, device, dtype, documents=documents):
        faster = _FASTER_FLASH.get(torch.cuda.get_device_capability(device)[0], ())
        activated = any(_activate(name, shape, _small_inputs(shape, device, dtype), documents) for name in faster)
    try:
        yield
    finally:
        if activated:
            restore_flash_attention_impl()


def _activate(name: str, shape: LlamaConfig, qkv: list[Tensor], documents: bool) -> bool:
    """Try it first: not every release of these packages fits every torch, or takes every head size and window."""
    expected = _results_and_gradients(shape, qkv, documents)
    try:
        activate_flash_attention_impl(name)
        pairs = zip(_results_and_gradients(shape, qkv, documents), expected, strict=True)
        if all(torch.dist(found, wanted) <= _TOLERANCE * wanted.norm() for found, wanted in pairs):
            return True
        fault = "its results differ from the built-in kernel's"
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{_FLASH_MODULES[name]}.".startswith(f"{error.name}."):
            return False
        fault = f"{type(error).__name__}: {error}"
    logger.warning(f"{name} is installed, but is not used with torch {torch.__version__} and this model: {fault}")
    if current_flash_attention_impl():
        restore_flash_attention_impl()
    return False


def _small_inputs(shape: LlamaConfig, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(1, 128, n_heads, shape.dim_per_head, generator=generator).to(device, dtype).requires_grad_()
        for n_heads in (shape.n_heads, shape.kv_heads, shape.kv_heads)
    ]


@torch.enable_grad()
def _small_calls(shape: LlamaConfig, qkv: list[Tensor], documents: bool) -> list[Tensor]:
    """One for each kind of layer."""
    q, k, v = qkv
    attend: Attend = DocumentAttention(np.array([0, 40, 128]), q.device) if documents else causal_attention
    return [attend(q, k, v, window) for window in {shape.window(i) and 64 for i in range(shape.n_layers)}]


def _results_and_gradients(shape: LlamaConfig, qkv: list[Tensor], documents: bool) -> list[Tensor]:
    results = _small_calls(shape, qkv, documents)
    gradients = torch.autograd.grad(results, qkv, [result.detach() for result in results])
    return [x.detach().float() for x in (*results, *gradients)]
