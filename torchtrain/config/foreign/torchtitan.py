"""What a torchtitan file means beyond its spellings: other defaults, other flavours, another count of the warm-up."""

import json
from collections.abc import Mapping
from typing import Any

from torchtrain.config.flavors import FLAVORS
from torchtrain.config.foreign import RENAMED, SPELLINGS
from torchtrain.config.foreign.converted import DATA_SETS
from torchtrain.config.foreign.renamed import MARCH_2024
from torchtrain.config.keys import KEYS
from torchtrain.config.schema import JobConfig

DEFAULTS = {
    "model.name": "llama3",
    "model.hf_assets_path": "./tests/assets/tokenizer",
    "training.dataset": "c4_test",
    "data.shuffle": False,
    "training.steps": 10000,
    "training.seq_len": 2048,
    "training.local_batch_size": 8,
    # These five are as ours, but must also hold for published weights.
    "training.global_batch_size": None,
    "optimizer.lr": 8e-4,
    "optimizer.weight_decay": 0.1,
    "validation.fraction": 0.0,
    "validation.at_start": False,
    "training.mixed_precision_param": "bfloat16",
    "activation_checkpoint.mode": "selective",
    "compile.enable": False,  # as ours, like profiling's, but other keys' conversions look at it
    "lr_scheduler.warmup_steps": 200,
    "checkpoint.enable": False,
    "checkpoint.keep_latest_k": 10,
    "checkpoint.async_mode": "disabled",
    "validation.freq": 10,
    "metrics.log_freq": 10,
    "profiling.enable_profiling": False,
    "profiling.save_traces_folder": "profile_traces",
}

_DEBUG = {"flavor": "debugmodel", "n_layers": 6, "vocab_size": 2048, "rope_theta": 5e5, "rope_scaling": True}
_8B, _70B = {"flavor": "llama3-8B", "vocab_size": 128256}, {"flavor": "llama3-70B", "vocab_size": 128256}
_DEBUG_MOE = {
    **{"flavor": "qwen3_moe-30B-A3B", "vocab_size": 2048, "dim": 256, "n_layers": 8},
    **{"n_heads": 16, "n_kv_heads": 8, "n_experts": 64},
}
_MASKED = ("debugmodel_flex_attn", "debugmodel_varlen_attn", "8B_flex", "8B_varlen")
# By model.name and flavour: the keys of our [model].
FAMILIES: dict[str, dict[str, dict[str, Any]]] = {
    "llama3": {
        "debugmodel": _DEBUG,
        "8B": _8B,
        "70B": _70B,
        "405B": _70B | {"dim": 16384, "n_layers": 126, "n_heads": 128, "hidden_dim": 53248},
        **{name: _8B if name.startswith("8B") else _DEBUG for name in _MASKED},
        **{name: {"flavor": name} for name in FLAVORS if name.startswith("llama3-")},
    },
    "llama2": {
        "debugmodel": {"flavor": "debugmodel", "n_layers": 8},
        "271M": {"flavor": "7B", "dim": 1024, "n_layers": 16, "n_heads": 8, "hidden_dim": 2816},
        "1B": {"flavor": "7B", "dim": 2048, "n_layers": 18, "n_heads": 16, "hidden_dim": 5632},
        "26B": {"flavor": "13B", "n_layers": 80},
        **{name: {"flavor": name} for name in ("7B", "13B", "70B")},
    },
    "qwen3": {
        "debugmodel_moe": _DEBUG_MOE,
        **{
            name.partition("-")[2]: {"flavor": name, "vocab_size": shape.vocab_size}
            for name, shape in FLAVORS.items()
            if shape.family in ("qwen3", "qwen3_moe")
        },
    },
}

