"""Models that exist already, as `model.init_from` and the commands name them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import torch.distributed.checkpoint as dcp
from torch import Tensor

from torchtrain.checkpoint.manifest import TOKENIZER_FOLDER, DamagedCheckpoint, read_manifest, verify_files
from torchtrain.checkpoint.named import checkpoint_at, is_checkpoint
from torchtrain.checkpoint.tensors import read_tensors
from torchtrain.config import JobConfig
from torchtrain.datasets import Tokenizer, load_tokenizer
from torchtrain.datasets.hub import is_hub_name
from torchtrain.errors import UserError
from torchtrain.huggingface.config import CONFIG, read_config, read_json, read_stop_ids
from torchtrain.huggingface.download import download_model
from torchtrain.huggingface.tokenizer import SETTINGS
from torchtrain.huggingface.weights import Weights
from torchtrain.models import Llama, LlamaConfig
from torchtrain.models.weights import fill_parameters
from torchtrain.runtime.peers import Peers


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    shape: LlamaConfig
    context_length: int
    tokenizer_path: Path | None
    load_into: Callable[[Llama], None]  # fills this rank's shards; all ranks call it
    fill: Callable[[dict[str, Tensor]], None]  # fills whole tensors, named as parameters, with no other rank
    config: JobConfig | None = None  # of the run that made it, if that was ours
    eos_ids: list[int] = field(default_factory=list)  # as its own files name them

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
        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        ends: list[object] = [tokenizer.eos_id, *self.eos_ids]
        with suppress(UserError):  # a template that we cannot render does not keep a model from plain text
            ends += [segment.content for segment in tokenizer.chat.segments(exchange) if segment.is_target][-1:]
        return [token for token in dict.fromkeys(ends) if isinstance(token, int)]


def open_source(name: str, peers: Peers | None = None) -> ModelSource:
    """A run, a checkpoint, a Hugging Face folder or a hub name. All `peers` call this; None needs no process group."""
    with _together(peers, f"read {name}"):
        folder = _find(name, weights=True)
        source = _open_checkpoint(folder, peers) if is_checkpoint(folder) else _open_hugging_face(folder, peers)
    # A checkpoint or a commit may be published between two ranks' looks, and each would load a part of its own.
    if peers and len(versions := set(peers.gather(folder.name))) > 1:
        raise UserError(f"the ranks take {name} for {' and '.join(sorted(versions))}. Name one, or try again.")
    return source


def tokenizer_of(name: str) -> Path:
    """The model's tokenizer, found with no process group and no weights."""
    folder = _find(name, weights=False)
    return folder / TOKENIZER_FOLDER if is_checkpoint(folder) else _tokenizer_in(folder) or _no_tokenizer(folder)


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
        f"{name} {fault}. Name a dump folder, a checkpoint, a Hugging Face model's folder or a hub name (owner/name)."
    )


def _open_checkpoint(folder: Path, peers: Peers | None) -> ModelSource:
    try:
        manifest = read_manifest(folder)
        verify_files(folder, manifest, *((peers.rank, peers.size) if peers else ()))
    except DamagedCheckpoint as damage:
        raise UserError(f"{folder} is damaged: {damage}. Name another checkpoint's folder.") from None

    def fill(tensors: dict[str, Tensor]) -> None:
        with _together(None, f"read {folder}"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # it warns of what no_dist asks for
            dcp.load({"model": tensors}, checkpoint_id=folder, no_dist=True)

    def load_into(model: Llama) -> None:
        parameters: dict[str, Tensor] = dict(model.named_parameters())
        read_tensors({"model": parameters}, folder, peers) if peers else fill(parameters)

    # A short fine-tuning does not shorten the context, which only the tokenizer's settings still tell.
    context, settings = manifest.config.training.seq_len, folder / TOKENIZER_FOLDER / SETTINGS
    inherited = manifest.config.model.init_from and settings.exists() and read_json(settings).get("model_max_length")
    if isinstance(inherited, int) and inherited < 10**9:  # transformers writes 1e30 for "unknown"
        context = max(context, inherited)
    elif scaling := manifest.shape.rope_scaling:
        context = max(context, round(scaling.factor * scaling.original_max_position_embeddings))
    return ModelSource(folder, manifest.shape, context, folder / TOKENIZER_FOLDER, load_into, fill, manifest.config)


def _open_hugging_face(folder: Path, peers: Peers | None) -> ModelSource:
    shape, context = read_config(folder)
    weights = Weights(folder, shape)

    def fill(tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            tensor.copy_(weights.read(name))

    def load_into(model: Llama) -> None:
        with _together(peers, f"read {folder}"):
            fill_parameters(model, weights.read)

    return ModelSource(folder, shape, context, _tokenizer_in(folder), load_into, fill, eos_ids=read_stop_ids(folder))


@contextmanager
def _together(peers: Peers | None, task: str) -> Iterator[None]:
    with peers.together(task, patient=True) if peers else nullcontext():  # one rank may download for hours
        try:
            yield
        except OSError as error:
            raise UserError(f"cannot {task}: {error}.") from None
        except dcp.CheckpointException as error:  # a run that still trains may have pruned it by now
            raise UserError(f"cannot {task}: {error.failures[0][0]}. Try again.") from None


def _tokenizer_in(folder: Path) -> Path | None:
    return folder if (folder / "tokenizer.json").exists() or (folder / "tokenizer.model").exists() else None


def _no_tokenizer(folder: Path) -> NoReturn:
    raise UserError(f"{folder} has no tokenizer.json or tokenizer.model. Copy the model's tokenizer there.")
