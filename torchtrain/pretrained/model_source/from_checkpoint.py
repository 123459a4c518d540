"""A model in one of our checkpoints. Frozen weights come from the run's base, and its adapters are merged in.

Where that base was in 4 bits, they are merged into its rounded weights, which gives the model that was trained.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from torchtrain.checkpoint.manifest import TOKENIZER_FOLDER, DamagedCheckpoint, Manifest
from torchtrain.checkpoint.named import saved_tokenizer
from torchtrain.checkpoint.tensors import SavedTensors, listed, model_state
from torchtrain.config.stages import at_step
from torchtrain.datasets import Tokenizer
from torchtrain.errors import UserError
from torchtrain.models import new_model
from torchtrain.models.initialisation import Region, fill_shards, initial_values
from torchtrain.models.language_model import VOCABULARY
from torchtrain.models.lora import is_adapter
from torchtrain.models.nf4 import rounded_to_nf4
from torchtrain.pretrained.model_files import TOKENIZER_CONFIG, read_optional_json
from torchtrain.pretrained.model_source.interface import ModelSource
from torchtrain.pretrained.saved_adapters import QUANTISED, SavedAdapters
from torchtrain.runtime.peers import Peers


class CheckpointSource(ModelSource):
    """Its files are open, so it stays readable if its run prunes it. Whoever opens it sets any `base` that it needs."""

    manifest: Manifest

    def __init__(self, folder: Path, peers: Peers | None, *, own_model: bool) -> None:
        self.folder, self.peers = folder, peers
        with explaining_damage(folder):
            self.saved = SavedTensors(folder, peers, keep_open=True)
            self.manifest = self.saved.manifest
            with self.reading():
                self.shape = self.manifest.shape_for(folder, own_model=own_model)
                self.context_length = context_length_of(folder, self.manifest)
                self._tokenizer = saved_tokenizer(folder, self.manifest)
        self.generation = self.manifest.inherited.get("generation", {})
        self.is_published = self.manifest.inherited.get("published", False)
        self._saved_alone = copy.copy(self.saved)  # with the same open files
        self._saved_alone.peers = None
        self._quantised = set(self.manifest.inherited.get(QUANTISED, []))
        self._names = {name.removeprefix("model.") for name in self.saved.names if name.startswith("model.")}

    @cached_property
    def adapters(self) -> SavedAdapters:
        return SavedAdapters(self._saved_alone, self.manifest, self.sizes)

    @cached_property
    def sizes(self) -> dict[str, torch.Size]:
        if not self.manifest.own_model:
            return super().sizes
        # Only its script can build it, so the files tell. The vocabulary may have outgrown the base's.
        sizes = dict(self.base.sizes) if self.base else {}
        if self.base and self.base.shape.vocab_size < self.shape.vocab_size:
            sizes |= {name: torch.Size([self.shape.vocab_size, sizes[name][1]]) for name in sizes if name in VOCABULARY}
        return sizes | {
            name: self.saved.shapes[f"model.{name}"] for name in sorted(self._names) if not is_adapter(name)
        }

    def load_into(self, model: nn.Module) -> None:
        if self.base or self.manifest.config.lora.rank:
            self.load_shards(model_state(model))
        else:
            with explaining_damage(self.folder):
                self.saved.read({"model": model_state(model)})

    def load_shards(self, tensors: dict[str, Tensor]) -> None:
        trained, frozen = self._trained_and_frozen(tensors)
        if self.base and frozen:
            self.base.load_padded(frozen)
        with explaining_damage(self.folder):
            self.saved.read({"model": trained}, strict=False)
        with self.reading(), explaining_damage(self.folder):
            self._fill_quantised(tensors)
            self.adapters.merge_into(tensors)

    def read_whole(self, tensors: dict[str, Tensor]) -> None:
        # A merged weight is rounded once, after the merge. So it is read in float32 first, one at a time.
        rounded = {name for name, x in tensors.items() if self.adapters.changes(name) and x.dtype != torch.float32}
        self._read_merged({name: x for name, x in tensors.items() if name not in rounded})
        for name in rounded:
            exact = torch.empty(self.sizes[name], dtype=torch.float32)
            self._read_merged({name: exact})
            tensors[name].copy_(exact)

    def _read_merged(self, tensors: dict[str, Tensor]) -> None:
        trained, frozen = self._trained_and_frozen(tensors)
        if self.base and frozen:
            grown = {name for name, x in frozen.items() if x.shape != self.base.sizes[name]}
            self.base.read_whole({name: x for name, x in frozen.items() if name not in grown})
            for name in grown:
                self.base.read_padded(name, frozen[name])
        with explaining_damage(self.folder):
            self._saved_alone.read({"model": trained}, strict=False)
            self._fill_quantised(tensors)
            self.adapters.merge_into(tensors)

    def _fill_quantised(self, tensors: dict[str, Tensor]) -> None:
        def rounded(name: str, region: Region) -> Tensor:
            whole_rows = (*region[:-1], slice(0, self.sizes[name][-1]))
            if self.base:
                rows = self.base.read_region(name, whole_rows)
            else:
                rows = initial_values(new_model(self.shape), self.manifest.config.training.seed, name, whole_rows)
            return rounded_to_nf4(rows.to(tensors[name].device))[..., region[-1]]

        fill_shards(((name, x) for name, x in tensors.items() if name in self._quantised), rounded)

    def _trained_and_frozen(self, tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Those that the checkpoint must have, and those that its base must."""
        # A call may ask for only some of the tensors, so what is left over is found from the whole model.
        left_over = listed("also has", {name for name in self._names - self.sizes.keys() if not is_adapter(name)})
        if left_over:
            raise UserError(f"{self.folder} {left_over[0]}, which the model lacks. Use the code that trained it.")
        tensors = {name: x for name, x in tensors.items() if name not in self._quantised}
        frozen = {name: x for name, x in tensors.items() if self.base and name not in self._names}
        return {name: x for name, x in tensors.items() if name not in frozen}, frozen

    @property
    def tokenizer_path(self) -> Path:
        return self.folder / TOKENIZER_FOLDER

    def _load_tokenizer(self) -> Tokenizer:
        return self._tokenizer


@contextmanager
def explaining_damage(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except DamagedCheckpoint as damage:
        raise UserError(f"{checkpoint} is damaged: {damage}. Name another checkpoint's folder.") from None
    except OSError as error:
        raise UserError(f"cannot read {checkpoint}: {error}. Try again.") from None


def context_length_of(checkpoint: Path, manifest: Manifest) -> int:
    """A fine-tuning on short sequences does not shorten the context."""
    context = manifest.inherited.get("context_length", 0)
    if not context and manifest.config.model.init_from:  # with no record of its source, the tokenizer may tell
        stated = read_optional_json(checkpoint / TOKENIZER_FOLDER / TOKENIZER_CONFIG).get("model_max_length")
        context = stated if isinstance(stated, int) and stated < 10**9 else 0  # transformers writes 1e30 for "unknown"
    scaling = manifest.shape.rope_scaling
    if scaling and scaling.type != "linear":
        original = scaling.original_max_position_embeddings
        # Llama 3.2 states less than its scaling reaches. Qwen3 states more than the original that its YaRN is given.
        if context <= original or (scaling.type == "yarn" and manifest.config.model.rope_scaling):
            context = max(context, round(scaling.factor * original))  # this run brought the scaling
    return max(context, at_step(manifest.config, manifest.progress.step).training.seq_len)
