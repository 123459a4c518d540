"""Packed documents as rows of their own, for a model that would let them see each other."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchtrain.placement import onto

_MULTIPLE = 8  # of a row's length


def run_apart(hidden_of: Callable[[Tensor], Tensor], tokens: Tensor, starts: np.ndarray) -> Tensor:
    """`hidden_of(tokens)`, with each document alone at the start of a row. A causal model ignores what fills the row.

    Short, middling and long documents each get a call, so that little is filled. There are always these three, since
    FSDP needs all ranks in every call.
    """
    lengths = np.diff(starts)
    widths = np.minimum(-(-lengths // _MULTIPLE) * _MULTIPLE, tokens.size(1))
    groups = np.searchsorted(_best_cuts(widths), widths)
    places = np.empty(tokens.numel(), np.int64)  # of each token, among all the calls' results
    results, done = [], 0
    for group in range(3):
        members = groups == group
        if members.any():
            columns, last = np.arange(widths[members].max()), lengths[members, None] - 1
            index = starts[:-1][members, None] + np.minimum(columns, last)
            places[index[columns <= last]] = done + np.flatnonzero(columns <= last)
        else:
            index = np.zeros((1, min(_MULTIPLE, tokens.size(1))), np.int64)
        results.append(hidden_of(tokens.flatten()[onto(index, tokens.device)]).flatten(0, 1))
        done += index.size
    return torch.cat(results).index_select(0, onto(places, tokens.device)).unflatten(0, tokens.shape)


def _best_cuts(widths: np.ndarray) -> np.ndarray:
    """The greatest widths of the first two groups, with which all three hold the fewest tokens."""
    width, counts = np.unique(widths, return_counts=True)
    rows = counts.cumsum()
    i, j = np.triu_indices(len(width))
    best = np.argmin(width[i] * rows[i] + width[j] * (rows[j] - rows[i]) + width[-1] * (rows[-1] - rows[j]))
    return width[[i[best], j[best]]]
