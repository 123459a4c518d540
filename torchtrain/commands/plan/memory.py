"""The tensor bytes on the first rank, which has the largest shards, at each moment that can be a step's peak."""

from collections.abc import Iterator
from typing import NamedTuple

from torchtrain.commands.plan.activations import activations
from torchtrain.commands.plan.layout import Job
from torchtrain.commands.plan.weights import units
from torchtrain.config.degrees import share


class Memory(NamedTuple):
    """The peak is no sum of the others: gradients grow as activations go, and gathered weights come on top."""

    weights: int
    gradients: int
    moments: int
    activations: int
    peak: int


def memory(job: Job) -> Memory:
    shard = units(job).total * 4 // job.shards
    peak = 3 * shard + max(_without_fsdp(job) if job.dp == 1 else _with_fsdp(job))
    return Memory(shard, shard, 2 * shard, job.shape.n_layers * activations(job).block, peak)


def _with_fsdp(job: Job) -> Iterator[int]:
    size, active, n_layers, item = units(job), activations(job), job.shape.n_layers, job.itemsize
    head, tied = size.head or size.embedding, job.shape.tie_embeddings
    reshard = job.reshard and job.shards > 1
    one_block = size.block * item if reshard else 0  # gathered, where `base` does not have them all
    buffer = item if job.shards > 1 else 0  # an all-gather's output, from which the weights are copied

    def base(n_blocks: int, reduced: int) -> int:
        """With this many blocks between their forward and backward, and this many gradients finished."""
        gradients = (size.total if job.n_micro_batches > 1 else reduced) * 4 // job.shards
        gathered = size.embedding + (0 if reshard else n_blocks * size.block)
        return gradients + n_blocks * active.block + gathered * item

    def reducing(unit: int) -> int:
        """A gradient is copied to float32, and dropped before there is room for its shard of the sum."""
        return unit * 4 + max(unit * item, unit * 4 // job.shards)

    # Forward gathers the last block, then the head, each while the buffer before is still held.
    yield base(n_layers - 1, 0) + size.block * (item + buffer) + (size.block if n_layers > 1 else 0) * buffer
    yield base(n_layers, 0) + size.block * buffer + size.head * (item + buffer)
    # The loss, its backward, and the reduce-scatter of the head's gradient.
    at_head = base(n_layers, 0) + size.head * item + one_block
    yield at_head + (size.block * buffer if tied else size.head * buffer - one_block) + active.loss + _fused(head, item)
    yield at_head + 2 * head * item + active.head_backward
    yield base(n_layers, 0) + one_block + reducing(size.head) + active.head_backward
    # A block's backward: early, late, and its reduce-scatter. Those between the ends lie on a line.
    waiting = head * item if tied else 0  # the head's gradient, until the embedding's joins it
    for done in {0, min(1, n_layers - 1), max(0, n_layers - 2), n_layers - 1}:
        left = n_layers - done - 1
        now = base(left, size.head + done * size.block) + waiting + (one_block if left else 0)
        # The last reduce-scatter's input is held until the next one starts.
        computing = now + size.block * item + (size.block if done else size.head) * 4
        yield computing + active.backward + _widest_matrix(job) * item
        yield computing + size.block * item + 3 * active.stream
        yield now + reducing(size.block) + active.stream
    # The embedding's backward, and its reduce-scatter.
    at_end = base(0, size.total - size.embedding)
    yield at_end + size.block * 4 + waiting + _embedding_gradient(job, item)
    yield at_end - size.embedding * item + reducing(size.embedding)


def _without_fsdp(job: Job) -> Iterator[int]:
    size, active, n_layers, item = units(job), activations(job), job.shape.n_layers, job.itemsize
    head, tied = size.head or size.embedding, job.shape.tie_embeddings
    cast = item if item < 4 else 0  # each product makes a 16-bit copy of its weight, and keeps it like an activation
    kept = active.block + (size.block * cast if job.activation_checkpoint == "none" else 0)
    # With no FSDP to shard it over tp, an untied embedding's gradient stays whole until the update.
    gradients = size.total + (0 if tied else job.shape.vocab_size * job.shape.dim - size.embedding)

    def base(n_blocks: int, finished: int) -> int:
        waiting = head if tied and finished else 0
        return 4 * (gradients + waiting if job.n_micro_batches > 1 else finished) + n_blocks * kept

    yield base(n_layers, 0) + active.loss + head * cast + _fused(head, item)
    yield base(n_layers, 0) + active.head_backward + head * (4 + item)
    for done in (0, n_layers - 1):
        now = base(n_layers - done - 1, head + done * size.block)
        yield now + active.backward + size.block * cast + _widest_matrix(job) * 4
    yield base(0, head + n_layers * size.block) + _embedding_gradient(job, 4)


def _fused(head: int, item: int) -> int:
    """The loss's forward sums the head's gradient in float32, from 16-bit parts if the weight is 16-bit."""
    return head * (4 if item == 4 else 6)


def _widest_matrix(job: Job) -> int:
    return job.shape.dim * share(max(job.shape.dim, job.shape.hidden_dim), job.tp)


def _embedding_gradient(job: Job, item: int) -> int:
    """Each tp rank forms the whole vocabulary's, then copies its rows out. A tied one is then added to the head's."""
    shape = job.shape
    own = share(shape.vocab_size, job.tp) * shape.dim * item
    whole = shape.vocab_size * shape.dim * item
    stream = job.rows * job.seq_len * shape.dim * item
    return whole + max(stream, own * ((job.tp > 1) + shape.tie_embeddings))
