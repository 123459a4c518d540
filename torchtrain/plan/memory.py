"""The tensor bytes on the first rank, which has the largest shards, at each moment that can be a step's peak."""

from typing import NamedTuple

from torchtrain.plan.activations import activations
from torchtrain.plan.job import Job, share
from torchtrain.plan.weights import units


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


def _with_fsdp(job: Job) -> list[int]:
    size, active, n_layers, item = units(job), activations(job), job.shape.n_layers, job.itemsize
    head, tied = size.head or size.embedding, job.shape.tie_embeddings
    reshard = job.reshard and job.shards > 1
    buffer = item if job.shards > 1 else 0  # an all-gather's output, from which the weights are copied

    def base(n_blocks: int, reduced: int) -> int:
        """With this many blocks' backward, and the embedding's, still to come."""
        gradients = (size.total if job.n_micro_batches > 1 else reduced) * 4 // job.shards
        gathered = size.embedding + (0 if reshard else n_blocks * size.block)
        return gradients + n_blocks * active.block + gathered * item

    def reducing(unit: int) -> int:
        """A gradient is copied to float32, and dropped before there is room for its shard of the sum."""
        return unit * 4 + max(unit * item, unit * 4 // job.shards)

    next_block = size.block * item if reshard else 0  # gathered ahead
    last_unit = size.head * item or next_block
    at_loss = base(n_layers, 0) + last_unit + (size.head or size.block) * buffer
    moments = [at_loss + active.loss + head * (4 if item == 4 else 6)]
    moments += [base(n_layers, 0) + last_unit + next_block + 2 * head * item + 4 * active.stream]
    moments += [base(n_layers, 0) + next_block + reducing(size.head) + 3 * active.stream]
    waiting = head * item if tied else 0  # the head's gradient, until the embedding's joins it
    for done in {0, min(1, n_layers - 1), max(0, n_layers - 2), n_layers - 1}:  # the rest lie on a line between
        left = n_layers - done - 1
        now = base(left, size.head + done * size.block) + waiting + (next_block if left else 0)
        # The last reduce-scatter's input is held until the next one starts.
        computing = now + size.block * item + (size.block if done else size.head) * 4
        moments += [computing + active.backward + size.block * item // 4]
        moments += [computing + size.block * item + 3 * active.stream, now + reducing(size.block) + active.stream]
    at_end = base(0, size.total - size.embedding)
    moments += [at_end + size.block * 4 + waiting + _embedding_gradient(job, item)]
    return [*moments, at_end - size.embedding * item + reducing(size.embedding)]


def _without_fsdp(job: Job) -> list[int]:
    size, active, n_layers, item = units(job), activations(job), job.shape.n_layers, job.itemsize
    head, accumulating = size.head or size.embedding, job.n_micro_batches > 1
    cast = item if item < 4 else 0  # each product makes a 16-bit copy of its weight, and keeps it like an activation
    kept = active.block + (size.block * cast if job.activation_checkpoint == "none" else 0)
    matrix = job.shape.dim * share(max(job.shape.dim, job.shape.hidden_dim), job.tp)
    tied = job.shape.tie_embeddings
    # With no FSDP to shard it, an untied embedding's gradient stays whole until the update.
    gradients = size.total + (0 if tied else job.shape.vocab_size * job.shape.dim - size.embedding)

    def base(n_blocks: int, finished: int) -> int:
        waiting = head if tied and finished else 0
        return 4 * (gradients + waiting if accumulating else finished) + n_blocks * kept

    moments = [
        base(n_layers, 0) + active.loss + head * (4 + 2 * cast),
        base(n_layers, 0) + 4 * active.stream + head * 8,
    ]
    for done in (0, n_layers - 1):
        now = base(n_layers - done - 1, head + done * size.block)
        moments += [now + active.backward + size.block * cast + matrix * 4]
    return [*moments, base(0, head + n_layers * size.block) + _embedding_gradient(job, 4)]


def _embedding_gradient(job: Job, item: int) -> int:
    """Each tp rank forms the whole vocabulary's, then copies its rows out. A tied one is then added to the head's."""
    shape = job.shape
    own = share(shape.vocab_size, job.tp) * shape.dim * item
    whole = shape.vocab_size * shape.dim * item
    stream = job.rows * job.seq_len * shape.dim * item
    return whole + max(stream, own * ((job.tp > 1) + shape.tie_embeddings))
