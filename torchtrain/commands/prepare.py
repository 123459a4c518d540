"""`torchtrain prepare`: build the token cache ahead of training."""

import logging
import os

from torchtrain.config import JobConfig
from torchtrain.datasets import prepare_corpus, show_documents
from torchtrain.runtime.environment import Ranks, launched

logger = logging.getLogger(__name__)


def prepare(config: JobConfig, show: int = 0) -> list[str]:
    """Build what is missing, with the other ranks if there are any. Rank 0 gets the first `show` documents."""
    ranks, tokenizer = Ranks.from_environment(), config.tokenizer
    rank, size = ranks.rank, ranks.size
    if not launched() and "SLURM_STEP_NUM_TASKS" in os.environ:  # plain srun
        rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
    if config.model.init_from is None:
        vocab_size = config.model.shape().vocab_size
    else:
        from torchtrain.pretrained.model_source import tokenizer_of  # imports torch, which is not needed otherwise

        tokenizer = tokenizer.model_copy(update={"path": tokenizer.path or str(tokenizer_of(config.model.init_from))})
        vocab_size = 0  # no tokenizer is trained
    corpus = prepare_corpus(
        config.data,
        tokenizer,
        config.validation,
        seq_len=config.training.seq_len,
        default_vocab_size=vocab_size,
        rank=rank,
        size=size,
    )
    if rank > 0:
        return []
    for name, samples in (("training", corpus.train), ("validation", corpus.validation)):
        if samples is not None:
            logger.info(f"{name} data: {samples.n_tokens:,} tokens, {len(samples):,} sequences an epoch")
    return list(show_documents(corpus.train, show)) if show else []
