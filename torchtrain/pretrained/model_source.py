"""Models that exist already, as `model.init_from` and the commands name them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from torchtrain.builder import new_model
from torchtrain.checkpoint.manifest import TOKENIZER_FOLDER, DamagedCheckpoint, Manifest, read_manifest, verify_files
from torchtrain.checkpoint.named import checkpoint_at, is_checkpoint
from torchtrain.checkpoint.tensors import listed, model_state, read_tensors, saved_names
from torchtrain.config import JobConfig
from torchtrain.datasets import Tokenizer, load_tokenizer
from torchtrain.datasets.hub_files import is_hub_name
from torchtrain.errors import UserError
from torchtrain.models import LlamaConfig
from torchtrain.pretrained.config_json import read_config, read_generation
from torchtrain.pretrained.download import download_model
from torchtrain.pretrained.folder import (
    CONFIG,
    SENTENCEPIECE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    read_json,
    read_optional_json,
)
from torchtrain.pretrained.tokenizer_files import has_tokenizer
from torchtrain.pretrained.weight_files import Weights
from torchtrain.runtime.environment import Ranks
from torchtrain.runtime.peers import Peers

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    shape: LlamaConfig
    context_length: int
    generation: dict[str, Any]  # as `read_generation` gives it
    load_into: Callable[[nn.Module], None]  # fills this rank's shards; all ranks call it
    fill: Callable[[dict[str, Tensor]], None]  # fills whole tensors, named as parameters, with no other rank
    config: JobConfig | None = None  # of the run that made it, if that was ours

    @property
    def inherited(self) -> dict[str, Any]:
        """For the checkpoints of a run that starts from this model, and that may outlive it."""
        return {"context_length": self.context_length, "generation": self.generation}

    @cached_property  # finding it may mean loading it
    def tokenizer_path(self) -> Path | None:
        return _tokenizer_in(self.folder)

    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.tokenizer_path or _no_tokenizer(self.folder))
        if tokenizer.vocab_size > self.shape.vocab_size:
            raise UserError(
                f"the tokenizer in {self.folder} has {tokenizer.vocab_size} pieces, but the model only "
                f"{self.shape.vocab_size}. Put the model's own tokenizer there."
            )
        return tokenizer

    def stop_ids(self, tokenizer: Tokenizer) -> list[int]:
        """The ends of a text, and the token that training puts after a response, which a chat template may choose."""
        ends = [tokenizer.eos_id, *self.generation.get("eos_token_id", [])]
        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        with suppress(UserError):  # a template that we cannot render does not keep a model from plain text
            ends += [segment.content for segment in tokenizer.chat.segments(exchange) if segment.is_target][-1:]
        return list(dict.fromkeys(token for token in ends if isinstance(token, int)))


def open_source(name: str, peers: Peers | None = None, *, own_model: bool = False) -> ModelSource:
    """A run, a checkpoint, a Hugging Face folder or a hub name. All `peers` call this; None needs no process group.

    A checkpoint of a user's own model is refused, unless the caller brings its `own_model` to load it into.
    """
    folder = _find_on_each_node(name, peers)
    with _together(peers, f"read {name}"):
        if is_checkpoint(folder):
            return _open_checkpoint(folder, peers, own_model)
        return _open_hugging_face(folder, peers)


def tokenizer_of(name: str) -> Path:
    """The model's tokenizer, found with no process group and no weights."""
    folder = _find(name, weights=False)
    return _tokenizer_in(folder) or _no_tokenizer(folder)


def _find_on_each_node(name: str, peers: Peers | None) -> Path:
    """One rank looks for its whole node, since the hub limits requests and a large job has hundreds of ranks."""
    looks = peers is None or peers.rank == 0 or Ranks.from_environment().local_rank == 0
    with _together(peers, f"find {name}"):
        own = _find(name, weights=True) if looks else None
    answers = peers.gather(own) if peers else [own]
    # A checkpoint or a commit may be published between two nodes' looks, and each would load a part of its own.
    if len(versions := {folder.name for folder in answers if folder}) > 1:
        raise UserError(f"the nodes take {name} for {' and '.join(sorted(versions))}. Name one, or try again.")
    return next(filter(None, reversed(answers[: peers.rank + 1 if peers else 1])))


