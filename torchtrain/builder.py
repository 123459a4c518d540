"""From a config to a sharded model: meta device, shard, then memory. No rank ever holds the whole model."""

from dataclasses import replace
from functools import partial

import torch
from torch.distributed.device_mesh import DeviceMesh

from torchtrain.config import JobConfig
from torchtrain.config.model import ModelSection
from torchtrain.errors import UserError
from torchtrain.models import Llama, LlamaConfig
from torchtrain.models.initialisation import fill_shards, initial_values
from torchtrain.parallelisms import parallelize_llama

# What may change under existing weights. Any other field of the shape, also a new one, may not.
_FREE = ("norm_eps", "rope_theta", "rope_scaling", "depth_init")


def shape_of_source(config: ModelSection, source: LlamaConfig) -> LlamaConfig:
    """An existing model's shape, with the overrides that its weights allow, such as RoPE's."""
    for key, value in (vars(source) | {"n_kv_heads": source.kv_heads}).items():
        if key not in _FREE and (wanted := getattr(config, key)) not in (None, value):
            raise UserError(
                f'model.{key} = {wanted}, but model.init_from = "{config.init_from}" has {value}. Remove model.{key}.'
            )
    return config.shape(source)


def fit_vocabulary(shape: LlamaConfig, config: ModelSection, n_pieces: int) -> LlamaConfig:
    """The embedding gets a row for each of the tokenizer's pieces, unless the config or `init_from` says more."""
    if config.vocab_size is None and config.init_from is None:
        return replace(shape, vocab_size=n_pieces)
    if n_pieces > shape.vocab_size:
        mend = "Use that model's tokenizer." if config.init_from else f"Remove it, or raise it to {n_pieces}."
        origin = f' in model.init_from = "{config.init_from}"' if config.init_from else ""
        raise UserError(
            f"the tokenizer has {n_pieces} pieces, more than the embedding's rows: "
            f"model.vocab_size = {shape.vocab_size}{origin}. {mend}"
        )
    return shape


def new_model(shape: LlamaConfig) -> Llama:
    """The whole model, on the meta device. Every command starts from this, so what is added here reaches them all."""
    return Llama.on_meta(shape)


def allocate(model: Llama, device: torch.device | str) -> Llama:
    """Memory for the weights. Buffers get their values now, since a checkpoint holds only the persistent ones."""
    fill_shards(model.to_empty(device=device).named_buffers(), partial(initial_values, model, 0))
    return model


def build_model(shape: LlamaConfig, config: JobConfig, mesh: DeviceMesh, device: torch.device) -> Llama:
    """A sharded model whose weights are still to be initialised or loaded."""
    model = new_model(shape)
    parallelize_llama(
        model,
        mesh,
        precision=config.training.precision,
        activation_checkpoint=config.training.activation_checkpoint,
        compile=config.training.compile,
        reshard_after_forward=config.parallelism.reshard_after_forward,
        replicate_degree=config.parallelism.data_parallel_replicate_degree,
    )
    return allocate(model, device)
