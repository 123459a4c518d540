"""Whether transformers would compute the model that an export stands for. Its twin is exported, and tried there."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtrain.config.any_shape import Shape, TransformersShape
from torchtrain.errors import UserError, first_line, import_extra
from torchtrain.models.backend.net import library
from torchtrain.models.stock import computes_as_stock
from torchtrain.models.twin import LENGTH, agree, probe_logits, probe_tokens, twin_of, twin_shape
from torchtrain.pretrained.config_json import config_json
from torchtrain.pretrained.model_files import CONFIG, write_json
from torchtrain.pretrained.weight_files import write_weights

_NO_IDS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}  # a family's own are beyond the twin's


def refuse_unlike_transformers(shape: Shape) -> None:
    """Unedited code can do without transformers."""
    if isinstance(shape, TransformersShape):  # which has proved itself against transformers already
        return
    if not importlib.util.find_spec("transformers") and computes_as_stock():
        return
    import_extra("transformers", "transformers", "checking the export of an edited model")
    transformers = library()
    with twin_of(shape) as twin:
        ours, weights = probe_logits(twin), twin.state_dict()

    def fill(tensors: dict[str, Tensor]) -> None:
        for name, x in tensors.items():
            x.copy_(weights[name])

    small = twin_shape(shape)
    settings: dict[str, Any] = config_json(small, 64 * LENGTH, "float32") | _NO_IDS
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, CONFIG), settings)
        write_weights(Path(folder), small, fill, torch.float32, shard_bytes=2**40)
        try:
            theirs = _logits_in(transformers, folder)
        except UserError:  # as when it is older than this family
            if computes_as_stock():
                return
            raise
    if not agree(ours, theirs):
        raise UserError(
            f"transformers' {settings['architectures'][0]} computes something else than this code's model does, so the "
            "export would be another model. If you have edited the model, pass --plain to write only its tensors and "
            "its tokenizer, or train under a model.name whose family has that edit. If not, upgrade transformers."
        )


def _logits_in(transformers: Any, folder: str) -> Tensor:
    log = transformers.logging
    verbosity, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()  # what it has to say is of the twin, which the user knows nothing of
    log.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            return transformers.AutoModelForCausalLM.from_pretrained(folder)(probe_tokens(), use_cache=False).logits
    except Exception as error:
        raise UserError(
            f"transformers {transformers.__version__} could not run the export: {first_line(error)}. Upgrade it."
        ) from error
    finally:
        log.set_verbosity(verbosity)
        if had_bars:
            log.enable_progress_bar()