def _find(name: str, *, weights: bool) -> Path:
    """The folder of a checkpoint or of a Hugging Face model."""
    if is_hub_name(name):
        return download_model(name, weights=weights)
    place = Path(name).expanduser()
    if checkpoint := checkpoint_at(place):
        return checkpoint
    if (place / CONFIG).exists():
        return place
    fault = f"has no checkpoint and no {CONFIG}" if place.is_dir() else "is not a folder"
    raise UserError(
        f"{name} {fault}. Name a dump folder, a checkpoint, a Hugging Face model's folder or a hub name "
        "(owner/name, or hf://owner/name where owner is a folder here)."
    )


def _open_checkpoint(folder: Path, peers: Peers | None, own_model: bool) -> ModelSource:
    try:
        manifest = read_manifest(folder)
        verify_files(folder, manifest, *((peers.rank, peers.size) if peers else ()))
    except DamagedCheckpoint as damage:
        raise UserError(f"{folder} is damaged: {damage}. Name another checkpoint's folder.") from None
    shape = manifest.shape if own_model else manifest.llama_shape(folder)

    def fill(tensors: dict[str, Tensor]) -> None:
        # These may be only some of the tensors, so what is left over is found from the whole model.
        saved = {name.removeprefix("model.") for name in saved_names(folder) if name.startswith("model.")}
        if left_over := listed("also has", saved - model_state(new_model(shape)).keys()):
            raise UserError(f"{folder} {left_over[0]}, which the model lacks. Use the code that trained it.")
        read_tensors({"model": tensors}, folder, None, strict=False)

    def load_into(model: nn.Module) -> None:
        read_tensors({"model": model_state(model)}, folder, peers)

    context, generation = _context_of(folder, manifest), manifest.inherited.get("generation", {})
    return ModelSource(folder, shape, context, generation, load_into, fill, manifest.config)


def _context_of(checkpoint: Path, manifest: Manifest) -> int:
    """A fine-tuning on short sequences does not shorten the context."""
    context = manifest.inherited.get("context_length", 0)
    if not context and manifest.config.model.init_from:  # with no record of its source, the tokenizer may tell
        stated = read_optional_json(checkpoint / TOKENIZER_FOLDER / TOKENIZER_CONFIG).get("model_max_length")
        context = stated if isinstance(stated, int) and stated < 10**9 else 0  # transformers writes 1e30 for "unknown"
    if (scaling := manifest.shape.rope_scaling) and context <= scaling.original_max_position_embeddings:
        context = round(scaling.factor * scaling.original_max_position_embeddings)  # this run brought the scaling
    return max(context, manifest.config.training.seq_len)


def _open_hugging_face(folder: Path, peers: Peers | None) -> ModelSource:
    shape, context = read_config(folder)
    weights = Weights(folder, shape)
    if dropout := read_json(folder / CONFIG).get("attention_dropout"):
        logger.warning(f"{folder / CONFIG} has attention_dropout = {dropout}, but torchtrain trains with no dropout")

    def fill(tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            tensor.copy_(weights.read(name))

    def load_into(model: nn.Module) -> None:
        with _together(peers, f"read {folder}"):
            weights.load_into(model_state(model))

    return ModelSource(folder, shape, context, read_generation(folder), load_into, fill)


@contextmanager
def _together(peers: Peers | None, task: str) -> Iterator[None]:
    with peers.together(task, patient=True) if peers else nullcontext():  # one rank may download for hours
        try:
            yield
        except OSError as error:
            raise UserError(f"cannot {task}: {error}.") from None


def _tokenizer_in(folder: Path) -> Path | None:
    if is_checkpoint(folder):
        return folder / TOKENIZER_FOLDER
    return folder if has_tokenizer(folder) else None


def _no_tokenizer(folder: Path) -> NoReturn:
    raise UserError(f"{folder} has no {TOKENIZER} or {SENTENCEPIECE}. Copy the model's tokenizer there.")
