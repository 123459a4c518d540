"""A micro-batch as an objective gets it, and its way onto the device."""

from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtrain.constants import IGNORE_INDEX
from torchtrain.datasets import MicroBatch
from torchtrain.errors import UserError
from torchtrain.placement import onto
from torchtrain.threads import read_ahead
from torchtrain.torch_private import was_written


class HostMask(NamedTuple):
    """`targets != -100` on the host, for those very targets."""

    targets: Tensor
    has_target: np.ndarray


class Batch(NamedTuple):
    tokens: Tensor  # [rows, positions]
    targets: Tensor  # the token that follows each, or -100 where a position has no target
    document_starts: np.ndarray | None  # None unless documents are masked. On the host: see `DocumentAttention`
    host_mask: HostMask | None = None
    host: MicroBatch | None = None  # as the loader made it

    @property
    def has_target(self) -> np.ndarray | None:
        """On the host. None once an objective has replaced the targets, or edited them."""
        if self.host_mask is None or self.host_mask.targets is not self.targets or was_written(self.targets):
            return None
        return self.host_mask.has_target


def to_device(batch: MicroBatch, device: torch.device) -> Batch:
    tokens, targets = onto(batch.tokens, device), onto(batch.targets, device)
    return Batch(tokens, targets, batch.document_starts, HostMask(targets, batch.targets != IGNORE_INDEX), batch)


def prefetch(
    steps: Iterator[list[MicroBatch]], device: torch.device, vocab_size: int
) -> Generator[list[Batch], None, None]:
    """Read each step's micro-batches in a thread while the step before it runs."""
    return read_ahead([to_device(_checked(batch, vocab_size), device) for batch in batches] for batches in steps)


def _checked(batch: MicroBatch, vocab_size: int) -> MicroBatch:
    """A published tokenizer may end with tokens that its model has no row for."""
    if (largest := max(batch.tokens.max(initial=0), batch.targets.max(initial=0))) >= vocab_size:
        raise UserError(
            f"the data has the token id {largest}, but the model's embedding has only {vocab_size:,} rows. "
            "Take that token out of the data."
        )
    return batch
