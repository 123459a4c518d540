"""`torchtrain eval`: a model's loss on a data set, on one process or a mesh."""

from contextlib import ExitStack
from typing import Any

from torchtrain.builder import build_model, fit_vocabulary, shape_of_source
from torchtrain.config import JobConfig
from torchtrain.config.schema import DEFAULT_BATCH_SIZE
from torchtrain.datasets import load_tokenizer, prepare_evaluation, validation_batches
from torchtrain.errors import UserError
from torchtrain.pretrained.model_source import ModelSource, open_source
from torchtrain.training.batch import prefetch
from torchtrain.training.startup import join_ranks
from torchtrain.training.validation import measure_loss

_SEQ_LEN = 1024  # for a model that no run of ours made
_TOKENS_AT_ONCE = 4096


def evaluate(name: str, config: JobConfig) -> dict[str, Any]:
    """Measure on the config's held-out data if it has any, else on all of `data.dataset`. All ranks get the figures.

    What `config` leaves unset about the data is taken from the run that made the model.
    """
    with ExitStack() as stack:
        dims, device, peers = join_ranks(config, stack)
        source = open_source(name, peers)
        config = _completed(config, name, source)
        training, shape = config.training, shape_of_source(config.model, source.shape)
        shape.check_tensor_parallel_degree(dims.tp)
        with peers.together("prepare the data", patient=True):
            tokenizer = load_tokenizer(config.tokenizer.path) if config.tokenizer.path else source.tokenizer()
            samples = prepare_evaluation(
                config.data, tokenizer, config.validation, seq_len=training.seq_len, rank=peers.rank, size=peers.size
            )
        peers.check_same_data({"tokenizer": tokenizer.fingerprint, "data": samples.fingerprint})
        mesh = dims.build_mesh(device.type)
        model = build_model(fit_vocabulary(shape, config.model, tokenizer.vocab_size), config, mesh, device)
        source.load_into(model)
        peers.limit_waits(mesh, model)
        rows = training.micro_batch_size or max(1, _TOKENS_AT_ONCE // training.seq_len)
        # The batch size changes the result only where validation.steps counts in it.
        batch_size = (training.global_batch_size or DEFAULT_BATCH_SIZE) if config.validation.steps else rows * dims.dp
        batches = validation_batches(
            samples,
            global_batch_size=min(batch_size, len(samples)),
            micro_batch_size=rows,
            steps=config.validation.steps,
            rank=mesh["dp"].get_local_rank(),
            size=dims.dp,
        )
        figures = measure_loss(model, prefetch(batches, device), mesh["dp"]) or {}
    names = ", ".join(stream.name for stream in samples.streams)
    data = f"the last {100 * config.validation.fraction:g}% of {names}" if config.validation.fraction else names
    figures = {key.removeprefix("val_"): value for key, value in figures.items()}
    return {**figures, "seq_len": training.seq_len, "data": data}


def _completed(config: JobConfig, name: str, source: ModelSource) -> JobConfig:
    """The run's mesh and device are never taken over: it may have been trained on another machine."""
    config, run = config.model_copy(deep=True), source.config
    config.model.init_from = name
    names_data = "dataset" in config.data.model_fields_set or config.validation.dataset is not None
    if run is None:
        if not names_data:
            raise UserError(f"{name} does not say what to measure it on. Pass --data.dataset, or a CONFIG.")
        if "seq_len" not in config.training.model_fields_set:
            config.training.seq_len = min(source.context_length, _SEQ_LEN)
        return config
    inherited = {"data": list(type(run.data).model_fields), "training": ["seq_len", "precision", "global_batch_size"]}
    if not names_data and not config.validation.fraction:
        inherited["validation"] = ["dataset", "fraction"]
    for section, keys in inherited.items():
        ours, theirs = getattr(config, section), getattr(run, section)
        for key in set(keys) - ours.model_fields_set:
            setattr(ours, key, getattr(theirs, key))
    return config
