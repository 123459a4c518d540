"""What a micro-batch's activations take on one rank. When the model comes to keep other tensors, change this file."""

from typing import NamedTuple

from torchtrain.commands.plan.layout import Job
from torchtrain.config.chunks import CHUNK_TOKENS
from torchtrain.config.degrees import share


class Activations(NamedTuple):
    """In bytes."""

    block: int  # what each block keeps from forward to backward
    backward: int  # the most that one block holds in its backward, with what it kept or recomputes
    loss: int  # the most that the last norm and the loss hold, without the head's weight and gradient
    head_backward: int  # the same, in backward
    stream: int  # this rank's part of the residual stream


def activations(job: Job) -> Activations:
    shape, tp, mode = job.shape, job.tp, job.activation_checkpoint
    tokens, own_tokens = job.rows * job.seq_len, job.rows * share(job.seq_len, tp)
    column = tokens * job.itemsize
    stream, whole = own_tokens * shape.dim * job.itemsize, column * shape.dim  # before and after tp's gather
    q, kv = whole // tp, column * shape.kv_heads * shape.head_dim // tp
    hidden = column * share(shape.hidden_dim, tp)

    # CUDA's fused norm keeps its input, and a CPU's two float32 tensors. The next product keeps the gathered result.
    norm = (stream if job.device == "cuda" else 2 * own_tokens * shape.dim * 4) + whole
    attended = q + tokens * shape.n_heads // tp * 4  # the result, and each softmax's sum
    # On CUDA only the plain 16-bit kernel groups heads. On a CPU, documents' results are joined in a copy.
    repeated = job.device == "cuda" and (job.mask_documents or job.itemsize == 4)
    joined = q if job.device == "cpu" and job.mask_documents else 0
    attention = q + 2 * (q if repeated else kv) + attended + joined
    everything = 2 * norm + attention + 3 * hidden  # gate, up and their product

    # Selective checkpointing keeps q, k, v, attention and its projection, and gate and up if tp has made them narrow.
    selected = q + 2 * kv + attended + stream + (2 * hidden if hidden <= whole else 0)
    block = {"none": everything, "selective": stream + selected, "full": stream}[mode]
    # Beside what is recomputed stays the block's input, unless that is what the norm keeps.
    beside = stream if mode != "none" and job.device == "cpu" and job.itemsize < 4 else 0
    # The gate's backward has three more hidden tensors alive; before it, the stream's gradient is gathered.
    backward = everything + beside + stream + max(3 * hidden, whole + hidden)

    logits = min(tokens, CHUNK_TOKENS[job.device]) * share(shape.vocab_size, tp) * (4 if job.itemsize == 4 else 6)
    return Activations(block, backward, norm + whole + logits, norm + whole, stream)
