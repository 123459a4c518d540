"""`torchtrain export`: a model as a Hugging Face folder, from one process."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError

from torchtrain.errors import TorchtrainError, UserError
from torchtrain.files import flush
from torchtrain.pretrained.config_json import check_stated, config_json
from torchtrain.pretrained.folder import CONFIG, GENERATION_CONFIG, SMALL_FILES, write_json
from torchtrain.pretrained.model_source import open_source
from torchtrain.pretrained.tokenizer_files import write_tokenizer
from torchtrain.pretrained.weight_files import write_weights


def export(
    name: str,
    out: str | Path,
    *,
    dtype: str = "float32",
    shard_mb: float = 2000,
    context_length: int | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the model that `name` stands for to the folder `out`. Returns the folder that it was read from."""
    with _published(Path(out).expanduser(), overwrite) as folder:
        source = open_source(name)
        tokenizer, context_length = source.tokenizer(), context_length or source.context_length
        stops = source.stop_ids(tokenizer)
        ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": stops[0] if len(stops) == 1 else stops or None}
        write_json(folder / CONFIG, config_json(source.shape, context_length, dtype) | ids)
        check_stated(folder, source.shape)
        write_json(folder / GENERATION_CONFIG, source.generation | ids | {"pad_token_id": stops[0] if stops else None})
        # Only a model that was trained here can have learnt our layout of instructions.
        write_tokenizer(tokenizer, folder, context_length, add_template=source.config is not None)
        write_weights(folder, source.shape, source.fill, getattr(torch, dtype), round(shard_mb * 1e6))
    return source.folder


@contextmanager
def _published(out: Path, overwrite: bool) -> Iterator[Path]:
    """A hidden folder to write in, which takes the name `out` once it is complete and on the disk."""
    try:
        _check_target(out, overwrite)
        target = out.resolve()
        work = target.with_name(f".{target.name}.partial")
        if work.exists():
            raise UserError(f"{work} exists: another export to {out} is running, or was killed. If killed, delete it.")
        work.mkdir(parents=True)
        try:
            (new := work / "new").mkdir()
            yield new
            for path in (*new.iterdir(), new):
                flush(path)
            _check_target(out, overwrite)  # minutes may have passed
            if target.exists():
                target.rename(work / "old")
            new.rename(target)
            flush(target.parent)
        finally:
            if (work / "old").exists() and not target.exists():  # interrupted between the two renames
                (work / "old").rename(target)
            shutil.rmtree(work, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise TorchtrainError(f"cannot write {out}: {error}. Mend that, or name another folder.") from None


def _check_target(out: Path, overwrite: bool) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"{out} is a file. Name a new folder.")
    if out.resolve().is_mount() or out.samefile("."):
        raise UserError(f"{out} is a mount point or the working folder, so it cannot be replaced. Name a folder in it.")
    for path in sorted(out.iterdir()):
        if path.is_dir() or not any(map(path.match, [*SMALL_FILES, "model*.safetensors"])):
            raise UserError(f"{out} holds {path.name}, which no export wrote or would replace. Name a new folder.")
    if not overwrite and any(out.iterdir()):
        raise UserError(f"{out} holds a model already. Name a new folder, or pass --overwrite.")
