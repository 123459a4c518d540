"""How many numbers of the model a tp rank has, by FSDP unit, with the padding that uneven shards get."""

from typing import NamedTuple

from torchtrain.commands.plan.layout import Job
from torchtrain.config.degrees import share


class Units(NamedTuple):
    """Before sharding over dp. `head` is 0 where the embedding serves as the head."""

    embedding: int
    block: int
    head: int
    total: int


def units(job: Job) -> Units:
    shape, dim = job.shape, job.shape.dim
    q, kv = dim // job.tp, shape.kv_heads * shape.head_dim // job.tp
    hidden, vocabulary = share(shape.hidden_dim, job.tp), share(shape.vocab_size, job.tp)

    def padded(rows: int, columns: int = 1) -> int:
        return share(rows, job.shards) * job.shards * columns

    attention = padded(q, dim) + 2 * padded(kv, dim) + padded(dim, q)
    block = attention + 2 * padded(hidden, dim) + padded(dim, hidden) + 2 * padded(dim)
    embedding = padded(vocabulary, dim) + padded(dim)  # with the last norm
    head = 0 if shape.tie_embeddings else padded(vocabulary, dim)
    return Units(embedding, block, head, embedding + shape.n_layers * block + head)
