"""A source's shards, wherever they come from: the token cache, token arrays or a prepared folder."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from torchtrain.config.data import DataSection
from torchtrain.config.reading import TokenizerSection
from torchtrain.datasets.cache import Cache
from torchtrain.datasets.files.parts import Part
from torchtrain.datasets.files.prepared import Folder, Prepared, find_prepared, restore
from torchtrain.datasets.files.sources import Source
from torchtrain.datasets.readers.faults import Tally
from torchtrain.datasets.tokenizer.base import Tokenizer
from torchtrain.datasets.tokens.arrays import open_token_arrays
from torchtrain.datasets.tokens.index import StoredShard
from torchtrain.datasets.tokens.shards import Damaged, Header, Shard
from torchtrain.datasets.tokens.tokenise import tokenise
from torchtrain.errors import TorchtrainError, UserError


def open_shards(
    source: Source, parts: Sequence[Part], tokenizer: Tokenizer, cache: Cache, *, old: bool = False
) -> tuple[Sequence[Shard], Tally]:
    """The shards in order, built if need be, and what was left out of them. `old` is a run of version 0.1."""
    if source.prepared:
        return _prepared_shards(*source.prepared, tokenizer, cache)
    if source.holds_tokens:
        return open_token_arrays(source, parts, tokenizer, cache), Tally()
    return tokenise(source, parts, tokenizer, cache, old=old)


def located_tokenizer(section: TokenizerSection, data: DataSection, cache: Cache) -> TokenizerSection:
    """`section` with the path to read: a prepared folder's own tokenizer, unless another is named."""
    for entry in [data.dataset] if isinstance(data.dataset, str) else data.dataset:
        if found := find_prepared(entry if isinstance(entry, str) else entry.path, cache):
            prepared, _ = found
            # The config that prepared the folder needs no edit, though its tokenizer is far away by now.
            is_copied = section.path == prepared.marker["tokenizer_path"]
            if section.path is None or (is_copied and not os.path.exists(os.path.expanduser(section.path))):
                return section.model_copy(update={"path": str(prepared.tokenizer_folder(cache))})
    return section


def _prepared_shards(
    prepared: Prepared, entry: dict[str, Any], tokenizer: Tokenizer, cache: Cache
) -> tuple[list[StoredShard], Tally]:
    if prepared.marker["tokenizer"] != tokenizer.fingerprint:
        raise UserError(
            f"{prepared.name} was prepared with another tokenizer than this run's. Set tokenizer.path to "
            f"{prepared.tokenizer_folder(cache)}, or prepare the data again with this run's config."
        )
    folder, refuse = f"{prepared.folder.address}/shards", partial(_refuse, prepared.folder)
    shards = [
        StoredShard(folder, f"{header.digest}.shard", header, tokenizer.vocab_size, refuse)
        for header in map(Header._make, entry["shards"])
    ]
    return shards, Tally(**entry["left_out"])


def _refuse(folder: Folder, shard: StoredShard, damage: Damaged) -> NoReturn:
    raise TorchtrainError(f"{damage}. {restore(folder)}") from None
