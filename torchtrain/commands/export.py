"""`torchtrain export`: a model as a Hugging Face folder, or its adapters as a PEFT one, from one process."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import torch
from safetensors import SafetensorError

from torchtrain.commands.export_own import has_built_in_tensors, refuse_unlike_built_in, write_plain
from torchtrain.config.any_shape import TransformersShape
from torchtrain.datasets import Tokenizer
from torchtrain.datasets.tokenizer.settings import MORE_TEMPLATES
from torchtrain.errors import TorchtrainError, UserError
from torchtrain.files import NO_LOCKS, flush
from torchtrain.pretrained.as_transformers import refuse_unlike_transformers
from torchtrain.pretrained.averaging import last_checkpoints, read_mean
from torchtrain.pretrained.config_json import PADDING_ROW, check_stated, config_json
from torchtrain.pretrained.converted_weights import write_converted
from torchtrain.pretrained.model_card import is_unedited_card, write_card
from torchtrain.pretrained.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION_CONFIG,
    MERGED_INTO,
    SMALL_FILES,
    TOKENIZER_CODE,
    WEIGHTS,
    is_by_transformers,
    write_json,
)
from torchtrain.pretrained.model_source import ModelSource, open_source
from torchtrain.pretrained.peft_files import write_adapter
from torchtrain.pretrained.tokenizer_files import fit_tokenizer_class, stop_ids, write_tokenizer
from torchtrain.pretrained.untouched import Untouched
from torchtrain.pretrained.weight_files import write_weights
from torchtrain.startup.own_model import BuildModel
from torchtrain.startup.probes import refuse_changed_model

_EXPORTED = [*SMALL_FILES, TOKENIZER_CODE, ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHTS, "model-?????-of-?????.safetensors"]


def export(
    name: str,
    out: str | Path,
    *,
    dtype: str = "float32",
    shard_mb: float = 2000,
    context_length: int | None = None,
    overwrite: bool = False,
    adapter: bool = False,
    average: int = 1,
    text_only: bool = False,
    plain: bool = False,
    build: BuildModel | None = None,
    allow_changed_model: bool = False,
) -> Path:
    """Write the model that `name` stands for to the folder `out`. Returns the folder that it was read from.

    A LoRA run's adapters are merged into the weights, or with `adapter` written alone.
    `average` is the number of checkpoints, up to that one, whose mean is written.
    `text_only` leaves out what a published model had beside its text model, such as a vision tower.
    `plain` writes only the tensors, under the model's own names, and the tokenizer. `build` makes a user's own model.
    """
    if adapter and average > 1:
        raise UserError("--average takes the mean of merged weights, which no adapter gives. Leave --adapter out.")
    command = json.dumps([name, dtype, shard_mb, context_length, adapter, average, text_only, plain])
    with _published(Path(out).expanduser(), overwrite, command) as folder:
        source = open_source(name, own_model=bool(build))
        sources = last_checkpoints(source, average)
        for each in sources:
            refuse_changed_model(each.folder, each.manifest, allow_changed_model)
        _refuse_to_replace_base(source, Path(out).expanduser())
        if build and source.manifest and source.manifest.own_model:
            plain = plain or not has_built_in_tensors(source)
            if not plain:
                refuse_unlike_built_in(source, build, allow_changed_model)
        if plain and adapter:
            raise UserError("peft cannot load adapters into a model that transformers lacks. Leave --adapter out.")
        tokenizer, context_length = source.tokenizer(), context_length or source.context_length
        eos_id = _eos_id(source, tokenizer)
        ids, generation = _token_ids(source, tokenizer, eos_id)
        write_json(folder / GENERATION_CONFIG, generation)
        # Only a model that was trained here can have learnt our layout of instructions.
        write_tokenizer(tokenizer, folder, context_length, add_template=source.config is not None, eos_id=eos_id)
        if plain:
            write_plain(folder, sources, getattr(torch, dtype))
        elif adapter:
            write_adapter(source, folder, getattr(torch, dtype))
            refuse_unlike_transformers(source.shape)
        else:
            settings = _settings(source, context_length, dtype, ids, text_only)
            if source.is_merged_into_nf4:
                settings[MERGED_INTO] = "nf4"
            _write_model(folder, sources, settings, round(shard_mb * 1e6), None if text_only else source.untouched())
        if not plain:
            write_card(folder, name, sources, adapter=adapter)
    if plain:
        print("the export is for your own code, not for transformers: load it with safetensors.torch.load_model")
    if source.is_merged_into_nf4 and not adapter:
        print("the adapters are merged into the base as it was trained on: with its weights rounded to 4 bits (nf4)")
    return source.folder


def _settings(
    source: ModelSource, context_length: int, dtype: str, ids: dict[str, Any], text_only: bool
) -> dict[str, Any]:
    """Those of config.json."""
    if not isinstance(source.shape, TransformersShape):
        return config_json(source.shape, context_length, dtype) | ids
    if context_length != source.context_length:
        raise source.shape.refusal("--context-length", "Leave it out.")
    if source.shape.has_other_parts and not text_only:
        raise source.shape.refusal("Exporting more than the text model, such as a vision tower,", "Pass --text-only.")
    return source.shape.config_json(dtype, ids)


def _write_model(
    folder: Path, sources: list[ModelSource], settings: dict[str, Any], shard_bytes: int, untouched: Untouched | None
) -> None:
    shape, dtype, fill = sources[-1].shape, getattr(torch, settings["dtype"]), partial(read_mean, sources)
    write_json(folder / CONFIG, untouched.around(settings) if untouched else settings)
    fit_tokenizer_class(folder)
    if isinstance(shape, TransformersShape):
        return write_converted(folder, shape, fill, dtype, shard_bytes)
    check_stated(folder, shape)  # first, since it can name the key
    refuse_unlike_transformers(shape)
    if untouched:
        untouched.refuse_other_vocabulary(shape)
        untouched.copy_processor(folder)
        write_weights(folder, shape, fill, dtype, shard_bytes, untouched.layout, untouched.tensors())
    else:
        write_weights(folder, shape, fill, dtype, shard_bytes)


def _eos_id(source: ModelSource, tokenizer: Tokenizer) -> int | None:
    """A base model that has learnt to chat gets the end of a turn as its EOS. Some programs stop at no other token."""
    stopped_at = [tokenizer.eos_id, *source.generation.get("eos_token_id", [])]
    ends = tokenizer.end_of_turn_ids
    return ends[0] if source.learnt_chat and ends and ends[0] not in stopped_at else tokenizer.eos_id


def _token_ids(source: ModelSource, tokenizer: Tokenizer, eos_id: int | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The ids that config.json states, and all of generation_config.json."""
    settings = dict(source.generation)
    stops = stop_ids(tokenizer, settings)
    stops.sort(key=lambda token: token != eos_id)
    padding_row = settings.pop(PADDING_ROW, None)
    ids = {
        "bos_token_id": settings.get("bos_token_id") if tokenizer.bos_id is None else tokenizer.bos_id,
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
        "pad_token_id": padding_row if padding_row in range(source.shape.vocab_size) else None,
    }
    # Without one, `generate` would pad with the first end token too, and warn of it.
    pads = [settings.get("pad_token_id"), tokenizer.specials.get(tokenizer.config.get("pad_token", "")), *stops]
    pad_id = next((token for token in pads if token in range(source.shape.vocab_size)), None)
    return ids, settings | ids | {"pad_token_id": pad_id}


