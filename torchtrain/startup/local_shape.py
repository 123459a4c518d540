"""A config's model shape for `plan` and `check`, with no tokenizer read or trained, and nothing downloaded."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torchtrain.checkpoint.manifest import DamagedCheckpoint, read_manifest
from torchtrain.checkpoint.named import checkpoint_at
from torchtrain.config import JobConfig
from torchtrain.config.any_shape import Shape
from torchtrain.config.defaults import assume_much_data
from torchtrain.datasets.sources.downloads import is_hub_name
from torchtrain.errors import UserError
from torchtrain.pretrained.backend_choice import read_shape
from torchtrain.pretrained.download import cached_folder
from torchtrain.pretrained.model_files import CONFIG
from torchtrain.pretrained.model_source import published_model
from torchtrain.pretrained.peft_adapters import PeftAdapters, base_name, is_adapter_folder
from torchtrain.startup.build import shape_of_source
from torchtrain.startup.training_on import keys_to_take


def local_shape(config: JobConfig, *, own_model: bool = False) -> Shape:
    model = config.model
    if model.init_from is None:
        shape = model.shape()
        return replace(shape, vocab_size=model.vocab_size or config.tokenizer.vocab_size or shape.vocab_size)
    return shape_of_source(model, _shape_of(model.init_from, model.backend, own_model))


def _shape_of(name: str, backend: str, own_model: bool) -> Shape:
    place = _local_place(name)
    try:
        if checkpoint := checkpoint_at(place):
            manifest = read_manifest(checkpoint)
            return manifest.shape_for(checkpoint, own_model=own_model)
        if is_adapter_folder(place):
            return _adapters_in(place, backend).shape
        if (place / CONFIG).exists():
            return read_shape(place, backend)[0]
    except (DamagedCheckpoint, OSError) as error:
        raise UserError(f"cannot read {name}: {error}.") from None
    raise UserError(
        f'"{name}" is no folder here with a checkpoint or a {CONFIG}, and plan downloads nothing. '
        f"For a hub model, first run hf download NAME {CONFIG}."
    )


def _adapters_in(folder: Path, backend: str) -> PeftAdapters:
    base = base_name(folder)
    if is_adapter_folder(_local_place(base)):
        raise UserError(f"the base of {folder} is an adapter too. Name its merged export there.")
    return PeftAdapters(folder, _shape_of(base, backend, own_model=False))


def assumed_values(config: JobConfig, *, own_model: bool = False) -> dict[str, Any]:
    """For the keys that a fine-tuning run would take from an adapter, or choose by its data."""
    if config.model.init_from is None:
        return {}
    local_shape(config, own_model=own_model)  # which refuses a model that is not here
    place, taken = _local_place(config.model.init_from), {}
    if is_adapter_folder(place):
        if not config.lora.is_turned_off:
            taken = keys_to_take(config, _adapters_in(place, config.model.backend).keys)
        place = _local_place(base_name(place))
    model = published_model(str(place.absolute()))
    return taken | (assume_much_data(config.replace(taken), model) if model else {})


def _local_place(name: str) -> Path:
    return (is_hub_name(name) and cached_folder(name)) or Path(name).expanduser()
