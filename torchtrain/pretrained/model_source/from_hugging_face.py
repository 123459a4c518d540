"""A model in transformers' format: config.json and safetensors files."""

import logging
from functools import cached_property
from pathlib import Path

from torch import Tensor, nn

from torchtrain.checkpoint.tensors import listed, model_state
from torchtrain.config.any_shape import TransformersShape
from torchtrain.datasets import Tokenizer, load_tokenizer
from torchtrain.errors import UserError
from torchtrain.models.initialisation import Region, fill_shards
from torchtrain.pretrained.backend_choice import read_shape
from torchtrain.pretrained.config_json import read_generation, text_config
from torchtrain.pretrained.converted_weights import ConvertedWeights
from torchtrain.pretrained.model_files import CONFIG, MERGED_INTO, SENTENCEPIECE, TOKENIZER, read_json
from torchtrain.pretrained.model_source.interface import ModelSource
from torchtrain.pretrained.tokenizer_files import has_tokenizer
from torchtrain.pretrained.untouched import Untouched
from torchtrain.pretrained.weight_files import Weights
from torchtrain.runtime.peers import Peers

logger = logging.getLogger(__name__)


class HuggingFaceSource(ModelSource):
    def __init__(self, folder: Path, peers: Peers | None, backend: str = "auto") -> None:
        self.folder, self.peers = folder, peers
        with self.reading():
            self.shape, self.context_length = read_shape(folder, backend)
            self.generation = read_generation(folder)
            if isinstance(self.shape, TransformersShape):
                self._weights: Weights | ConvertedWeights = ConvertedWeights(folder, self.shape)
                return
            self._weights = Weights(folder, self.shape)
            for key, dropout in text_config(read_json(folder / CONFIG)).items():
                if key in ("attention_dropout", "resid_pdrop", "embd_pdrop") and dropout:
                    logger.warning(f"{folder / CONFIG} has {key} = {dropout}, but torchtrain trains with no dropout")

    def load_into(self, model: nn.Module) -> None:
        state = model_state(model)
        unlike = {name for name, _ in self.sizes.items() ^ {(name, x.shape) for name, x in state.items()}}
        if faults := listed("differ in", unlike):
            raise UserError(f"the model and {self.folder} {faults[0]}. Load it into a model of that shape.")
        self.load_shards(state)

    def load_shards(self, tensors: dict[str, Tensor]) -> None:
        with self.reading():
            fill_shards(tensors.items(), self._weights.read)

    def read_whole(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            tensor.copy_(self._weights.read(name))

    def untouched(self) -> Untouched | None:
        if isinstance(self._weights, Weights) and self._weights.has_untouched:
            return Untouched(self.folder, self._weights.layout)
        return None

    def read_region(self, name: str, region: Region) -> Tensor:
        return self._weights.read(name, region)

    @property
    def is_merged_into_nf4(self) -> bool:
        if isinstance(self.shape, TransformersShape):
            return self.shape.config.get(MERGED_INTO) == "nf4"
        return text_config(read_json(self.folder / CONFIG)).get(MERGED_INTO) == "nf4"

    @cached_property  # finding it may mean loading it
    def tokenizer_path(self) -> Path | None:
        return self.folder if has_tokenizer(self.folder) else None

    def _load_tokenizer(self) -> Tokenizer:
        if self.tokenizer_path is None:
            raise no_tokenizer(self.folder)
        return load_tokenizer(self.tokenizer_path)


def no_tokenizer(folder: Path) -> UserError:
    return UserError(f"{folder} has no {TOKENIZER} or {SENTENCEPIECE}. Copy the model's tokenizer there.")
