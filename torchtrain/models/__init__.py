"""Llama as plain torch.nn. Nothing here knows a mesh."""

from torchtrain.config.model import FLAVORS, LlamaConfig, RopeScaling
from torchtrain.models.attention import KVCache
from torchtrain.models.llama import Llama
from torchtrain.models.loss import IGNORE_INDEX, linear_cross_entropy

__all__ = ["FLAVORS", "IGNORE_INDEX", "KVCache", "Llama", "LlamaConfig", "RopeScaling", "linear_cross_entropy"]