_SHARED = {
    *(f"optimizer.{name}" for name in ("name", "lr", "beta1", "beta2", "eps", "weight_decay")),
    *(f"metrics.{name}" for name in ("log_freq", "enable_tensorboard", "save_tb_folder", "enable_wandb")),
    *("job.dump_folder", "job.description", "model.flavor", "validation.dataset", "validation.steps"),
    *(f"training.{name}" for name in ("steps", "seq_len", "global_batch_size", "max_norm")),
    *("training.seed", "training.compile", "training.deterministic"),
    *(f"lr_scheduler.{name}" for name in ("warmup_steps", "decay_type", "min_lr_factor")),
    *(f"parallelism.{name}_degree" for name in ("data_parallel_replicate", "context_parallel", "tensor_parallel")),
    "parallelism.expert_parallel_degree",
    *(f"checkpoint.{name}" for name in ("enable", "folder", "interval", "interval_type", "keep_latest_k", "load_step")),
}
_MARCH_2024 = {*MARCH_2024, "training.checkpoint_folder", "training.enable_selective_ac"}
_ONLY_THEIRS = {*RENAMED, *SPELLINGS} - _MARCH_2024
_ONLY_OURS = KEYS.keys() - _SHARED - {"model.name"}
_GONE_BY_0_2 = ("checkpoint.enable_checkpoint", "float8.", "job.print_args", "lr_scheduler.lr_min", "training.batch_")
_HOW_TO_SAVE = {key for key in KEYS if key.startswith("checkpoint.")} - {"checkpoint.enable"}
_UNSET_BY_MINUS_1 = ("training.global_batch_size", "checkpoint.load_step", "validation.steps")


def is_torchtitan(file: Mapping[str, Any]) -> bool:
    """Never true of a file in our own or March 2024's keys, so that none of those changes its meaning."""
    name = str(file.get("model.name", "qwen3"))
    if name != "qwen3":  # which both have, so it tells nothing
        return name in FAMILIES
    return any(key in _ONLY_THEIRS for key in file) and not any(key in _ONLY_OURS for key in file)


def lacks_checkpoint_folder(file: Mapping[str, Any]) -> bool:
    """In April 2024 an empty folder turned checkpoints off. In a file of ours, or a flag, it is more likely a slip."""
    return file.get("checkpoint.folder") == "" and bool({*RENAMED, *SPELLINGS} & set(file))


def defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Whoever says when or where to save, and not whether to, wants checkpoints."""
    return DEFAULTS | {"checkpoint.enable": any(RENAMED.get(key, key) in _HOW_TO_SAVE for key in given)}


def note_on_defaults(taken: Mapping[str, Any]) -> str:
    """Names those of the defaults that were `taken` which differ from ours."""
    differing = [f"{key} = {json.dumps(x)}" for key, x in taken.items() if key in KEYS and x != KEYS[key].default]
    return f"this config counts as torchtitan's, and takes these defaults: {', '.join(differing) or 'none'}"


def flavor_keys(name: str, flavor: str, file: Mapping[str, Any], *, has_weights: bool) -> dict[str, Any]:
    """Our keys for a flavour, as the newest torchtitan that could read `file` has it."""
    shape = dict(FAMILIES[name][flavor])
    if name == "llama3" and "model.hf_assets_path" not in file and any(key.startswith(_GONE_BY_0_2) for key in file):
        shape |= {"rope_scaling": False, "vocab_size": None}
        if flavor == "debugmodel" and _is_from_2024(file):
            shape["n_layers"] = 8
    if has_weights:  # they bring their own shape
        shape = {"flavor": shape["flavor"]}
    keys = {f"model.{key}": value for key, value in shape.items()}
    if flavor in _MASKED:
        keys["data.mask_documents"] = True
    return keys


def our_value(key: str, value: Any) -> Any:
    """Of a key that has the same name here and there."""
    if key in _UNSET_BY_MINUS_1 and value == -1:
        return None
    return DATA_SETS.get(value.lower(), value) if key.endswith(".dataset") and isinstance(value, str) else value


def match_schedule(config: JobConfig, file: Mapping[str, Any]) -> JobConfig:
    """Give the same rate at every step: torchtitan's warm-up includes the first step at the peak, and ours does not."""
    schedule, steps = config.lr_scheduler, config.training.steps
    if schedule.warmup_steps and schedule.warmup_fraction is None and not _is_from_2024(file):
        warmup = min(schedule.warmup_steps, steps)
        config = config.replace({"lr_scheduler.warmup_steps": warmup - 1})
        if not (config.training.tokens or config.training.epochs):  # with those, the steps are not known yet
            fraction = min(schedule.decay_fraction, (steps - warmup) / steps)
            config = config.replace({"lr_scheduler.decay_fraction": fraction})
    return config


def _is_from_2024(file: Mapping[str, Any]) -> bool:
    """Until it had a section of its own, the schedule was ours."""
    return "training.warmup_steps" in file
