"""config.json to a LlamaConfig and back, as transformers 4 and 5 spell it."""

import json
import math
from itertools import cycle
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from torchtrain.config.families import FAMILIES, Family
from torchtrain.config.limits import check_size
from torchtrain.config.shape import ROPE_SCALING_KEYS, LlamaConfig, RopeScaling
from torchtrain.errors import NotNative, UserError
from torchtrain.pretrained.config_keys import (
    ACTIVATIONS,
    COMPUTED,
    LAYER_TYPES,
    MIXERS,
    UNLESS_THE_FAMILY_HAS_THEM,
    Settings,
    plain_keys,
)
from torchtrain.pretrained.model_files import CONFIG, GENERATION_CONFIG, read_json

M = TypeVar("M", bound=BaseModel)

# Among the settings for generation: config.json's own pad_token_id, whose row transformers does not train.
PADDING_ROW = "padding_row_id"
_MULTIMODAL = {family.multimodal[1]: family for family in FAMILIES.values() if family.multimodal}


def read_config(folder: Path) -> tuple[LlamaConfig, int]:
    """The shape, and the longest context that the model was made for. Raises NotNative for another architecture."""
    given = read_json(folder / CONFIG)
    try:
        return _shape_of(given)
    except UserError as error:
        raise type(error)(f"{folder / CONFIG}: {error}") from None


def _shape_of(given: dict[str, Any]) -> tuple[LlamaConfig, int]:
    given = text_config(given)
    names = {family.model_type: name for name, family in FAMILIES.items()}
    _require("model_type", given.get("model_type"), list(names))
    name = names[given["model_type"]]
    family = FAMILIES[name]
    given = {key: value for key, value in given.items() if value is not None or not key.endswith("_bias")}
    given = _with_flat_rope(family, family.keys | given)
    if "num_local_experts" in given:  # transformers' other name for either
        given |= dict.fromkeys(("num_experts", "n_routed_experts"), given["num_local_experts"])
    _refuse_what_differs(family, given)
    settings = _validated(Settings, given)
    check_size("model.n_layers", settings.num_hidden_layers)

    values = family.switches | {ours: getattr(settings, theirs) for ours, theirs in plain_keys(family).items()}
    values |= _layer_patterns(family, settings) | _derived_switches(family, settings)
    values |= {
        "rope_theta": settings.rope_theta,
        "activation": ACTIVATIONS[given.get(_activation_key(family), "silu")],
    }
    kind = given["rope_type"]
    if kind != "default":
        given.setdefault("original_max_position_embeddings", settings.max_position_embeddings)
        # Llama 3.1's keys have no defaults in transformers, so they must not get ours.
        table = {key: given.get(key) for key in ROPE_SCALING_KEYS[kind] if kind == "llama3" or given.get(key)}
        values["rope_scaling"] = _validated(RopeScaling, table | {"type": kind})
    if "window_rope_theta" in values and settings.rope_local_base_freq:
        values["window_rope_theta"] = settings.rope_local_base_freq
    if "query_pre_attn_scalar" in family.keys:
        values["attention_scale"] = settings.query_pre_attn_scalar**-0.5
    if settings.head_dim and settings.head_dim * settings.num_attention_heads != settings.hidden_size:
        values["head_dim"] = settings.head_dim
    elif not settings.head_dim and settings.hidden_size % settings.num_attention_heads:
        values["head_dim"] = settings.hidden_size // settings.num_attention_heads
    return LlamaConfig(family=name, **values), settings.max_position_embeddings


def is_multimodal(given: dict[str, Any]) -> bool:
    return str(given.get("model_type")) in _MULTIMODAL


def text_config(given: dict[str, Any]) -> dict[str, Any]:
    """Of a multimodal model: that of its text model, with the outer keys that bear on it. Of any other: its own."""
    family = _MULTIMODAL.get(str(given.get("model_type")))
    if family is None or family.multimodal is None:
        return given
    architecture, text = family.multimodal[0], _table(given, "text_config")
    _require("architectures", given.get("architectures") or [architecture], [[architecture], [f"FSDP{architecture}"]])
    _require("text_config.model_type", text.get("model_type", family.model_type), [family.model_type])
    # The multimodal class ignores a cap that the class for text applies.
    _require("text_config.final_logit_softcapping", text.get("final_logit_softcapping"), [None])
    shared = ("tie_word_embeddings", "eos_token_id", "quantization_config", "auto_map", "transformers_weights")
    outer = {key: given[key] for key in shared if given.get(key) is not None}
    return text | outer | {"model_type": family.model_type, "architectures": None}


