"""A run's adapters as the folder that peft loads."""

import math
import shutil
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtrain.config.shape import LlamaConfig
from torchtrain.errors import UserError
from torchtrain.hub import Address
from torchtrain.models import new_model
from torchtrain.pretrained.config_json import is_multimodal
from torchtrain.pretrained.frozen_base import BaseRecord
from torchtrain.pretrained.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, read_optional_json, write_json
from torchtrain.pretrained.model_source import CheckpointSource, ModelSource
from torchtrain.pretrained.peft_adapters import (
    EMBEDDING,
    HEAD,
    PREFIX,
    TOKEN_ROWS_SUFFIX,
    names_in_peft,
    turned_for_peft,
)
from torchtrain.pretrained.tensor_names import WITHIN_MULTIMODAL, Layout, StoredTensor
from torchtrain.pretrained.weight_files import refuse_not_finite, save_tensors

_MERGED = "Export it merged, without --adapter."


def write_adapter(source: ModelSource, folder: Path, dtype: torch.dtype) -> None:
    if not isinstance(source, CheckpointSource) or not source.manifest.config.lora.rank:
        raise UserError(f"{source.folder} has no adapters that a run trained with lora.rank. Leave --adapter out.")
    base, revision = _base_name(source)
    adapters = source.adapters
    pairs, lora = adapters.read(source.sizes), adapters.config
    is_within = _is_within_multimodal(source)
    named = names_in_peft(source.shape, Layout(WITHIN_MULTIMODAL if is_within else "model.", stacked=True))
    whole = _whole_modules(source, named)
    stored = {theirs.removesuffix(".weight"): each for theirs, each in named.items() if theirs not in whole}
    adapted = {module: each for module, each in stored.items() if pairs.keys() & each.parts}
    if not adapted:
        raise UserError(f"{source.folder} trained in full a part of each matrix that has an adapter. {_MERGED}")
    stacks = [module for module, each in adapted.items() if each.row_dim]
    # A fused matrix, as Phi has, needs the ranks of all its parts. Servers take only one rank, so zeros fill the rest.
    rank = lora.rank * max(len(pairs.keys() & each.parts) for each in adapted.values())
    tensors = {PREFIX + theirs: x.to(dtype, copy=True) for theirs, x in whole.items()}
    for module, each in adapted.items():
        a, b = _joined(each, pairs, rank)
        if module in stacks:
            module, a, b = _wrapper_of(module, stacks), a.flatten(0, 1), b.permute(1, 2, 0).flatten(1).contiguous()
        tensors |= {f"{PREFIX}{module}.lora_{own}.weight": x.to(dtype) for own, x in (("A", a), ("B", b))}
    with_rows = {module: name for module in stored for name in filter(adapters.has_token_rows, stored[module].parts)}
    for module, name in with_rows.items():  # despite its name, peft's tensor replaces the rows
        rows = source.read_padded(name, torch.empty(source.sizes[name]))[adapters.token_rows]
        tensors[PREFIX + module + TOKEN_ROWS_SUFFIX] = rows.to(dtype)
    refuse_not_finite(tensors)
    targets = [module for module in adapted if module not in stacks]
    kinds = sorted({module.rpartition(".")[2] for module in targets})
    in_every_block = all(module in adapted for module in stored if module.rpartition(".")[2] in kinds)
    # peft would take a short name for the vision tower's matrices too, or for the experts'.
    is_plain = isinstance(source.shape, LlamaConfig) and not (source.shape.n_experts or is_within)
    if in_every_block and is_plain:
        targets = kinds
    alpha = lora.scale * rank
    settings: dict[str, object] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": round(alpha) if math.isclose(alpha, round(alpha)) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": targets,
        "inference_mode": True,
    }
    if stacks:
        settings["target_parameters"] = stacks
    if whole:
        settings["modules_to_save"] = sorted({theirs.rpartition(".")[0] for theirs in whole})
        if EMBEDDING in adapters.whole and HEAD not in source.sizes:
            settings["ensure_weight_tying"] = True
    if with_rows:
        settings["trainable_token_indices"] = {module.rpartition(".")[2]: adapters.token_rows for module in with_rows}
    write_json(folder / ADAPTER_CONFIG, settings)
    save_tensors(tensors, folder / ADAPTER_WEIGHTS)
    shutil.copymode(folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS)  # safetensors ignores the umask