def _refuse_to_replace_base(source: ModelSource, out: Path) -> None:
    base = source.base
    while base:
        if base.folder.resolve() == out.resolve():
            raise UserError(f"{out} has the frozen weights that {source.folder} needs. Name a new folder.")
        base = base.base
    if is_by_transformers(out):  # any run may have it as its base, and keeps a link only to an export
        raise UserError(f"{out} holds a model that no export wrote, so it is not replaced. Name a new folder.")


@contextmanager
def _published(out: Path, overwrite: bool, command: str) -> Iterator[Path]:
    """A hidden folder to write in, which takes the name `out` once it is complete and on the disk.

    A lock file comes first and goes last, so whatever stands beside an unlocked one is a killed export's. Just before
    the rename it gets the `command`, which may then be repeated even if the kill left `out` complete.
    """
    try:
        _check_target(out, overwrite=True)
        target = out.resolve()
        work, lock = (target.with_name(f".{target.name}.{kind}") for kind in ("partial", "lock"))
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(lock, out) as was_killed:
            if work.exists() and not was_killed:
                lock.unlink()
                raise UserError(
                    f"{work} exists: another export to {out} is running, or was killed. If killed, delete it."
                )
            unfinished = lock.read_text(errors="replace") == command
            overwrite |= unfinished
            try:
                _clear(work, target)
                _check_target(out, overwrite)
                new = work / "new"
                new.mkdir(parents=True)
                yield new
                for path in (*new.iterdir(), new):
                    flush(path)
                _check_target(out, overwrite)  # minutes may have passed
                lock.write_text(command)
                unfinished = True
                if target.exists():
                    target.rename(work / "old")
                new.rename(target)
                flush(target.parent)
                unfinished = False
            finally:
                with suppress(OSError):  # the next export clears what is left
                    _clear(work, target)
                    if not unfinished:
                        lock.unlink()
    except (OSError, SafetensorError) as error:
        raise TorchtrainError(f"cannot write {out}: {error}. Fix that, or name another folder.") from None


@contextmanager
def _locked(path: Path, out: Path) -> Iterator[bool]:
    """Gives whether the file was there already. The system drops the lock when this process dies."""
    existed = path.exists()
    with ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(path, blocking=False, fallback_to_soft=False))
        except filelock.Timeout:
            raise UserError(f"another export to {out} is running. Wait for it, or name another folder.") from None
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            if existed:  # and nothing tells whether that export lives
                raise UserError(
                    f"another export to {out} is running, or was killed. If killed, delete {path.parent}/.{out.name}.*"
                ) from None
        yield existed


def _clear(work: Path, target: Path) -> None:
    if (work / "old").exists() and not target.exists():  # interrupted between the two renames
        (work / "old").rename(target)
    if work.exists():
        shutil.rmtree(work)


def _check_target(out: Path, overwrite: bool) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"{out} is a file. Name a new folder.")
    if out.resolve().is_mount() or out.samefile("."):
        raise UserError(f"{out} is a mount point or the working folder, so it cannot be replaced. Name a folder in it.")
    for path in sorted(out.rglob("*")):
        if is_unedited_card(path):
            continue
        if path != out / MORE_TEMPLATES and (path.is_dir() or not any(map(path.match, _EXPORTED))):
            raise UserError(f"{out} holds {path.name}, which no export wrote or would replace. Name a new folder.")
    if not overwrite and any(out.iterdir()):
        raise UserError(f"{out} holds a model already. Name a new folder, or pass --overwrite.")