def _derived_switches(family: Family, settings: Settings) -> dict[str, Any]:
    """Those that are not simply a key's value."""
    values: dict[str, Any] = {}
    if "attention_bias" in family.keys:
        values |= dict.fromkeys(family.biased, settings.attention_bias)
    if "use_qk_norm" in family.keys:
        values["qk_norm"] = "head" if settings.use_qk_norm else False
    if "n_shared_experts" in family.keys:
        values["shared_expert_dim"] = settings.n_shared_experts * settings.moe_intermediate_size
    if "mlp_only_layers" in family.keys:
        dense = sorted(settings.mlp_only_layers or [])
        _require("mlp_only_layers", dense, [list(range(len(dense)))])
        values["dense_layers"] = len(dense)
    return values


def _with_flat_rope(family: Family, given: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 has rope_theta beside a table rope_scaling. 5 has all of it in rope_parameters."""
    scaling, rope = _table(given, "rope_scaling"), _table(given, "rope_parameters")
    if "window_rope_theta" in family.switches:  # then 5 has a table for each type of layer
        if stray := rope.keys() - LAYER_TYPES.values():
            raise UserError(f"rope_parameters has {min(stray)}, but should have a table for each of the layer_types.")
        windowed = _table(rope, "sliding_attention")
        _require("sliding_attention.rope_type", _rope_type(windowed), ["default"])
        given = given | {"rope_local_base_freq": windowed.get("rope_theta", given.get("rope_local_base_freq"))}
        rope = _scaled(_table(rope, "full_attention"), scaling)
    elif stray := rope.keys() & LAYER_TYPES.values():
        raise UserError(
            f"rope_parameters has a table for {min(stray)}, but {family.model_type} has one for all layers."
        )
    else:
        rope = _scaled(rope, scaling)
        if rope and "original_max_position_embeddings" in given:
            rope = rope | {"original_max_position_embeddings": given["original_max_position_embeddings"]}
    return given | rope | {"rope_type": _rope_type(rope)}


def _scaled(rope: dict[str, Any], scaling: dict[str, Any]) -> dict[str, Any]:
    """A rope_scaling that was added to a config of version 5 replaces its scaling, and not its base."""
    if not scaling:
        return rope
    return {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope} | scaling


def _refuse_what_differs(family: Family, given: dict[str, Any]) -> None:
    computed = COMPUTED | {key: plain for key, plain in UNLESS_THE_FAMILY_HAS_THEM.items() if key not in family.keys}
    computed["architectures"] = [[family.architecture], [f"FSDP{family.architecture}"]]  # FSDP renames the class
    computed["attn_output_gate"] = ["attention_gate" in family.switches]
    if family.model_type == "llama":
        computed["architectures"].append(["LLaMAForCausalLM"])
    # transformers' Phi reads any scaling as LongRoPE, whose frequencies change with a sequence's length.
    scalings = [] if family.model_type == "phi3" else list(ROPE_SCALING_KEYS)
    _require("rope_type", given["rope_type"], ["default", *scalings])
    # transformers gives Gated DeltaNet's convolution the feed-forward's activation.
    activations = ["silu", "swish"] if "mixer_pattern" in family.switches else list(ACTIVATIONS)
    _require(_activation_key(family), given.get(_activation_key(family), "silu"), activations)
    for key, allowed in computed.items():
        if given.get(key) is not None:
            _require(key, given[key], allowed)
    # Phi's folders still carry the code that transformers has since taken in. Any other code is another model.
    if code := _table(given, "auto_map").get("AutoModelForCausalLM") or _table(given, "auto_map").get("AutoModel"):
        taken_in = ["modeling_phi3.Phi3ForCausalLM"] if family.model_type == "phi3" else []
        _require("auto_map.AutoModelForCausalLM", str(code).rpartition("--")[2], taken_in)


def _layer_patterns(family: Family, settings: Settings) -> dict[str, Any]:
    """Which layers have RoPE, which the window, and which Gated DeltaNet."""
    layers, patterns = range(settings.num_hidden_layers), {}
    for key in ("no_rope_layers", "layer_types"):
        listed = getattr(settings, key)
        if listed is not None and len(listed) < len(layers):
            raise UserError(f"{key} has {len(listed)} entries, but num_hidden_layers = {len(layers)}. Fix that.")
    if "mixer_pattern" in family.switches:
        by_interval = [MIXERS["D" if (i + 1) % settings.full_attention_interval else "A"] for i in layers]
        kinds = (settings.layer_types or by_interval)[: len(layers)]
        for kind in kinds:
            _require("layer_types", kind, list(MIXERS.values()))
        return {"mixer_pattern": "".join("D" if kind == MIXERS["D"] else "A" for kind in kinds)}
    if "no_rope_layers" in family.keys:
        interval = settings.no_rope_layer_interval or 4
        has_rope = settings.no_rope_layers or [1 if (i + 1) % interval else 0 for i in layers]
        patterns["rope_pattern"] = "".join("R" if has_rope[i] else "N" for i in layers)

    window = settings.sliding_window if settings.use_sliding_window or "use_sliding_window" not in family.keys else None
    if settings.layer_types and "layer_types" in family.keys:
        slides = [settings.layer_types[i] == "sliding_attention" for i in layers]
    elif not window:
        slides = [False for _ in layers]
    elif "max_window_layers" in family.keys:
        slides = [i >= settings.max_window_layers for i in layers]
    elif "sliding_window_pattern" in family.keys:
        slides = [(i + 1) % settings.sliding_window_pattern != 0 for i in layers]
    elif "no_rope_layers" in family.keys:
        slides = [letter == "N" for letter in patterns["rope_pattern"]]
    else:
        slides = [letter == "S" for letter, _ in zip(cycle(family.switches.get("window_pattern", "S")), layers)]
    if any(slides) and not window:
        raise UserError("layer_types has sliding_attention, but sliding_window is unset or switched off. Fix that.")
    pattern = "".join("S" if each else "F" for each in slides)
    if settings.layer_types:  # in a family that has no such key, it may only say what holds anyway
        _require("layer_types", settings.layer_types[: len(layers)], [[LAYER_TYPES[letter] for letter in pattern]])
    if any(slides):
        return patterns | {"sliding_window": window, "window_pattern": pattern}
    return patterns | {"sliding_window": None}


def read_generation(folder: Path) -> dict[str, Any]:
    """The settings with which transformers would generate: how to sample, and a list of ids to stop at."""
    path = folder / (GENERATION_CONFIG if (folder / GENERATION_CONFIG).exists() else CONFIG)
    given = text_config(read_json(path)) if path.name == CONFIG else read_json(path)
    named = given.get("eos_token_id")
    if named is None:
        named = []
    ends = named if isinstance(named, list) else [named]
    if not all(isinstance(token, int) for token in ends):
        raise UserError(f"{path}: eos_token_id = {json.dumps(named)} should be a whole number or a list of them.")
    sampling = {key: value for key, value in given.items() if key not in ("_from_model_config", "transformers_version")}
    settings = (sampling if path.name == GENERATION_CONFIG else {}) | {"eos_token_id": ends}
    stated = text_config(read_json(folder / CONFIG))
    ids = {key: stated[key] for key in ("bos_token_id", "pad_token_id") if stated.get(key) is not None}
    if "pad_token_id" in ids:
        settings[PADDING_ROW] = ids["pad_token_id"]
    return ids | {key: value for key, value in settings.items() if value is not None or key not in ids}


def config_json(shape: LlamaConfig, context_length: int, dtype: str) -> dict[str, Any]:
    """With both versions' spellings, since transformers 4 would take 5's for a RoPE base of 10000."""
    family, stated = FAMILIES[shape.family], vars(shape) | shape.by_key()
    scaling = None
    if shape.rope_scaling:
        scaling = {"rope_type": shape.rope_scaling.type} | shape.rope_scaling.model_dump()
        scaling.pop("type", None)
    rope: dict[str, Any] = {"rope_theta": shape.rope_theta, **(scaling or {"rope_type": "default"})}
    if "partial_rotary_factor" in family.switches:  # llama.cpp looks for it here
        rope["partial_rotary_factor"] = shape.partial_rotary_factor
    if "window_rope_theta" in family.switches:
        rope = {
            "full_attention": rope,
            "sliding_attention": {"rope_type": "default", "rope_theta": shape.window_rope_theta},
        }
    # Gemma and OLMo 3 need a window's size even if no layer has one.
    unused_window = family.keys.get("sliding_window") if "window_pattern" in family.switches else None
    scalar = stated["attention_scale"] ** -2
    of_some_families = {
        "sliding_window": stated["sliding_window"] or unused_window,
        "use_sliding_window": bool(stated["sliding_window"]),
        "layer_types": [LAYER_TYPES[letter] for letter in stated["window_pattern"]],
        "no_rope_layers": [int(letter == "R") for letter in stated["rope_pattern"]],
        "rope_local_base_freq": shape.window_rope_theta,
        "query_pre_attn_scalar": round(scalar) or 1,
        "attention_bias": all(stated[switch] for switch in family.biased),
        "use_qk_norm": bool(shape.qk_norm),
        "mlp_only_layers": list(range(stated["dense_layers"])),
        "n_shared_experts": shape.shared_expert_dim // (shape.expert_dim or 1) or 1,
        "num_nextn_predict_layers": 0,
        "full_attention_interval": (shape.mixer_pattern + "A").index("A") + 1,
    }
    if "mixer_pattern" in family.switches:
        of_some_families["layer_types"] = [MIXERS[letter] for letter in stated["mixer_pattern"]]
    return {
        "architectures": [family.architecture],
        "model_type": family.model_type,
        **{theirs: stated[ours] for ours, theirs in plain_keys(family).items()},
        **{key: value for key, value in of_some_families.items() if key in family.keys},
        "head_dim": shape.dim_per_head,
        _activation_key(family): next(theirs for theirs, ours in ACTIVATIONS.items() if ours == shape.activation),
        "pad_token_id": None,  # a family's default is a token of its own vocabulary
        "max_position_embeddings": context_length,
        "rope_theta": shape.rope_theta,
        "rope_scaling": scaling,
        "rope_parameters": rope,
        "torch_dtype": dtype,
        "dtype": dtype,
    }


def check_stated(folder: Path, shape: LlamaConfig) -> None:
    """A switch that `config_json` leaves out would be exported as another model."""
    architecture = FAMILIES[shape.family].architecture
    try:
        differences = shape.differences(_shape_of(read_json(folder / CONFIG))[0])
    except UserError as error:
        raise UserError(f"transformers' {architecture} would compute another model: {error}") from None
    for key, (value, read_back) in differences.items():
        if not (isinstance(value, float) and math.isclose(value, read_back or 0, rel_tol=1e-6)):
            raise UserError(
                f"the {CONFIG} of {architecture} cannot state model.{key} = {value}. "
                "To export such a model, train it under a model.name whose family has that switch, or pass --plain. "
                "In a fork, name a new switch in pretrained/config_json.py."
            )
    if shape.dim % shape.n_heads and shape.family in ("llama", "gemma3"):
        raise UserError(
            f"transformers' {architecture} needs model.n_heads = {shape.n_heads} to divide model.dim = {shape.dim}. "
            "To export such a model, train it under another model.name."
        )


def _activation_key(family: Family) -> str:
    return "hidden_activation" if "hidden_activation" in family.keys else "hidden_act"


def _rope_type(rope: dict[str, Any]) -> Any:
    return rope.get("rope_type", rope.get("type", "default"))


def _table(given: dict[str, Any], key: str) -> dict[str, Any]:
    table = given.get(key) or {}
    if not isinstance(table, dict):
        raise UserError(f"{key} is {json.dumps(table)}, not a table. Fix it.")
    return table


def _validated(kind: type[M], given: dict[str, Any]) -> M:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0]) if first["loc"] else "rope_scaling"
        value = f" = {json.dumps(given[key])[:200]}" if key in given else ""
        raise UserError(f"{key}{value}: {first['msg']}. Fix it, or copy the model again.") from None


def _require(key: str, value: Any, computed: list[Any]) -> None:
    if value not in computed:
        raise NotNative(
            f"it has {key} = {json.dumps(value)[:200]}, but torchtrain computes only {key} = "
            f"{' or '.join(map(json.dumps, computed))[:300] or 'null'}. "
            "Use an unquantised model that docs/families.md lists."
        )
