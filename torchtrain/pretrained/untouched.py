"""What a published model has beside the text model that we train: a vision tower, layers that draft further tokens,
and its processor's files. A run keeps them beside its checkpoints, and an export puts them back.
"""

import hashlib
import json
import logging
import shutil
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtrain.checkpoint.manifest import Manifest
from torchtrain.config.shape import LlamaConfig
from torchtrain.errors import UserError
from torchtrain.files import flush
from torchtrain.pretrained.config_json import is_multimodal, read_config, text_config
from torchtrain.pretrained.frozen_base import beside
from torchtrain.pretrained.model_files import (
    CHAT_TEMPLATE,
    CONFIG,
    PROCESSOR_FILES,
    PROCESSOR_TEMPLATE,
    WEIGHTS,
    read_json,
)
from torchtrain.pretrained.tensor_names import Layout
from torchtrain.pretrained.weight_files import read_tensors, save_tensors, tensor_files, untouched_prefixes

logger = logging.getLogger(__name__)

UNTOUCHED = (
    "untouched"  # in a manifest's `inherited`: their `digest`, the `layout`, and the `folder` that they came from
)


@dataclass(frozen=True)
class Untouched:
    folder: Path  # the published model's, or a run's copy that lacks the text model
    layout: Layout  # of the published model

    @property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / CONFIG)

    def tensors(self) -> dict[str, Tensor]:
        """The files are mapped, so this takes no memory."""
        prefixes = untouched_prefixes(self.folder, read_config(self.folder)[0])
        files = tensor_files(self.folder)
        return read_tensors({name: path for name, path in files.items() if name.startswith(prefixes)})

    def digest(self) -> str:
        sums = {name: zlib.crc32(x.flatten().view(torch.uint8).numpy().data) for name, x in self.tensors().items()}
        return hashlib.sha256(json.dumps([sums, self.config], sort_keys=True).encode()).hexdigest()[:16]

    def record(self) -> dict[str, Any]:
        return {"digest": self.digest(), "layout": asdict(self.layout), "folder": str(self.folder.absolute())}

    def around(self, text: dict[str, Any]) -> dict[str, Any]:
        """The published config.json, with ours in the place of its text model's."""
        outer = self.config
        theirs = outer["text_config"] if is_multimodal(outer) else outer
        text = theirs | text | {key: theirs[key] for key in ("num_nextn_predict_layers",) if key in theirs}
        # How an image's rows and columns share RoPE's frequencies.
        rope = (theirs.get("rope_parameters") or {}) | (theirs.get("rope_scaling") or {})
        for key in ("rope_parameters", "rope_scaling"):
            if text[key]:
                text[key] = text[key] | {name: value for name, value in rope.items() if name.startswith("mrope_")}
        text.pop("transformers_version", None)  # see `is_by_transformers`
        if not is_multimodal(outer):
            return text
        del text["architectures"]
        ids = [key for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in outer]
        outer |= {key: text[key] for key in ("tie_word_embeddings", "dtype", "torch_dtype", *ids)}
        outer.pop("transformers_version", None)
        return outer | {"text_config": text}

    def refuse_other_vocabulary(self, shape: LlamaConfig) -> None:
        rows = text_config(self.config).get("vocab_size", shape.vocab_size)
        for name in self.tensors() if rows != shape.vocab_size else ():
            if name.endswith("embed_tokens.weight"):
                raise UserError(
                    f"the model's vocabulary has grown to {shape.vocab_size}, but {name}, which was not trained, has "
                    f"{rows} rows. Pass --text-only to leave it out."
                )

    def copy_processor(self, folder: Path) -> None:
        for name in PROCESSOR_FILES:
            is_outdated = name == PROCESSOR_TEMPLATE and (folder / CHAT_TEMPLATE).exists()  # and would overrule that
            if (self.folder / name).exists() and not is_outdated:
                shutil.copyfile(self.folder / name, folder / name)

    def keep(self, record: dict[str, Any], checkpoints: Path) -> None:
        """config.json comes last and marks the copy as whole, since a bucket cannot rename a folder."""
        kept = checkpoints / kept_name(record)
        if kept.resolve() == self.folder.resolve():
            return
        logger.info(f"keeping the parts of {self.folder} that are not trained as {kept}, for export")
        shutil.rmtree(kept, ignore_errors=True)
        kept.mkdir(parents=True)
        self.copy_processor(kept)
        save_tensors(self.tensors(), kept / WEIGHTS)
        for path in kept.iterdir():
            flush(path)
        shutil.copyfile(self.folder / CONFIG, kept / CONFIG)
        shutil.copymode(kept / CONFIG, kept / WEIGHTS)
        for path in (kept / CONFIG, kept, checkpoints):
            flush(path)


def kept_name(record: dict[str, Any]) -> str:
    return f"untouched-{record['digest']}"


def find_untouched(checkpoint: Path, manifest: Manifest) -> Untouched:
    """The run's own copy, or else the original."""
    record = manifest.inherited[UNTOUCHED]
    for folder in (*beside(checkpoint, kept_name(record)), Path(record["folder"])):
        found = Untouched(folder, Layout(**record["layout"]))
        try:
            if found.digest() == record["digest"]:
                return found
        except UserError:
            continue
    raise UserError(
        f"{checkpoint} holds only the text model. The parts that were not trained, such as a vision tower, are not in "
        f"{kept_name(record)} beside it, nor in {record['folder']}. Put either back, or export with --text-only."
    )
