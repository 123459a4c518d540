"""What the trainer asks of an objective, and what objectives are built from."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtrain.errors import UserError
from torchtrain.models.loss import Losses, log_probs
from torchtrain.objectives.batch import Batch
from torchtrain.parallelisms.context import at_own_positions, count_targets
from torchtrain.placement import gathered


class Objective(ABC):
    """The trainer adds up `losses` and `count` over a step's micro-batches and dp ranks, and divides once."""

    counts_pairs: ClassVar[bool] = False  # whether `count` is of preference pairs, and not of targets

    def for_step(self, batches: list[Batch], dp: DeviceMesh) -> Self:
        """The objective for these micro-batches, where a term is divided by a count of its own."""
        return self

    def count(self, model: nn.Module, batch: Batch) -> Tensor:
        """How many things this rank's sums are over."""
        return count_targets(model, batch.targets)

    @abstractmethod
    def losses(self, model: nn.Module, batch: Batch, grad_scale: Tensor | float = 1.0) -> Losses:
        """One micro-batch's sums, as plain tensors. The trainer multiplies by `grad_scale` before backward."""

    def means(self, sums: Mapping[str, float], count: int) -> dict[str, float]:
        """What validation reports, from the logged sums over all of its data."""
        return {name: total / count for name, total in sums.items()}


def token_log_probs(model: nn.Module, batch: Batch, **keywords: Any) -> Tensor:
    """Each target's log-probability: float32 [rows, positions], differentiable, with no full logits ever held.

    It is 0 where there is no target, and at positions that another rank of a context-parallel group holds.
    Any `keywords` go to the model.
    """
    result = call_model(model, batch, head=log_probs, **keywords)
    if not torch.is_tensor(result) or result.ndim != 2:
        raise UserError(
            f"token_log_probs needs a model that takes the keyword `head`, but {type(model).__name__} ignores it. "
            "Return head(Logits(hidden, weight), targets), with Logits from torchtrain.models."
        )
    return at_own_positions(model, gathered(result), batch.targets.size(1))


def call_model(model: nn.Module, batch: Batch, grad_scale: Tensor | float = 1.0, **extras: Any) -> Any:
    if takes(model, "has_target"):
        extras["has_target"] = batch.has_target
    return model(batch.tokens, batch.targets, document_starts=batch.document_starts, grad_scale=grad_scale, **extras)


def takes(model: nn.Module, keyword: str) -> bool:
    return keyword in inspect.signature(model.forward).parameters


def as_losses(result: Any, source: str) -> Losses:
    """Check what a user's code has returned. One sum alone is both the objective and the loss."""
    losses = result if isinstance(result, Losses) else Losses(result, {"loss": result})
    logged = losses.logged if torch.is_tensor(losses.objective) else {}
    sums = {key: torch.as_tensor(gathered(x)) for key, x in logged.items()}
    if "loss" not in sums or any(x.ndim for x in (losses.objective, *sums.values())):
        raise UserError(
            f"{source} should return its loss, summed over the targets, as a tensor with no dimensions; "
            'or Losses(objective, logged) of such sums, with "loss" in logged.'
        )
    return Losses(gathered(losses.objective), {key: x.detach() for key, x in sums.items()})
