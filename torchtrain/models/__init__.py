"""The decoder, as plain torch.nn. It says how to split it, but holds no mesh: `parallelisms` does the splitting."""

from torchtrain.config.flavors import FLAVORS
from torchtrain.config.shape import LlamaConfig, RopeScaling
from torchtrain.constants import IGNORE_INDEX
from torchtrain.models.attention import KVCache
from torchtrain.models.language_model import LanguageModel
from torchtrain.models.llama import Llama, new_model
from torchtrain.models.loss import Logits, linear_cross_entropy

__all__ = [
    "FLAVORS",
    "IGNORE_INDEX",
    "KVCache",
    "LanguageModel",
    "Llama",
    "LlamaConfig",
    "Logits",
    "RopeScaling",
    "linear_cross_entropy",
    "new_model",
]
