"""From a config to a sharded model: meta device, shard, then memory. No rank ever holds the whole model."""

from dataclasses import replace

import torch
from torch.distributed.device_mesh import DeviceMesh

from torchtrain.config import JobConfig
from torchtrain.config.schema import ModelSection
from torchtrain.errors import UserError
from torchtrain.models import Llama, LlamaConfig
from torchtrain.parallelisms import parallelize_llama

_SIZES = ("dim", "n_layers", "n_heads", "kv_heads", "hidden_dim", "vocab_size", "tie_embeddings")


def shape_of_source(config: ModelSection, source: LlamaConfig) -> LlamaConfig:
    """An existing model's shape, with the overrides that its weights allow, such as RoPE's."""
    for size in _SIZES:
        key = "n_kv_heads" if size == "kv_heads" else size
        if (wanted := getattr(config, key)) not in (None, getattr(source, size)):
            raise UserError(
                f'model.{key} = {wanted}, but model.init_from = "{config.init_from}" has {getattr(source, size)}. '
                f"Remove model.{key}."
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


def build_model(shape: LlamaConfig, config: JobConfig, mesh: DeviceMesh, device: torch.device) -> Llama:
    """A sharded model whose weights are still to be initialised or loaded."""
    with torch.device("meta"):
        model = Llama(shape)
    parallelize_llama(
        model,
        mesh,
        precision=config.training.precision,
        activation_checkpoint=config.training.activation_checkpoint,
        compile=config.training.compile,
        reshard_after_forward=config.parallelism.reshard_after_forward,
        replicate_degree=config.parallelism.data_parallel_replicate_degree,
    )
    return model.to_empty(device=device)
