"""A folder's safetensors files, under our parameters' names. RoPE's layout is the same as ours.

safetensors is imported where it is used, since training from scratch does not need it.
"""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtrain.checkpoint.tensors import listed
from torchtrain.config.families import FAMILIES
from torchtrain.config.shape import LlamaConfig
from torchtrain.errors import UserError
from torchtrain.models.initialisation import Region
from torchtrain.pretrained.model_files import CONFIG, INDEX, WEIGHTS, read_json, write_json
from torchtrain.pretrained.tensor_names import EMBEDDING, HEAD, Layout, StoredTensor, stored_as


class Weights:
    """A model's files, whose headers have been checked against its shape."""

    def __init__(self, folder: Path, shape: LlamaConfig) -> None:
        self.folder, self.files = folder, tensor_files(folder)
        prefixes = untouched_prefixes(folder, shape)
        trained = {name for name in self.files if not name.startswith(prefixes)}
        self.has_untouched, self.layout = len(trained) < len(self.files), Layout.of(trained)
        self._stored = stored_as(shape, self.layout)
        self.sizes: dict[str, torch.Size] = {}
        self._places: dict[str, list[str]] = {}  # each of our tensors' name in the files, or one for each expert
        for theirs, stored in self._stored.items():
            self.sizes |= stored.parts
            for ours in stored.parts:
                self._places.setdefault(ours, []).append(theirs)
        embedding, head = self.layout.renamed(EMBEDDING), self.layout.renamed(HEAD)
        wanted = set(self._stored)
        if shape.tie_embeddings and head in trained:  # a tied matrix may be stored under either name, or both
            self._stored[head] = self._stored[embedding]
            self._places["tok_embeddings.weight"] = [either for either in (embedding, head) if either in trained]
            wanted = wanted - {embedding} | set(self._places["tok_embeddings.weight"])
        with _reading(self.files) as sliced:
            for name in sorted(trained & wanted):
                _check(self.files[name], name, sliced(name), list(self._stored[name].size))
        if faults := listed("lacks", wanted - trained) + listed("also has", trained - wanted):
            raise UserError(
                f"{folder} {', and '.join(faults)}, so it is not the model that its {CONFIG} describes. "
                "Copy the model again, or use its unquantised release."
            )

    def read(self, name: str, region: Region = ()) -> Tensor:
        """One region of one of our parameters. The files are mapped, so no more than that is read."""
        region = region or tuple(slice(0, n) for n in self.sizes[name])
        places = self._places[name]
        stored = self._stored[places[0]]
        with _reading(self.files) as sliced:
            if stored.expert is not None:
                return torch.stack([sliced(each)[region[1:]] for each in places[region[0]]])
            dim = stored.row_dim
            regions = [(*region[:dim], rows, *region[dim + 1 :]) for rows in stored.rows_of(name, region[dim])]
            copies = [_joined([sliced(each)[part] for part in regions], dim) for each in places]
        if len(copies) > 1 and not torch.equal(*copies):
            raise UserError(
                f"{self.folder / CONFIG} has tie_word_embeddings = true, but {places[1]} differs from {places[0]}. "
                "Set it to false."
            )
        return copies[0]


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def untouched_prefixes(folder: Path, shape: LlamaConfig) -> tuple[str, ...]:
    """How the names of the tensors that we do not train begin. GLM's drafting layers follow its last block."""
    family, key = FAMILIES[shape.family], "num_nextn_predict_layers"
    drafting = read_json(folder / CONFIG).get(key, family.keys[key]) if key in family.keys else 0
    layers = range(shape.n_layers, shape.n_layers + (drafting or 0))
    return (*family.untouched, *(f"model.layers.{layer}." for layer in layers))


def tensor_files(folder: Path) -> dict[str, Path]:
    """The file of each tensor. Older versions stored RoPE's frequencies, which all now compute."""
    files: dict[str, Path] = {}
    for path in (folder / name for name in weight_files(folder)):
        with opened(path) as file:
            files |= dict.fromkeys(file.keys(), path)
    return {name: path for name, path in files.items() if not name.endswith("rotary_emb.inv_freq")}


def read_tensors(files: Mapping[str, Path]) -> dict[str, Tensor]:
    with _reading(files) as sliced:
        return {name: sliced(name)[...] for name in files}


