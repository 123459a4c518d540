"""From the config's data sections to a dp rank's batches. Nothing here imports torch.

Start at corpus.py, which runs the first five stages:

    files/        a name in the config -> files, identified by their content (hub_files.py downloads them)
    readers/      a file -> records: texts and conversations
    tokenizer/    a record, cut into segments (segments.py) -> ids
    tokens/       ids -> memory-mapped shards, in the folder that cache.py lets ranks share
    samples.py    shards -> sequences, and the order in which they come
    batches.py    sequences -> a rank's rows of each global batch
"""

from torchtrain.datasets.batches import MicroBatch, train_batches, validation_batches
from torchtrain.datasets.corpus import Corpus, prepare_corpus, prepare_evaluation
from torchtrain.datasets.samples import NO_TARGET, Samples, show_documents
from torchtrain.datasets.tokenizer.base import Tokenizer
from torchtrain.datasets.tokenizer.loader import load_tokenizer

__all__ = [
    "NO_TARGET",
    "Corpus",
    "MicroBatch",
    "Samples",
    "Tokenizer",
    "load_tokenizer",
    "prepare_corpus",
    "prepare_evaluation",
    "show_documents",
    "train_batches",
    "validation_batches",
]
