"""A model's twin: its code and all its layers, shrunken, with large fixed weights, in float32 on the CPU.

What the twin computes depends on the code alone, and not on the mesh, the precision, the device or the training.
Checkpoints record it, so any change to the sizes, weights or tokens here is a change of their format.
"""

import math
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from torchtrain.config.shape import LlamaConfig
from torchtrain.errors import TorchtrainError, UserError, first_line
from torchtrain.models.language_model import LanguageModel
from torchtrain.models.llama import new_model

ROWS, LENGTH, VOCAB_SIZE = 4, 12, 64
_TOLERANCE = 1e-3  # of the logits' spread


def twin_shape(shape: LlamaConfig) -> LlamaConfig:
    """The same switches. Windows, RoPE and the norms' epsilon get values that show within a few tokens."""
    scaling = shape.rope_scaling
    if scaling and scaling.type != "linear":
        scaling = scaling.model_copy(update={"original_max_position_embeddings": 64})
    is_scaled = not math.isclose(shape.by_key()["attention_scale"], shape.dim_per_head**-0.5)
    if shape.n_experts:
        groups = min(shape.expert_groups, 2)
        shape = replace(shape, n_experts=8, experts_per_token=2, expert_groups=groups, groups_per_token=1)
        shape = replace(shape, expert_dim=16, shared_expert_dim=32 if shape.shared_expert_dim else 0)
    if shape.is_hybrid:
        shape = replace(shape, delta_key_heads=2, delta_value_heads=4, delta_key_dim=16, delta_value_dim=16)
    return replace(
        shape,
        dim=64,
        n_heads=4,
        n_kv_heads=4 if shape.kv_heads == shape.n_heads else 2,
        head_dim=None,
        attention_scale=0.2 if is_scaled else None,
        hidden_dim=96,
        vocab_size=VOCAB_SIZE,
        partial_rotary_factor=1.0 if shape.partial_rotary_factor == 1 else 0.5,
        sliding_window=5 if shape.sliding_window else None,
        rope_theta=100.0,
        window_rope_theta=shape.window_rope_theta and (100.0 if shape.window_rope_theta == shape.rope_theta else 30.0),
        rope_scaling=scaling,
        norm_eps=0.01,
    )


@contextmanager
def twin_of(shape: LlamaConfig) -> Iterator[LanguageModel]:
    """In the block, gradients are off and random numbers are the twin's own."""
    with torch.random.fork_rng(devices=[]), torch.no_grad(), _without_onednn():
        torch.default_generator.manual_seed(0)
        twin = None
        try:
            twin = new_model(twin_shape(shape)).allocate("cpu").float().eval()
            _fill(twin, vector_mean=-0.3 if shape.norm_offset else 0.7)
            yield twin
        except TorchtrainError:
            raise
        except Exception as error:
            raise UserError(
                f"{failed_module(twin, error)} fails in a shrunken copy of the model, which checks its code: "
                f"{first_line(error)}. If it needs a certain size, give it that in `twin_shape`, in models/twin.py."
            ) from error


def _without_onednn() -> AbstractContextManager[None]:
    """After `set_float32_matmul_precision`, it may multiply in 16 bits."""
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None)


def _fill(twin: LanguageModel, vector_mean: float) -> None:
    """Not by the modules' own `init`, which may be edited freely, and whose zeros would hide a gate."""
    for name, x in twin.state_dict().items():
        if x.is_floating_point():
            noise = np.resize(np.roll(_noise(), -zlib.crc32(name.encode())), x.shape)
            x.copy_(torch.as_tensor(1.5 * x.size(-1) ** -0.5 * noise if x.ndim > 1 else vector_mean + 0.2 * noise))
    # Large values show a cap or a clamp. In every layer they would magnify rounding.
    twin.output.weight *= 4
    for p in twin.layers[-1].parameters():
        if p.ndim > 1:
            p[..., 0, :] *= 8


@cache
def _noise() -> np.ndarray:
    return np.random.RandomState(0).standard_normal(16381).astype(np.float32)  # NumPy never changes this stream


def probe_tokens(vocab_size: int = VOCAB_SIZE, length: int = LENGTH) -> Tensor:
    """[ROWS, length]. Shorter rows are the beginnings of longer ones."""
    drawn = np.random.RandomState(0).randint(min(vocab_size, 256), size=(length, ROWS))
    return torch.from_numpy(drawn.T.copy()).long()


@torch.no_grad()
def probe_logits(model: LanguageModel) -> Tensor:
    return model(probe_tokens(model.output.out_features).to(model.device)).float().cpu()


def agree(values: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    """Half of the rows must. Rounding may flip a near-tie in a router and spoil a row, but other code spoils all."""
    if values.shape != expected.shape:
        return False
    errors = (values - expected).flatten(1).abs().amax(1)
    return 2 * int((errors <= tolerance * expected.std()).sum()) >= len(errors)


def failed_module(model: torch.nn.Module | None, error: BaseException) -> str:
    """The name and class of the innermost module whose code the error came through."""
    names = {id(module): name for name, module in model.named_modules()} if model else {}
    found, entry = "the model", error.__traceback__
    while entry:
        module = entry.tb_frame.f_locals.get("self")
        if names.get(id(module)):
            found = f"{names[id(module)]} ({type(module).__name__})"
        entry = entry.tb_next
    return found
