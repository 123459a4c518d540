"""An entry of the token cache: a folder of shards, and the index.json that is written when they are complete."""

from pathlib import Path

from torchtrain.datasets.cache import recall
from torchtrain.datasets.readers.faults import Tally
from torchtrain.datasets.tokens.shards import CachedShard

Built = tuple[list[CachedShard], Tally]


def open_entry(folder: Path) -> Built | None:
    if (index := recall(folder / "index.json")) is None:
        return None
    shards = [shard for i in range(index["shards"]) if (shard := CachedShard.open(folder / f"{i}.shard"))]
    return (shards, Tally(**index["left_out"])) if len(shards) == index["shards"] else None
