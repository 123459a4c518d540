"""Which of our tensors each tensor in Hugging Face's files holds, and in what order."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torchtrain.checkpoint.tensors import model_state
from torchtrain.config.families import FAMILIES
from torchtrain.config.shape import LlamaConfig
from torchtrain.errors import UserError
from torchtrain.models import new_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
WITHIN_MULTIMODAL = "model.language_model."  # where the text model is in transformers' multimodal classes


@dataclass(frozen=True)
class Layout:
    """The ways in which the files of one model may differ."""

    text: str = "model."  # how the text model's names begin
    head: str = "lm_head."
    stacked: bool = False  # a layer's experts are two tensors, and not three for each expert

    @classmethod
    def of(cls, names: Collection[str]) -> "Layout":
        stacked = any(".experts.gate_up_proj" in name and not name.startswith("mtp.") for name in names)
        if any(name.startswith("language_model.model.") for name in names):
            return cls("language_model.model.", "language_model.lm_head.", stacked)
        if any(name.startswith(WITHIN_MULTIMODAL) for name in names):
            return cls(WITHIN_MULTIMODAL, stacked=stacked)
        return cls(stacked=stacked)

    def renamed(self, name: str) -> str:
        """From its name in a model of text alone."""
        first, _, rest = name.partition(".")
        return {"model": self.text, "lm_head": self.head}.get(first, f"{first}.") + rest


@dataclass
class StoredTensor:
    """The rows of our `parts`, one part after another. Of stacks of experts, that holds within each expert."""

    parts: dict[str, torch.Size] = field(default_factory=dict)
    row_dim: int = 0
    heads: int = 1  # above 1, the parts take turns, a head at a time
    expert: int | None = None  # it is only this expert's matrix of its one part

    @property
    def size(self) -> torch.Size:
        size = list(next(iter(self.parts.values())))
        size[self.row_dim] = sum(part[self.row_dim] for part in self.parts.values())
        return torch.Size(size if self.expert is None else size[1:])

    def join(self, ours: Mapping[str, Tensor]) -> Tensor:
        parts = [ours[name] for name in self.parts]
        if len(parts) == 1:
            return parts[0] if self.expert is None else parts[0][self.expert]
        if self.heads > 1:
            return torch.cat([part.unflatten(0, (self.heads, -1)) for part in parts], dim=1).flatten(0, 1)
        return torch.cat(parts, dim=self.row_dim)

    def split(self, theirs: Tensor) -> dict[str, Tensor]:
        """The reverse of `join`. Of one expert's matrix, that matrix."""
        if len(self.parts) == 1:
            return dict.fromkeys(self.parts, theirs)
        dim = self.row_dim
        by_head = theirs.unflatten(dim, (self.heads, -1))
        parts = by_head.split([size[dim] // self.heads for size in self.parts.values()], dim + 1)
        return {name: part.flatten(dim, dim + 1) for name, part in zip(self.parts, parts, strict=True)}

    def rows_of(self, name: str, rows: slice) -> list[slice]:
        """Where these rows of one part are."""
        per_head = {part: size[self.row_dim] // self.heads for part, size in self.parts.items()}
        own, total = per_head[name], sum(per_head.values())
        before = sum(list(per_head.values())[: list(per_head).index(name)])
        found = []
        for head in range(rows.start // own, (rows.stop - 1) // own + 1):
            first, last = max(rows.start - head * own, 0), min(rows.stop - head * own, own)
            found.append(slice(head * total + before + first, head * total + before + last))
        return found


def stored_as(shape: LlamaConfig, layout: Layout | None = None) -> dict[str, StoredTensor]:
    """By their names. With no `layout`, it is that of the family's published models of text alone."""
    family, model = FAMILIES[shape.family], new_model(shape)
    layout = layout or Layout(stacked=family.stacked_experts)
    stored: dict[str, StoredTensor] = {}
    for name, x in model_state(model).items():
        theirs = model.hf_name(name)
        if theirs is None:
            raise UserError(f"the model has {name}, which {family.architecture} lacks. Give it a name in `hf_names`.")
        theirs = layout.renamed(theirs)
        layer, is_experts, matrix = theirs.partition(".experts.")
        if not is_experts:
            heads = shape.n_heads if shape.attention_gate and ".q_proj." in theirs else 1
            stored.setdefault(theirs, StoredTensor(heads=heads)).parts[name] = x.shape
        elif layout.stacked:
            stack = "down_proj" if matrix.startswith("down_proj") else "gate_up_proj"
            stored.setdefault(f"{layer}.experts.{stack}", StoredTensor(row_dim=1)).parts[name] = x.shape
        else:
            stored |= {f"{layer}.experts.{i}.{matrix}": StoredTensor({name: x.shape}, expert=i) for i in range(len(x))}
    return stored
