"""Whether a model mixes positions outside `attend`. Neither a cache nor context parallelism would know of that."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchtrain.models.attention import Recurrence, causal_attention
from torchtrain.models.language_model import LanguageModel, blocks_of
from torchtrain.models.llama import Llama
from torchtrain.models.twin import LENGTH, agree, probe_logits, probe_tokens, twin_of
from torchtrain.placement import local

_ROUNDING_IN_16_BITS = 0.25  # of the logits' spread


def can_use_cache(model: LanguageModel, *, is_own: bool) -> bool:
    """A user's own model has no twin, so it is called, and on a mesh by all ranks."""
    if not is_own:
        if not isinstance(model, Llama):
            return True
        with twin_of(model.config) as twin:
            return agree(_through_cache(twin), probe_logits(twin))
    if not model.new_cache():
        return False
    cached, whole = _through_cache(model), probe_logits(model)
    with poisoned(model) as attend:
        model(probe_tokens(whole.size(-1), 2 * LENGTH).to(model.device), attend=attend)
    return agree(cached, whole) or (not attend.has_spread and agree(cached, whole, _ROUNDING_IN_16_BITS))


def _through_cache(model: LanguageModel) -> Tensor:
    tokens, kept = probe_tokens(model.output.out_features).to(model.device), model.new_cache()
    parts = [model(part, cache=kept) for part in tokens.split([LENGTH - 3, 2, 1], dim=1)]
    return torch.cat(parts, dim=1).float().cpu()


class NanStop:
    """An `attend` that lets no NaN through, and notes whether the first position's has reached the next two."""

    def __init__(self) -> None:
        self.has_spread = False

    def watch(self, x: Tensor) -> Tensor:
        """`x` is [batch, positions, ...]."""
        self.has_spread |= bool(x[:, 1:3].isnan().any())
        return x.nan_to_num()

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None, scale: float | None = None
    ) -> Tensor:
        return causal_attention(self.watch(q), self.watch(k), self.watch(v), window, scale)

    def scan(self, recurrence: Recurrence, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        return recurrence([self.watch(x) for x in inputs], weights, None)


@contextmanager
def poisoned(model: nn.Module) -> Iterator[NanStop]:
    """In the block, a rank's first token has NaN for its embedding. Call the model with the `attend` that this gives.

    NaN at another position then came another way. That shows in any precision, and through a gate that is still zero.
    """
    attend = NanStop()

    def watch_block(block: nn.Module, args: Any, x: Any) -> None:
        if isinstance(x, Tensor) and x.ndim == 3:
            attend.watch(local(x))

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(_poison))
        for block in blocks_of(model).values():
            hooks.enter_context(block.register_forward_hook(watch_block))
        yield attend


def _poison(embedding: nn.Module, args: Any, x: Tensor) -> Tensor:
    x = x.clone()
    if x.ndim == 3 and local(x).size(1) >= 3:
        local(x)[:, 0] = torch.nan
    return x
