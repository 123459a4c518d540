"""Files -> records -> tokens in a cache -> sequences in an order -> batches. Nothing here imports torch."""

from torchtrain.datasets.batches import MicroBatch, train_batches, validation_batches
from torchtrain.datasets.corpus import Corpus, prepare_corpus, prepare_evaluation
from torchtrain.datasets.samples import NO_TARGET, Samples, show_documents
from torchtrain.datasets.tokenizer import Tokenizer
from torchtrain.datasets.tokenizer_files import load_tokenizer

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
