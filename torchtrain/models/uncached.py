"""Logits for generation and tasks, from a model that has no cache, or that its cache would get wrong."""

import inspect

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtrain.errors import UserError
from torchtrain.models.language_model import LanguageModel
from torchtrain.models.loss import Logits
from torchtrain.placement import gathered


class Uncached(nn.Module):
    """Its cache is the tokens so far. It reads them all again, or the last of them that fit the model's context."""

    def __init__(self, model: nn.Module, context_length: int) -> None:
        super().__init__()
        self.model, self.context_length = model, context_length
        parameters = inspect.signature(model.forward).parameters
        # Context parallelism would split a call that has targets.
        self._by_head = "head" in parameters and "context_mesh" not in vars(model)
        self._by_head &= not isinstance(model, LanguageModel)
        if not self._by_head and any(each.default is each.empty for each in list(parameters.values())[1:2]):
            raise UserError(
                f"{type(model).__name__} gives only its loss, and generating needs logits. In its forward, default "
                "to targets=None, and then return the logits."
            )

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def new_cache(self) -> list[Tensor]:
        return []

    def forward(self, tokens: Tensor, cache: list[Tensor] | None = None) -> Tensor:
        if cache is not None:
            cache.append(tokens)
            tokens = torch.cat(cache, dim=1)[:, -self.context_length :]
        extras = {"document_starts": None, "grad_scale": 1.0}
        if self._by_head:
            logits = self.model(tokens, tokens, head=_all_logits, **extras)
        else:
            logits = self.model(tokens, None, **extras)
        if not torch.is_tensor(logits) or logits.shape[:-1] != tokens.shape:
            raise UserError(
                f"without targets, {type(self.model).__name__} should return [rows, positions, vocabulary]."
            )
        return gathered(logits)


def _all_logits(logits: Logits, _targets: Tensor) -> Tensor:
    return logits.to_logits(F.linear(logits.hidden, logits.weight.to(logits.hidden.dtype)))