def _is_within_multimodal(source: CheckpointSource) -> bool:
    if untouched := source.untouched():
        return is_multimodal(untouched.config)
    return bool(source.base and "text_config" in read_optional_json(source.base.folder / CONFIG))


def _whole_modules(source: CheckpointSource, named: dict[str, StoredTensor]) -> dict[str, Tensor]:
    """The tensors, by peft's names, of each module in which something has trained in full."""
    assert source.base

    def read(model: ModelSource, name: str) -> Tensor:
        return model.read_padded(name, torch.empty(model.sizes[name], dtype=torch.float32))

    model, base = new_model(source.shape), source.base
    buffers = dict(model.named_buffers())  # a checkpoint has them all, and most never change
    changed = {name for name in source.adapters.whole if name not in buffers}
    changed |= {name for name in source.adapters.whole - changed if not read(source, name).equal(read(base, name))}
    modules = {theirs.rpartition(".")[0] for theirs, each in named.items() if changed & each.parts.keys()}
    whole = {}
    for theirs, each in named.items():
        if above := [module for module in modules if theirs.startswith(f"{module}.")]:
            if each.row_dim or above != [theirs.rpartition(".")[0]]:
                raise UserError(f"{source.folder} trained a part of {above[0]} in full, which peft cannot. {_MERGED}")
            joined = each.join({name: read(source, name) for name in each.parts})
            whole[theirs] = turned_for_peft(source.shape, next(iter(each.parts)), joined)
            if EMBEDDING in each.parts and HEAD not in source.sizes:  # tied
                whole[model.hf_name(HEAD) or HEAD] = joined
    return whole


def _base_name(source: CheckpointSource) -> tuple[str, str | None]:
    """The base's name and revision. Raises UserError unless the base with the adapters alone is this very model."""
    base, record = source.base, BaseRecord.of(source.manifest)
    if base is None or record is None:
        raise UserError(f"{source.folder} was trained without model.init_from, so its adapters have no base. {_MERGED}")
    for key in source.shape.differences(base.shape).keys() - {"vocab_size", "tie_embeddings"}:
        raise UserError(f"{source.folder} changed its base's model.{key}, which an adapter cannot state. {_MERGED}")
    if base.base and base.config and base.config.lora.rank:
        raise UserError(f"{source.folder} started from another run's adapters, which its own would lack. {_MERGED}")
    if record.hub_name:
        address = Address(record.hub_name)
        return address.repo, address.revision
    with suppress(OSError):  # the run's own link stands for the original as long as that is the same
        if (base.folder / CONFIG).samefile(Path(record.folder, CONFIG)):
            return record.folder, None
    return str(base.folder.absolute()), None


def _joined(stored: StoredTensor, pairs: dict[str, tuple[Tensor, Tensor]], rank: int) -> tuple[Tensor, Tensor]:
    """One adapter of this rank for all the parts. Each part's B reads only that part's rows of A."""
    a = torch.cat([pairs[name][0] for name in stored.parts if name in pairs], dim=-2)
    widened, first = {}, 0
    for name, size in stored.parts.items():
        b = pairs[name][1] if name in pairs else torch.empty(*size[:-1], 0)
        widened[name] = F.pad(b, (first, rank - first - b.size(-1)))
        first += b.size(-1)
    return F.pad(a, (0, 0, 0, rank - first)), stored.join(widened)


def _wrapper_of(stack: str, adapted: list[str]) -> str:
    """peft wraps a layer's experts once for each stack: first for gate_up_proj, and around that for down_proj."""
    experts, _, own = stack.rpartition(".")
    return f"{experts}.base_layer" if own == "gate_up_proj" and f"{experts}.down_proj" in adapted else experts
