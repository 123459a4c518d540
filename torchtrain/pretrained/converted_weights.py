"""The files of a model that runs through transformers, whose own tables say how they differ from its module.

Those tables are private to transformers, and no other file uses them.
"""

import copy
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtrain.checkpoint.tensors import listed, model_state
from torchtrain.config.any_shape import TransformersShape
from torchtrain.errors import UserError
from torchtrain.models.backend.net import new_net, quietly, reason
from torchtrain.models.backend.proof import proven_model
from torchtrain.models.initialisation import Region
from torchtrain.pretrained.model_files import CONFIG, read_json
from torchtrain.pretrained.weight_files import opened, refuse_not_finite, weight_files, write_shards

# What older versions stored and all now compute, and the layers that predict further tokens.
_UNUSED = (r"inv_freq$", r"position_ids$", r"\.(masked_bias|causal_mask)$", r"(attn|attention)\.bias$", r"(^|\.)mtp\.")
_TEXT_MODEL = re.compile(r"^(model\.)?(language|text)_model\.(model\.|(?=lm_head))?")


class ConvertedWeights:
    """A model's files, whose headers have been checked against its shape. It is used as `Weights` is."""

    def __init__(self, folder: Path, shape: TransformersShape) -> None:
        self.folder, self._model, self._net = folder, proven_model(shape), new_net(shape)
        self._files: dict[str, Path] = {}
        self._sizes: dict[str, list[int]] = {}
        for path in (folder / name for name in weight_files(folder)):
            with opened(path) as file:
                for key in file.keys():  # noqa: SIM118 (not a dictionary)
                    self._files[key], self._sizes[key] = path, file.get_slice(key).get_shape()
                    if file.get_slice(key).get_dtype().startswith(("F8", "F4", "I8")):
                        raise UserError(f"{path}: {key} is quantised. Use the model's unquantised release.")
        self._plain: dict[str, str] = {}  # for a tensor of the module: its key in the files
        self._converted: dict[str, tuple[str, Any]] = {}  # or else the first tensor that its converter makes, and that
        try:
            sizes, left_over = self._find_tensors()
        except Exception as error:
            raise UserError(f"transformers cannot convert the weights in {folder}: {reason(error)}.") from None
        self._check(sizes, left_over)

    def _find_tensors(self) -> tuple[dict[str, list[int]], list[str]]:
        """The size of each tensor that the files give the module, and the keys that give it none."""
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        table, state, prefix = (
            get_model_conversion_mapping(self._net),
            self._net.state_dict(),
            self._net.base_model_prefix,
        )
        renamings = [each for each in table if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in table if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        is_multimodal = "text_config" in read_json(self.folder / CONFIG)
        sizes, left_over, groups = {}, [], dict[str, Any]()
        for key in sorted(self._files, key=loading.dot_natural_key):
            own = _TEXT_MODEL.sub("model.", key).replace("model.lm_head", "lm_head") if is_multimodal else key
            name, pattern = loading.rename_source_key(own, renamings, converters, prefix, state)
            if name not in state and own in state:
                name, pattern = own, None
            if name not in state:
                if not is_multimodal or own != key:
                    left_over.append(name)
            elif pattern is None:
                self._plain[name], sizes[name] = key, self._sizes[key]
            else:
                if name not in groups:
                    groups[name] = copy.deepcopy(by_pattern[pattern])
                groups[name].add_tensor(name, key, pattern, key)  # a key holds its tensor's place
        for group in groups.items():
            for name, x in self._convert(*group, lambda key: torch.empty(self._sizes[key], device="meta")).items():
                self._converted[name], sizes[name] = group, list(x.shape)
        return sizes, left_over

    def _check(self, sizes: dict[str, list[int]], left_over: list[str]) -> None:
        state, missing = self._net.state_dict(), set()
        for ours in model_state(self._model):
            names = self._model.hf_names_of(ours)
            if not sizes.keys() & names:
                missing.add(names[0])
            for name in sizes.keys() & names:
                if sizes[name] != (size := list(state[name].shape)):
                    raise UserError(f"{self.folder}: {name} has shape {sizes[name]}, but {CONFIG} makes it {size}.")
        unused = "|".join([*_UNUSED, *(self._net._keys_to_ignore_on_load_unexpected or ())])
        extra = {name for name in left_over if not re.search(unused, name)}
        if faults := listed("lacks", missing) + listed("also has", extra):
            raise UserError(
                f"{self.folder} {', and '.join(faults)}, so it is not the model that its {CONFIG} describes. "
                "Copy the model again, or use its unquantised release."
            )

    def read(self, name: str, region: Region = ()) -> Tensor:
        """One region of one of our tensors."""
        stored = [each for each in self._model.hf_names_of(name) if each in self._plain or each in self._converted]
        if self._model.is_transposed(name):
            return self._read(stored[0], region[::-1]).T
        first, *others = (self._read(each, region) for each in stored)
        if not all(torch.equal(first, other) for other in others):
            raise UserError(f"{self.folder / CONFIG} ties {' to '.join(stored)}, but they differ. Untie them there.")
        return first

    def _read(self, name: str, region: Region) -> Tensor:
        if name in self._plain:
            return self._stored(self._plain[name], region)
        first, converter = self._converted[name]
        if region and _only_stacks(converter):  # then a rank reads its own experts alone
            return self._convert(first, converter, self._stored, region[0])[name][:, *region[1:]]
        return self._convert(first, converter, self._stored)[name][region]

    def _stored(self, key: str, region: Region = ()) -> Tensor:
        with opened(self._files[key]) as file:
            return file.get_slice(key)[region] if region else file.get_tensor(key)

    def _convert(
        self, first: str, converter: Any, read: Callable[[str], Tensor], part: slice = slice(None)
    ) -> dict[str, Tensor]:
        filled = copy.copy(converter)
        filled.collected_tensors = {
            pattern: [read(key) for key in keys[part]] for pattern, keys in converter.collected_tensors.items()
        }
        results = filled.convert(first, model=self._net, config=self._net.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}


def _only_stacks(converter: Any) -> bool:
    """Whether row i of the result comes from the i-th key of each pattern, and from no other."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def write_converted(
    folder: Path,
    shape: TransformersShape,
    fill: Callable[[dict[str, Tensor]], None],
    dtype: torch.dtype,
    shard_bytes: int,
) -> None:
    """As `write_weights`, in the layout of `save_pretrained`. A block is never split, and buffers keep their types."""
    from transformers.core_model_loading import revert_weight_conversion

    model, net = proven_model(shape), new_net(shape)
    parameters = dict(model.named_parameters())
    parts: dict[str, dict[str, Tensor]] = {}
    for name, x in model_state(model).items():
        part = name.split(".")[1] if name.startswith("layers.") else name.partition(".")[0]
        parts.setdefault(part, {})[name] = x.to(dtype) if name in parameters else x
    shards: list[dict[str, Tensor]] = []
    room = 0
    for tensors in parts.values():
        size = sum(x.nbytes for x in tensors.values())
        if size > room:
            shards.append({})
            room = shard_bytes
        shards[-1] |= tensors
        room -= size

    def filled(shard: dict[str, Tensor]) -> dict[str, Tensor]:
        tensors = {name: torch.empty_like(x, device="cpu") for name, x in shard.items()}
        fill(tensors)
        refuse_not_finite({name: x for name, x in tensors.items() if name in parameters})
        tensors = {model.hf_name(name): x.T if model.is_transposed(name) else x for name, x in tensors.items()}
        with quietly():
            return {name: x.contiguous() for name, x in revert_weight_conversion(net, tensors).items()}

    write_shards(folder, [partial(filled, shard) for shard in shards])
