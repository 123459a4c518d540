"""A transformers model as a `LanguageModel`: its own embedding, blocks and forward, with our head.

Its embedding, blocks and head go by our names, `tok_embeddings`, `layers` and `output`. All else is under `net`.
It stays in evaluation mode, so it trains with no dropout.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from torchtrain.config.any_shape import TransformersShape
from torchtrain.errors import UserError
from torchtrain.models.attention import Attend
from torchtrain.models.backend.apart import run_apart
from torchtrain.models.backend.look_up import split_off_look_up
from torchtrain.models.backend.net import first_buffers, library, longest_sequence, new_net, quietly, transposed_modules
from torchtrain.models.backend.own_logits import ReplayingHead, Tap
from torchtrain.models.backend.tp_table import styles_of
from torchtrain.models.language_model import VOCABULARY, LanguageModel
from torchtrain.models.loss import Head, Losses, summed_loss
from torchtrain.models.nf4 import is_nf4, parameter_counts
from torchtrain.placement import local, onto


@dataclass(frozen=True)
class Findings:
    """What `prove` has shown of an architecture."""

    attention: str = "eager"  # transformers' name for the kernel
    packs: bool = False  # whether `position_ids` keep packed documents apart
    caches: bool = False  # whether generation may use its cache
    has_noise: bool = False  # whether it would compute otherwise in training mode, as with dropout
    untrained: frozenset[str] = frozenset()  # parameters that the loss gives no gradient
    unadaptable: frozenset[str] = frozenset()  # linear layers that are not called as such, and so take no adapter
    float32_parameters: frozenset[str] = frozenset()  # its code takes these in float32, in any precision
    rounded_buffers: frozenset[str] = frozenset()  # and these in the compute type, unlike RoPE's frequencies


@dataclass
class _Cache:
    tokens: list[Tensor] = field(default_factory=list)
    past: Any = None  # transformers' own


class TransformersModel(LanguageModel):
    """It starts on the meta device."""

    output: ReplayingHead

    def __init__(self, shape: TransformersShape, findings: Findings) -> None:
        super().__init__()
        self.shape, self.findings = shape, findings
        net = new_net(shape, attention=findings.attention)
        self.longest = longest_sequence(net.config)
        self._transposed = transposed_modules(net)
        for path in self._transposed:  # so that adapters and optimizers meet only one kind of matrix
            inputs, outputs = net.get_submodule(path).weight.shape
            net.set_submodule(path, nn.Linear(inputs, outputs, device="meta"))
        self.their_paths = _parts_of(net)
        embedding, tap = net.get_input_embeddings(), Tap()
        if type(embedding) is nn.Embedding:
            self.tok_embeddings = _taken_from(net, self.their_paths["tok_embeddings"])
        else:
            self.tok_embeddings = split_off_look_up(embedding, tap)
        self.layers = _taken_from(net, self.their_paths["layers"])
        self.output = ReplayingHead(_taken_from(net, self.their_paths["output"]))
        self.net, self.tap = net, tap
        parent, _, name = self.their_paths["output"].rpartition(".")
        vars(net.get_submodule(parent))[name] = self.tap

        names: dict[Tensor, list[str]] = {}
        for name, p in self.named_parameters(remove_duplicate=False):
            names.setdefault(p, []).append(name)
            p.requires_grad_(name not in findings.untrained)
        self._refuse_to_grow_others(names)
        self._ties = [each for each in names.values() if len(each) > 1]
        for name in findings.unadaptable:
            vars(self.get_submodule(name))["takes_adapter"] = False
        for name in findings.float32_parameters | findings.rounded_buffers:
            path, _, own = name.rpartition(".")
            vars(self.get_submodule(path)).setdefault("other_types", set()).add(own)
        for block in self.layers:  # inside activation checkpointing, which calls it again
            block.forward = partial(self._run_block, block, block.forward)
        self.tok_embeddings.register_forward_hook(self._in_compute_type)
        self.train()

    def _refuse_to_grow_others(self, names: dict[Tensor, list[str]]) -> None:
        sizes = {self.shape.vocab_size, self.shape.config.get("vocab_size", self.shape.vocab_size)}
        for p, (name, *_) in names.items():
            if len(sizes) > 1 and name not in VOCABULARY and sizes.intersection(p.shape[:1]):
                raise self.shape.refusal("Adding tokens", f"Its {name} has a row for each too, and cannot grow.")

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        *,
        head: Head | None = None,
        document_starts: np.ndarray | Tensor | None = None,
        has_target: np.ndarray | None = None,
        grad_scale: Tensor | float = 1.0,
        cache: Sequence[_Cache] | None = None,
        positions: Tensor | None = None,
        attend: Attend | None = None,
    ) -> Tensor | Losses:
        if positions is not None or attend is not None:
            raise self.shape.refusal("Passing `positions` or `attend`", "Leave them out.")
        self.check_length(tokens.size(1) + sum(each.size(1) for each in (cache[0].tokens if cache else ())))
        with quietly(), self._computing(self.net):
            if cache:
                hidden = self._go_on(tokens, cache[0])
            elif document_starts is None:
                hidden = self._hidden(tokens)
            else:
                hidden = self._by_document(tokens, np.array(document_starts.tolist()))
        if isinstance(weight := self.output.weight, DTensor) and "tp" in (weight.device_mesh.mesh_dim_names or ()):
            hidden = DTensor.from_local(hidden, weight.device_mesh["tp"], [Replicate()])
        return self.output(hidden, targets, head or partial(summed_loss, grad_scale=grad_scale), has_target)

    def _hidden(self, tokens: Tensor, kept: _Cache | None = None, **options: Any) -> Tensor:
        """The head's input."""
        dtype = self.compute_dtype or self.output.weight.dtype
        self.tap.weight = tokens.new_empty(0, dtype=dtype)
        # With a cache or a mask, transformers no longer looks for documents in `position_ids`.
        result = self.net(input_ids=tokens, use_cache=kept is not None, **options)
        if kept:
            kept.past = result.cache
        self.output.steps = result.logits.steps
        return result.logits.hidden.to(dtype)

    def _by_document(self, tokens: Tensor, starts: np.ndarray) -> Tensor:
        if not self.findings.packs:
            return run_apart(self._hidden, tokens, starts)
        positions = np.arange(tokens.numel()) - np.repeat(starts[:-1], np.diff(starts))
        return self._hidden(tokens, position_ids=onto(positions, tokens.device).view(tokens.shape))

    def _go_on(self, tokens: Tensor, cache: _Cache) -> Tensor:
        """Recurrent layers go on from their state only a token at a time. So for more, all is read again."""
        cache.tokens.append(tokens)
        if cache.past is not None and tokens.size(1) == 1:
            return self._hidden(tokens, cache, cache=cache.past)
        return self._hidden(torch.cat(cache.tokens, 1), cache if self.findings.caches else None)[:, -tokens.size(1) :]

    def check_length(self, length: int) -> None:
        if self.longest and length > self.longest:
            fix = f"Keep training.seq_len, or a prompt with its answer, to {self.longest} tokens."
            raise self.shape.refusal(f"A sequence of {length} tokens", fix)

    def check_switches(self, **switches: bool) -> None:
        """Those of `[training]` that only our own decoder has."""
        for key, is_on in switches.items():
            if is_on:
                raise self.shape.refusal(f"training.{key}", "Set it to false.")

    def stacked_experts(self) -> set[Tensor]:
        return {p for name, p in self.layers.named_parameters() if "expert" in name and p.ndim > 2 and not is_nf4(name)}

    def _run_block(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._computing(block):
            return forward(*args, **kwargs)

    @contextmanager
    def _computing(self, part: nn.Module) -> Iterator[None]:
        """transformers' code gets its weights as FSDP would give them: plain tensors of the compute type."""
        hidden = []
        try:
            for module in part.modules():
                given = dict(self._given_to(module))
                vars(module).update(given)
                hidden += [(module, name) for name in given]
            yield
        finally:
            for module, name in hidden:
                vars(module).pop(name, None)

    def _given_to(self, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """The tensors that hide its own during a call."""
        dtype, other_types = self.compute_dtype or self.output.weight.dtype, vars(module).get("other_types", ())
        for name, p in module.named_parameters(recurse=False):
            x = vars(module)["for_own_rank"](p) if "for_own_rank" in vars(module) else p
            if x.is_floating_point():
                x = x.to(dtype).float() if name in other_types else x.to(dtype)
            if x is not p:
                yield name, x
        for name, buffer in module.named_buffers(recurse=False):
            if name in other_types and buffer.dtype != dtype:
                yield name, buffer.to(dtype)

    def _in_compute_type(self, embedding: nn.Module, args: Any, x: Tensor) -> Tensor:
        return x.to(self.compute_dtype or x.dtype)

    def train(self, mode: bool = True) -> Self:
        super().train(False)
        self.training = mode
        return self

    def new_cache(self) -> list[_Cache]:
        return [_Cache()]

    def flops(self, lengths: np.ndarray, n_targets: int) -> float:
        """Of the products with the weights alone, since nothing tells how a block mixes positions."""
        tables = {module.weight for module in self.modules() if isinstance(module, nn.Embedding)}
        chosen = getattr(self.net.config, "num_experts_per_tok", None)
        stacks, total = self.stacked_experts(), 0.0
        for p, count in parameter_counts(self).items():
            if p not in tables and p is not self.output.weight:
                share = min(1, chosen / len(p)) if isinstance(chosen, int) and p in stacks else 1
                total += (6 if p.requires_grad else 4) * count * share * int(lengths.sum())
        return total + (6 if self.output.weight.requires_grad else 4) * self.output.weight.numel() * n_targets

    def check_mesh(self, dp: int, tp: int, context_degree: int) -> None:
        self.shape.check_context_parallel_degree(context_degree, dp, tp)
        if tp > 1:
            styles_of(self, tp)
        for names in self._ties:
            blocks = {name.split(".")[1] if name.startswith("layers.") else None for name in names}
            if dp > 1 and len(blocks) > 1:
                raise self.shape.refusal("FSDP", f"Its blocks share {names[0]}, so train it on one rank.")

    def tie_weights(self) -> None:
        for first, *others in self._ties:
            for other in others:
                path, _, name = other.rpartition(".")
                setattr(self.get_submodule(path), name, self.get_parameter(first))

    def allocate(self, device: torch.device | str) -> Self:
        self.to_empty(device=device)
        values = first_buffers(self.shape)
        for full_name, _ in list(self.named_buffers(remove_duplicate=False)):
            path, _, name = full_name.rpartition(".")
            if not is_nf4(name):
                setattr(self.get_submodule(path), name, values[self.hf_name(full_name)].to(device))  # in its own type
        return self

    def init_weights(self, seed: int = 0) -> None:
        """Only for timing a step: a run always loads this model's weights."""
        for p in self.parameters():
            if p.is_floating_point():  # unlike a 4-bit base's bytes
                nn.init.normal_(local(p.detach()), std=0.02)

    def hf_name(self, name: str) -> str:
        """In transformers' module. Its files may have another."""
        part, _, rest = name.partition(".")
        return f"{self.their_paths.get(part, '')}.{rest}".strip(".")

    def hf_names_of(self, name: str) -> list[str]:
        """A tied tensor has several."""
        return [self.hf_name(each) for each in next((names for names in self._ties if name in names), [name])]

    def is_transposed(self, name: str) -> bool:
        """Whether transformers holds this matrix as [inputs, outputs]."""
        return name.endswith(".weight") and self.hf_name(name).removesuffix(".weight") in self._transposed

    def block_activations(self, seq_len: int) -> int:
        """Roughly, and rather too many: the numbers for each token that a block keeps for backward."""
        config = self.net.config
        chosen = getattr(config, "num_experts_per_tok", None) or 1
        stacks, widths = self.stacked_experts(), []
        for block in self.layers:
            linear = [each.in_features + each.out_features for each in block.modules() if isinstance(each, nn.Linear)]
            widths.append(sum(linear) + chosen * sum(sum(p.shape[1:]) for p in block.parameters() if p in stacks))
        scores = 6 * getattr(config, "num_attention_heads", 1) if self.findings.attention == "eager" else 1
        return 2 * max(widths) + scores * seq_len

    def describe(self) -> str:
        return (
            f"transformers {library().__version__}, {self.shape.architecture}, {self.findings.attention} attention, "
            f"documents kept apart by {'their positions' if self.findings.packs else 'a row for each'}"
        )


def _parts_of(net: Any) -> dict[str, str]:
    """The paths of its embedding, its blocks and its head."""
    paths = {module: path for path, module in net.named_modules()}
    embedding, head = net.get_input_embeddings(), net.get_output_embeddings()
    if not isinstance(embedding, nn.Embedding) or type(head) is not nn.Linear:
        raise UserError("it has no single embedding and linear head")
    lists = [module for module in paths if isinstance(module, nn.ModuleList)]
    if not lists:
        raise UserError("it has no list of blocks")
    blocks = max(lists, key=lambda each: sum(p.numel() for p in each.parameters()))
    return {"tok_embeddings": paths[embedding], "layers": paths[blocks], "output": paths[head]}


def _taken_from(net: nn.Module, path: str) -> Any:
    """The net goes on calling that module, but no longer lists it. So each parameter keeps one name."""
    parent_path, _, name = path.rpartition(".")
    parent, module = net.get_submodule(parent_path), net.get_submodule(path)
    delattr(parent, name)
    vars(parent)[name] = module
    return module
