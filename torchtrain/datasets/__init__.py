"""From the config's data sections to a dp rank's batches. Nothing here imports torch.

Start at corpus.py, which goes from the names to the samples:

    sources/      a name in the config -> files on a disk, in a bucket or on the hub, identified by their content
    readers/      a file -> records: texts and conversations
    tokenizer/    a record, cut into segments (segments.py) -> ids
    store/        ids -> checksummed shards, in the token cache or in a prepared folder (publish.py)
    held_out.py   shards -> the documents in them that validation has too, and that training leaves out
    sequencer.py  shards -> sequences to train on and to hold out: cut anywhere, or of whole examples (packing.py)
    samples.py    the order in which sequences come
    loader.py     a step -> its sequences, through the run's stages
    batches.py    sequences -> a rank's rows of each global batch

choices.py wraps corpus.py, to choose the keys that a fine-tuning run leaves unset. cache.py is the folder that ranks
share, and how they divide work through it.
"""

from torchtrain.datasets.batches import MicroBatch, train_batches, validation_batches
from torchtrain.datasets.corpus import Corpus, prepare_corpus, prepare_evaluation
from torchtrain.datasets.loader import DataLoader
from torchtrain.datasets.samples import Samples, show_documents
from torchtrain.datasets.tokenizer import Tokenizer
from torchtrain.datasets.tokenizer.extend import extend_tokenizer, open_tokenizer
from torchtrain.datasets.tokenizer.loading import load_tokenizer

__all__ = [
    "Corpus",
    "DataLoader",
    "MicroBatch",
    "Samples",
    "Tokenizer",
    "extend_tokenizer",
    "load_tokenizer",
    "open_tokenizer",
    "prepare_corpus",
    "prepare_evaluation",
    "show_documents",
    "train_batches",
    "validation_batches",
]
