"""A model that the user's function builds, made ready to train, and the random numbers that it may draw."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from torchtrain.checkpoint.tensors import listed, model_state
from torchtrain.config import JobConfig
from torchtrain.config.any_shape import Shape
from torchtrain.config.model import ModelSection
from torchtrain.config.schema import Precision
from torchtrain.config.shape import LlamaConfig
from torchtrain.errors import UserError
from torchtrain.models import LanguageModel
from torchtrain.models.initialisation import fill_shards, initial_values
from torchtrain.models.lora import is_adapter
from torchtrain.models.nf4 import is_nf4, nf4_layers
from torchtrain.parallelisms.adapting import adapt_once, adapting
from torchtrain.parallelisms.context import context_mesh
from torchtrain.pretrained.model_source import ModelSource
from torchtrain.startup.build import adapt, build_model, shard_model
from torchtrain.startup.honoured import honour_keys, precision_of

BuildModel = Callable[[JobConfig, int, DeviceMesh], nn.Module]


class _SettledModel(ModelSection):
    """`[model]` with the shape that the start has worked out, from `init_from` or a checkpoint and the tokenizer."""

    _shape: Shape

    def shape(self, base: LlamaConfig | None = None) -> LlamaConfig:
        return cast(LlamaConfig, self._shape) if base is None else super().shape(base)


def seed_torch(seed: int, step: int = 0, dp_rank: int = 0) -> None:
    """Dropout then needs no state in a checkpoint. tp peers draw alike, since they must compute alike."""
    torch.manual_seed(int(np.random.SeedSequence(seed, spawn_key=(step, dp_rank)).generate_state(1, np.uint64)[0]))


def make_model(
    build: BuildModel | None,
    shape: Shape,
    config: JobConfig,
    mesh: DeviceMesh,
    device: torch.device,
    token_rows: Sequence[int] = (),
) -> nn.Module:
    """The user's model, with its first weights. Without `build`, ours, whose weights are still to be filled."""
    if build is None:
        return build_model(shape, config, mesh, device, token_rows)
    model, seed = shard_own_model(build, shape, config, mesh, token_rows), config.training.seed
    if not any(p.is_meta for p in model.parameters()):
        model.to(device)
    elif callable(init_weights := getattr(model, "init_weights", None)):
        to_empty(model, device)
        init_weights(seed)  # on a resume too, for the buffers that no checkpoint holds
    else:
        raise UserError("the model is on the meta device, so it needs a method init_weights(seed) that fills it.")
    if config.lora.rank:
        adapters = [(name, p) for name, p in model.named_parameters() if is_adapter(name)]
        fill_shards(adapters, partial(initial_values, model, seed))
    return model


def shard_own_model(
    build: BuildModel, shape: Shape, config: JobConfig, mesh: DeviceMesh, token_rows: Sequence[int] = ()
) -> nn.Module:
    """What `build` returns, with every key of the config applied, or else refused."""
    adapted: list[nn.Module] = []

    def adapt_in_time(model: nn.Module, precision: Precision) -> None:
        if not _has_fsdp(model):
            as_given = config.replace({"training.precision": precision})
            adapt(cast(LanguageModel, model), as_given, mesh.device_type, token_rows)  # which takes any module
            adapted.append(model)

    with adapting(adapt_in_time):
        model = call_build(build, shape, config, mesh)
        if _is_left_to_us(model):
            with adapting(lambda *_: adapted.append(model)):  # `shard_model` sees to it
                shard_model(model, config, mesh, token_rows)  # type: ignore[arg-type]
        else:
            adapt_once(model, precision_of(model))  # type: ignore[arg-type]
    if (config.lora.rank or config.model.freeze) and adapted != [model]:
        raise UserError(
            f"{'lora.rank' if config.lora.rank else 'model.freeze'} must be applied before FSDP takes the parameters. "
            "Shard the model with one call of apply_fsdp or parallelize_llama, on the module that you return."
        )
    for module in model.modules():
        if config.checkpoint.enable and type(module).get_extra_state is not nn.Module.get_extra_state:
            raise UserError(
                f"no checkpoint would hold {type(module).__name__}.get_extra_state(). Use a buffer instead."
            )
    honour_keys(model, config, mesh)
    return model


def call_build(build: BuildModel, shape: Shape, config: JobConfig, mesh: DeviceMesh) -> nn.Module:
    section = _SettledModel.model_construct(config.model.model_fields_set, **dict(config.model))
    section._shape = shape
    seed_torch(config.training.seed)  # so that every rank builds the same weights, and keeps its shard of them
    model = build(config.model_copy(update={"model": section}), shape.vocab_size, mesh)
    if not isinstance(model, nn.Module):
        raise UserError(f"the function that builds the model returned {type(model).__name__}, not an nn.Module.")
    return model


def refuse_other_tensors(model: nn.Module, source: ModelSource) -> None:
    """Adapters are loaded, or merged, a part of the model at a time, which would not notice."""
    names = {name for name in model_state(model) if not (is_adapter(name) or is_nf4(name))} | nf4_layers(model).keys()
    if faults := listed("lacks", names - source.sizes.keys()) + listed("also has", source.sizes.keys() - names):
        raise UserError(f"{source.folder} {', and '.join(faults)}. Load it with the model that saved it.")


def to_empty(model: nn.Module, device: torch.device | str) -> nn.Module:
    """torch's own would make two parameters of a tied one."""
    before = dict(model.named_parameters(remove_duplicate=False))
    first_names = {p: name for name, p in model.named_parameters()}
    model.to_empty(device=device)
    for name, p in before.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_parameter(first_names[p]))
    return model


def _has_fsdp(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules())


def _is_left_to_us(model: nn.Module) -> bool:
    """A `LanguageModel` that no helper has touched says itself how to shard it."""
    if not isinstance(model, LanguageModel) or model.compute_dtype or context_mesh(model):
        return False
    return not any(isinstance(p, DTensor) for p in model.parameters())
