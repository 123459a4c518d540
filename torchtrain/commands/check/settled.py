"""The user's config as its run would start: with what a fine-tuning run chooses by its data and its device."""

from operator import attrgetter

from torchtrain.commands.check.subject import Subject, joined
from torchtrain.commands.prepare import model_to_fine_tune, tokenizer_of_config
from torchtrain.config import JobConfig
from torchtrain.config.defaults import MEMORY_KEYS, open_keys
from torchtrain.config.degrees import ceil_div
from torchtrain.config.model import ModelSection
from torchtrain.datasets.choices import corpus_and_config
from torchtrain.errors import TorchtrainError
from torchtrain.startup.local_shape import assumed_values, local_shape
from torchtrain.startup.memory import fit_memory

_BY_DATA = ("training.seq_len", "training.global_batch_size")


def settled_config(subject: Subject) -> tuple[JobConfig, list[str]]:
    """And remarks on what was chosen."""
    pool, config, is_own = subject.pool, subject.config, bool(subject.script.model)
    if config.model.init_from is None:
        return config, []
    if "settled" not in subject.known:
        config, remarks = pool.run_alone(_by_data, config, is_own)
        n_ranks, size = subject.gpus or pool.n_devices, 1 if subject.gpus else pool.n_devices
        config = pool.run(_by_device, config, is_own, n_ranks, pool.device, size=size)[0]
        chosen = set(open_keys(subject.config)) - set(open_keys(config))
        if values := [f"{key} = {attrgetter(key)(config)}" for key in (*_BY_DATA, *MEMORY_KEYS) if key in chosen]:
            remarks.insert(0, f"chosen for fine-tuning: {', '.join(values)}")
        subject.known["settled"] = config, remarks
    return subject.known["settled"]


def _by_data(config: JobConfig, is_own: bool) -> tuple[JobConfig, list[str]]:
    """The data is prepared only if a key depends on it."""
    assumed = assumed_values(config, own_model=is_own)
    if assumed.keys().isdisjoint(_BY_DATA):
        return config.replace(assumed), []
    config = config.replace({key: value for key, value in assumed.items() if key not in _BY_DATA})
    try:
        corpus, config = corpus_and_config(config, *tokenizer_of_config(config), model_to_fine_tune(config))
    except TorchtrainError as error:
        reason = str(error).partition(". ")[0].rstrip(".")
        return config.replace(assumed), [f"a large text is assumed, since the data cannot be prepared: {reason}"]
    return config.replace({"data.mask_documents": corpus.train.mask_documents}), []


def _by_device(config: JobConfig, is_own: bool, n_ranks: int, kind: str) -> JobConfig:
    if "optimizer.lr" not in assumed_values(JobConfig(model=config.model), own_model=is_own):  # not published
        return config
    name, dp = config.objective.teacher, ceil_div(n_ranks, config.parallelism.tensor_parallel_degree)
    teacher = local_shape(JobConfig(model=ModelSection(init_from=name))) if name else None
    with joined(kind) as (device, peers):
        fitted = config.replace({"parallelism": config.parallelism.fitted(n_ranks)[0]})
        return fit_memory(fitted, local_shape(config, own_model=is_own), dp, device, peers, teacher)
