"""Where a run's weights come from: a checkpoint and its frozen base, `model.init_from`, or the seed."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchtrain.checkpoint.manifest import BASE, Manifest
from torchtrain.checkpoint.tensors import SavedTensors, model_state
from torchtrain.config import JobConfig
from torchtrain.config.any_shape import Shape
from torchtrain.datasets import Tokenizer
from torchtrain.models import new_model
from torchtrain.models.initialisation import fill_shards, initial_values
from torchtrain.models.language_model import VOCABULARY
from torchtrain.models.lora import factor_name, is_adapter
from torchtrain.models.nf4 import is_nf4, load_nf4, nf4_layers
from torchtrain.models.token_rows import UPDATE
from torchtrain.optim.built_in import refuse_other_state
from torchtrain.optim.update import Optimizer
from torchtrain.pretrained.frozen_base import BaseRecord
from torchtrain.pretrained.model_source import ModelSource, keep_base, open_base
from torchtrain.pretrained.model_source.interface import together
from torchtrain.pretrained.saved_adapters import QUANTISED, STARTED_AS_BASE, token_rows_of
from torchtrain.pretrained.untouched import UNTOUCHED, find_untouched
from torchtrain.runtime.peers import Peers
from torchtrain.startup.origin import Origin
from torchtrain.startup.training_on import adapters_to_train, frozen_base, take_adapters


def load_weights(
    origin: Origin, model: nn.Module, optimizer: Optimizer, manifest: Manifest, tokenizer: Tokenizer, peers: Peers
) -> Manifest:
    """Fill the model and the optimizer. Returns the manifest with what identifies any frozen weights."""
    base = origin.source and frozen_base(origin.source, manifest.config)
    if found := origin.found:
        base, manifest = resume_frozen(model, found.path, manifest, peers)
        saved = origin.trunk or SavedTensors(found.path, peers, found.manifest)
        if optimizer.is_built_in:
            before = found.manifest.config.optimizer
            refuse_other_state(model, manifest.config.optimizer, before, found.path, saved.names)
        optimizer.prepare_to_load(saved.names, found.manifest.optimizer)
        saved.read({"model": stored_state(model, found.manifest), "optimizer": optimizer.state_dict()})
        saved.close()  # so that a trunk which prunes this checkpoint gets its space back
    elif origin.source:
        manifest = load_init_from(origin.source, model, manifest, tokenizer)
    elif not manifest.own_model:  # which has its weights from the user's function
        model.init_weights(manifest.config.training.seed)  # type: ignore[operator]
    config, record = manifest.config, BaseRecord.of(manifest)
    if config.lora.is_nf4:
        manifest = replace(manifest, inherited=manifest.inherited | {QUANTISED: list(nf4_layers(model))})
        if base is None:
            load_seeded_nf4(model, manifest.shape, config.training.seed)
    if base and record and config.checkpoint.enable:
        keep_base(base, record, config.checkpoint_folder, peers)
    return _keep_untouched(origin, manifest, peers) if config.checkpoint.enable else manifest


def _keep_untouched(origin: Origin, manifest: Manifest, peers: Peers) -> Manifest:
    """A new run copies what its export needs beside the text model, unless its frozen base has that."""
    source, found, record = origin.source, origin.found, None
    with together(peers, "keep the parts of the model that are not trained"):
        untouched = None
        if peers.rank == 0 and source and (source.manifest or BASE not in manifest.inherited):
            untouched = source.untouched()
        elif peers.rank == 0 and found and origin.is_branch and UNTOUCHED in manifest.inherited:
            untouched = find_untouched(found.path, manifest)
        if untouched:
            record = untouched.record()
            untouched.keep(record, manifest.config.checkpoint_folder)
    record = peers.from_first(record)
    return replace(manifest, inherited=manifest.inherited | {UNTOUCHED: record}) if record else manifest


def load_seeded_nf4(model: nn.Module, shape: Shape, seed: int) -> None:
    """No checkpoint holds a 4-bit base. With no model to read it from, each start draws it again."""
    load_nf4(model, partial(initial_values, new_model(shape), seed))


def load_init_from(source: ModelSource, model: nn.Module, manifest: Manifest, tokenizer: Tokenizer) -> Manifest:
    """Fill a new run's model. Returns the manifest with what its checkpoints must know of the source."""
    config, inherited = manifest.config, dict(manifest.inherited)
    if config.tokenizer.path and source.tokenizer_path:
        inherited["generation"] = _still_meant(source.generation, source.tokenizer(), tokenizer)
    base = frozen_base(source, config)
    if config.lora.rank or config.model.freeze:
        inherited[BASE] = asdict(_record_of(base, str(config.model.init_from), base.fingerprint()))
    if config.lora.rank:
        in_full = config.tokenizer.add_tokens or config.lora.train_in_full
        inherited[STARTED_AS_BASE] = base is source and not (in_full or added_rows(source, config, tokenizer))
    load_source(source, model, config, tokenizer, token_rows_of(manifest))
    return replace(manifest, inherited=inherited)


