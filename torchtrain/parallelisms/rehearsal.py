"""What a mesh would do to a model, tried on its twin in one process, so that a laptop shows what a cluster would."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchtrain.errors import TorchtrainError, UserError, first_line
from torchtrain.models import LanguageModel, LlamaConfig
from torchtrain.models.attention import causal_attention
from torchtrain.models.twin import LENGTH, ROWS, agree, failed_module, probe_tokens, twin_of
from torchtrain.parallelisms.tensor_parallel import apply_tp_styles
from torchtrain.torch_private import pretended_axis

MIXES_POSITIONS = (
    "parallelism.context_parallel_degree = {} gives a rank only a part of each sequence, but the model mixes positions "
    "outside `attend`, or ignores `positions`, so it would compute something else. Set that key to 1, or mix positions "
    "only through `attend`."
)

_REHEARSED: set[tuple[object, bytes]] = set()


def refuse_mixing_across_ranks(twin: LanguageModel, logits: Tensor, degree: int) -> None:
    """`logits` are the twin's on whole sequences."""
    attend, parts = _AttendInParts(), []
    for positions in torch.arange(LENGTH).chunk(3):
        attend.n_calls = 0
        parts.append(twin(probe_tokens()[:, positions], positions=positions, attend=attend))
    if not agree(torch.cat(parts, dim=1), logits):
        raise UserError(MIXES_POSITIONS.format(degree))


class _AttendInParts:
    """Each call of a forward pass also sees what the same call got for the earlier parts of the sequence."""

    def __init__(self) -> None:
        self.n_calls = 0
        self._given: dict[int, list[Sequence[Tensor]]] = defaultdict(list)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None, scale: float | None = None
    ) -> Tensor:
        queries, keys, values = self._with_earlier((q, k, v))
        return causal_attention(queries, keys, values, window, scale)[:, -q.size(1) :]

    def scan(self, recurrence: Any, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        return recurrence(self._with_earlier(inputs), weights, None)[:, -inputs[0].size(1) :]

    def _with_earlier(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.n_calls += 1
        self._given[self.n_calls].append(inputs)
        return [torch.cat(parts, dim=1) for parts in zip(*self._given[self.n_calls], strict=True)]


def refuse_mixing_across_documents(twin: LanguageModel) -> None:
    """Each row is two documents, and the second must not depend on the first."""
    half, tokens = LENGTH // 2, probe_tokens()
    others = torch.cat((tokens[:, :half].roll(1, 0), tokens[:, half:]), dim=1)
    starts = np.arange(0, ROWS * LENGTH + 1, half, dtype=np.int32)
    if not agree(*(twin(each, document_starts=starts)[:, half:] for each in (tokens, others))):
        raise UserError(
            "the model mixes positions outside `attend`, so the documents that are packed into a sequence would see "
            "each other. Set data.mask_documents = false to accept that, or mix positions only through `attend`."
        )


def refuse_failure_under_tp(shape: LlamaConfig, twin: LanguageModel, logits: Tensor) -> None:
    """A layer costs far more here than in the other checks, so this stops once it has met each kind."""
    code = tuple((type(m), type(m).forward, repr(getattr(m, "tp_styles", None))) for m in twin.modules())
    key = code, logits.numpy().tobytes()
    if key not in _REHEARSED:
        kinds = [repr(layer) for layer in twin.layers]
        depth = min(max(2, 1 + max(map(kinds.index, kinds))), shape.n_layers)
        with twin_of(replace(shape, n_layers=depth)) as shallow:
            _step_as_one_of_two_ranks(shallow)
        _REHEARSED.add(key)


def _step_as_one_of_two_ranks(twin: LanguageModel) -> None:
    with pretended_axis(2) as tp, torch.enable_grad():
        in_backward = ["the model"]
        try:
            apply_tp_styles(twin.train(), tp, [*twin.layers, *twin.children()])
            twin.tie_weights()
            _follow_backward(twin, in_backward)
            result = twin(probe_tokens(), probe_tokens())
            getattr(result, "objective", result).backward()
        except TorchtrainError:
            raise
        except Exception as error:
            place = f"the backward pass, near {in_backward[-1]}," if in_backward[1:] else failed_module(twin, error)
            raise UserError(
                f"{place} would fail under tensor parallelism: {first_line(error)}. There, parameters and activations "
                "are DTensors, except from an attention's `heads` to its `wo`, where a rank has only its own heads as "
                "plain tensors. See docs/extending.md."
            ) from error


def _follow_backward(model: nn.Module, reached: list[str]) -> None:
    """A traceback from backward has no module in it. So each is added to `reached` as its output gets a gradient."""
    names = {module: f"{name} ({type(module).__name__})" for name, module in model.named_modules() if name}

    def follow(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(lambda _: reached.append(names[module]))

    for module in names:
        module.register_forward_hook(follow)