def weight_files(folder: Path) -> list[str]:
    """The single file if it is there, as transformers chooses; else those that the index names."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    places = read_json(folder / INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise UserError(f"{folder / INDEX} has no weight_map of file names. Copy the model again.")
    return sorted(set(places.values()))


def no_safetensors(place: object) -> UserError:
    return UserError(
        f"{place} has no {WEIGHTS} or {INDEX}. Pickled (.bin, .pth) and GGUF weights are not read: "
        "load those with transformers, and write a folder with save_pretrained."
    )


def write_weights(
    folder: Path,
    shape: LlamaConfig,
    fill: Callable[[dict[str, Tensor]], None],
    dtype: torch.dtype,
    shard_bytes: int,
    layout: Layout | None = None,
    untouched: dict[str, Tensor] | None = None,
) -> None:
    """`fill` gets one shard's tensors at a time, under our names. `untouched` come last."""
    stored = stored_as(shape, layout)
    shards: list[list[str]] = []
    room = 0
    for name, each in stored.items():
        # A stack of experts is filled at once, so it stays in the shard of its first expert.
        size = 0 if each.expert else sum(part.numel() for part in each.parts.values()) * dtype.itemsize
        if size and size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= size
    makers = [partial(_filled, {name: stored[name] for name in shard}, fill, dtype) for shard in shards]
    write_shards(folder, [*makers, untouched.copy] if untouched else makers)


def write_shards(folder: Path, makers: Sequence[Callable[[], dict[str, Tensor]]]) -> None:
    """Each of `makers` gives one file's tensors, which are dropped before the next are made."""
    n_files = len(makers)
    files = [f"model-{i + 1:05}-of-{n_files:05}.safetensors" for i in range(n_files)] if n_files > 1 else [WEIGHTS]
    places: dict[str, str] = {}
    total = 0
    for file, make in zip(files, makers, strict=True):
        tensors = make()
        save_tensors(tensors, folder / file)
        shutil.copymode(folder / CONFIG, folder / file)  # safetensors ignores the umask, and lets only the owner read
        places |= dict.fromkeys(tensors, file)
        total += sum(x.nbytes for x in tensors.values())
        del tensors
    if n_files > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def _filled(
    stored: dict[str, StoredTensor], fill: Callable[[dict[str, Tensor]], None], dtype: torch.dtype
) -> dict[str, Tensor]:
    sizes = {name: size for each in stored.values() for name, size in each.parts.items()}
    # Rounding the router's bias would change which experts a token takes, so it is published in float32 too.
    ours = {
        name: torch.empty(size, dtype=torch.float32 if name.endswith(".selection_bias") else dtype)
        for name, size in sizes.items()
    }
    fill(ours)
    refuse_not_finite(ours)
    tensors = {}
    for name, each in stored.items():
        tensors[name] = each.join(ours)
        for part in each.parts if each.expert is None else ():  # joining may have copied them
            del ours[part]
    return tensors


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    from safetensors.torch import save_file

    save_file(tensors, path, metadata={"format": "pt"})


def refuse_not_finite(tensors: dict[str, Tensor]) -> None:
    for name, x in tensors.items():
        lowest, highest = x.aminmax()  # which needs no second tensor of that size
        if not (lowest.isfinite() and highest.isfinite()):
            raise UserError(f"{name} is not finite as {x.dtype}. Use another --dtype, or an earlier checkpoint.")


@contextmanager
def _reading(files: Mapping[str, Path]) -> Iterator[Callable[[str], Any]]:
    """Gives a tensor that is read where it is indexed. A file is opened once, however many experts it holds."""
    with ExitStack() as stack:
        file_at = cache(lambda path: stack.enter_context(opened(path)))
        yield lambda name: file_at(files[name]).get_slice(name)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    if path.name == WEIGHTS and not path.exists():
        raise no_safetensors(path.parent)
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {path}: {error}. Copy it again; in a git clone, run git lfs pull.") from None


def _check(path: Path, name: str, header: Any, size: list[int]) -> None:
    if header.get_dtype() not in ("F64", "F32", "F16", "BF16"):
        raise UserError(f"{path}: {name} is quantised, as {header.get_dtype()}. Use the model's unquantised release.")
    if header.get_shape() != size:
        raise UserError(f"{path}: {name} has shape {header.get_shape()}, but {CONFIG} makes it {size}. Fix that.")