def load_source(
    source: ModelSource, model: nn.Module, config: JobConfig, tokenizer: Tokenizer, token_rows: Sequence[int] = ()
) -> None:
    """The source's weights, and first values for what the config adds to them. All ranks call this."""
    state, new_rows = model_state(model), added_rows(source, config, tokenizer)
    if not (config.lora.rank or new_rows):
        return source.load_into(model)
    base, seed, theirs = frozen_base(source, config), config.training.seed, adapters_to_train(source, config)
    factors = {name: x for name, x in state.items() if is_adapter(name)}
    state = {name: x for name, x in state.items() if not (is_adapter(name) or is_nf4(name))}
    frozen = _frozen_names(model)
    apart = {name: state.pop(name) for name in VOCABULARY if name in state and (new_rows or (theirs and token_rows))}
    fill_shards(factors.items(), partial(initial_values, model, seed))
    if theirs:
        with source.reading():
            take_adapters(theirs, factors, frozen | nf4_layers(model).keys())
        base.load_padded({name: state.pop(name) for name in list(state) if name in frozen})
    source.load_shards(state)
    with source.reading():
        load_nf4(model, base.read_region)
        for name, x in apart.items():
            _load_vocabulary(source, base, name, x, new_rows, factors.get(factor_name(name, UPDATE)), token_rows)


def resume_frozen(
    model: nn.Module, checkpoint: Path, manifest: Manifest, peers: Peers
) -> tuple[ModelSource | None, Manifest]:
    """Fill what the checkpoint leaves to its base. Returns that, and the manifest with the place where it is now."""
    record = BaseRecord.of(manifest)
    if record is None:
        return None, manifest
    name = manifest.config.model.init_from or record.name
    # Another name is a request for that model, which must not be met with the one in the old place.
    base = open_base(checkpoint, record, peers, None if name == record.name else name)
    stored = stored_state(model, manifest)
    base.load_padded({name: x for name, x in model_state(model).items() if name not in stored and not is_nf4(name)})
    with base.reading():
        load_nf4(model, base.read_region)
    if name != record.name:
        record = _record_of(base, name, record.fingerprint)
    if base.folder.name != record.kept_name:
        record = replace(record, folder=str(base.folder.absolute()))
    return base, replace(manifest, inherited=manifest.inherited | {BASE: asdict(record)})


def _record_of(base: ModelSource, init_from: str, fingerprint: str) -> BaseRecord:
    """`init_from` may name adapters, and the base then has a name of its own."""
    return replace(BaseRecord.new(base.name, base.folder, fingerprint, base.shape.backend), name=init_from)


def _frozen_names(model: nn.Module) -> set[str]:
    return {name for name, p in model.named_parameters() if not p.requires_grad}


def stored_state(model: nn.Module, manifest: Manifest) -> dict[str, Tensor]:
    """The model's tensors that belong in a checkpoint: all but the frozen parameters that a base holds."""
    frozen = _frozen_names(model) if BASE in manifest.inherited else set()
    return {name: x for name, x in model_state(model).items() if not (name in frozen or is_nf4(name))}


def added_rows(source: ModelSource, config: JobConfig, tokenizer: Tokenizer) -> range:
    """The ids of added tokens that the source never learnt. Its embedding may have spare rows for them."""
    n_added = tokenizer.n_added(config.tokenizer)
    if not n_added:
        return range(0)
    learnt = source.tokenizer().vocab_size if source.tokenizer_path else source.shape.vocab_size
    first = max(learnt, tokenizer.vocab_size - n_added)
    return range(min(first, source.shape.vocab_size), tokenizer.vocab_size)


def _load_vocabulary(
    source: ModelSource,
    base: ModelSource,
    name: str,
    x: Tensor,
    new_rows: range,
    update: Tensor | None,
    token_rows: Sequence[int],
) -> None:
    """A new row is the mean of the learnt ones. Its logit is then the mean logit, so predictions barely change."""
    whole = source.read_padded(name, torch.empty(x.shape, dtype=torch.float32))
    if new_rows:  # NumPy's mean does not depend on the thread count
        mean = torch.from_numpy(whole[: new_rows.start].numpy().mean(0, dtype=np.float64)).float()
        whole[new_rows.start : new_rows.stop] = mean
    if update is not None and not x.requires_grad:  # each start reads the matrix from the base
        first, rows = torch.zeros(update.shape, dtype=torch.float32), list(token_rows)
        first[: len(rows)] = whole[rows]
        first[: len(rows)] -= base.read_padded(name, whole)[rows]
        fill_shards([(name, update)], lambda _, region: first[region])
    fill_shards([(name, x)], lambda _, region: whole[region])


def _still_meant(generation: dict[str, Any], theirs: Tokenizer, ours: Tokenizer) -> dict[str, Any]:
    """The source's settings for generation, less the ids that stand for something else in another tokenizer."""

    def same(ids: Any) -> bool:
        if isinstance(ids, list):
            return all(map(same, ids))
        known = isinstance(ids, int) and 0 <= ids < min(theirs.vocab_size, ours.vocab_size)
        return known and theirs.decode([ids], special=True) == ours.decode([ids], special=True)

    names_ids = ("_id", "_ids", "suppress_tokens", "sequence_bias")
    kept = {key: value for key, value in generation.items() if not key.endswith(names_ids) or same(value)}
    return kept | {"eos_token_id": list(filter(same, generation.get("eos_token_id", [])))}
