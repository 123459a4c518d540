"""config.json to a LlamaConfig and back, as transformers 4 and 5 spell it."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from torchtrain.config.model import LlamaConfig, RopeScaling
from torchtrain.errors import UserError
from torchtrain.pretrained.folder import CONFIG, GENERATION_CONFIG, read_json

_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "hidden_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
# What each of these keys may say, if it is there and not null. Anything else is a model that ours does not compute.
_COMPUTED: dict[str, list[Any]] = {
    "model_type": ["llama"],
    "architectures": [["LlamaForCausalLM"], ["LLaMAForCausalLM"]],
    "auto_map": [{}],
    "quantization_config": [],
    "transformers_weights": [],  # names a file to read in place of the usual ones
    "hidden_act": ["silu", "swish"],
    "attention_bias": [False],
    "mlp_bias": [False],
    "is_causal": [True],
    "sliding_window": [],
    "rope_type": ["default", "llama3"],
    "rope_interleaved": [False],
    "partial_rotary_factor": [1],
}


class _Settings(BaseModel):
    """The keys that are used, with transformers' defaults."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, protected_namespaces=())

    model_type: str
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    intermediate_size: PositiveInt
    vocab_size: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    max_position_embeddings: PositiveInt = 2048
    rope_theta: PositiveFloat = 10000.0


def read_config(folder: Path) -> tuple[LlamaConfig, int]:
    """The shape, and the longest context that the model was made for."""
    path = folder / CONFIG
    given = read_json(path)
    # transformers 4 has rope_theta beside a table rope_scaling; 5 has all of it in rope_parameters.
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {"rope_type": "default"}
    if not isinstance(rope, dict):
        raise UserError(f"{path}: rope_scaling or rope_parameters is {json.dumps(rope)}, not a table. Mend it.")
    given |= rope | {"rope_type": rope.get("rope_type", rope.get("type", "default"))}
    for key, computed in _COMPUTED.items():
        if given.get(key) is not None and given[key] not in computed:
            raise _not_computed(path, key, given[key], " or ".join(map(json.dumps, computed)) or "null")
    try:
        settings, scaling = _Settings.model_validate(given), None
        if given["rope_type"] == "llama3":
            given.setdefault("original_max_position_embeddings", settings.max_position_embeddings)
            scaling = RopeScaling.model_validate({key: given.get(key) for key in RopeScaling.model_fields})
        sizes = {ours: getattr(settings, theirs) for ours, theirs in _KEYS.items()}
        shape = LlamaConfig(**sizes, rope_theta=settings.rope_theta, rope_scaling=scaling)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0]) if first["loc"] else "rope_scaling"
        value = f" = {json.dumps(given[key])}" if key in given else ""
        raise UserError(f"{path}: {key}{value}: {first['msg']}. Mend it, or copy the model again.") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if settings.head_dim not in (None, shape.head_dim):
        raise _not_computed(path, "head_dim", settings.head_dim, f"hidden_size / num_attention_heads, {shape.head_dim}")
    return shape, settings.max_position_embeddings


def read_generation(folder: Path) -> dict[str, Any]:
    """The settings with which transformers would generate: how to sample, and a list of ids to stop at."""
    path = folder / (GENERATION_CONFIG if (folder / GENERATION_CONFIG).exists() else CONFIG)
    given = read_json(path)
    named = given.get("eos_token_id")
    ends = named if isinstance(named, list) else [] if named is None else [named]
    if not all(isinstance(token, int) for token in ends):
        raise UserError(f"{path}: eos_token_id = {json.dumps(named)} should be a whole number or a list of them.")
    sampling = {key: value for key, value in given.items() if key not in ("_from_model_config", "transformers_version")}
    return (sampling if path.name == GENERATION_CONFIG else {}) | {"eos_token_id": ends}


def config_json(shape: LlamaConfig, context_length: int, dtype: str) -> dict[str, Any]:
    """With both versions' spellings, since transformers 4 would take 5's for a RoPE base of 10000."""
    scaling = shape.rope_scaling and {"rope_type": "llama3", **shape.rope_scaling.model_dump()}
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **{theirs: getattr(shape, ours) for ours, theirs in _KEYS.items()},
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "max_position_embeddings": context_length,
        "rope_theta": shape.rope_theta,
        "rope_scaling": scaling,
        "rope_parameters": {"rope_theta": shape.rope_theta, **(scaling or {"rope_type": "default"})},
        "torch_dtype": dtype,
        "dtype": dtype,
    }


def check_stated(folder: Path, shape: LlamaConfig) -> None:
    """A switch that `config_json` leaves out would be exported as another model."""
    stated = vars(read_config(folder)[0])
    for key, value in (vars(shape) | {"n_kv_heads": shape.kv_heads}).items():
        if key != "depth_init" and stated[key] != value:
            raise UserError(f"{CONFIG} cannot state model.{key} = {value}. Give it a key in {__file__}.")


def _not_computed(path: Path, key: str, value: Any, computed: str) -> UserError:
    return UserError(
        f"{path} has {key} = {json.dumps(value)[:200]}, but torchtrain computes only {key} = {computed}. "
        "Use a plain, unquantised Llama model."
    )
