"""All that a run knows of its data: how many steps it has, and what each of them is fed."""

import logging
from collections.abc import Callable, Iterator

from torch.distributed.device_mesh import DeviceMesh

from torchtrain.checkpoint.changes import refuse_other_data
from torchtrain.checkpoint.find import Found
from torchtrain.config import JobConfig
from torchtrain.config.reading import TokenizerSection
from torchtrain.datasets import MicroBatch, prepare_corpus, train_batches, validation_batches
from torchtrain.runtime.peers import Peers

logger = logging.getLogger(__name__)


class Feed:
    """The data of a run that is new, or goes on from `found`. Every rank makes one at the same time.

    It fills in `config.training.global_batch_size` and `config.training.steps`.
    """

    def __init__(
        self,
        config: JobConfig,
        tokenizer: TokenizerSection,
        default_vocab_size: int,
        dp: int,
        found: Found | None,
        peers: Peers,
        *,
        branch: bool = False,
    ) -> None:
        self._config, training = config, config.training
        with peers.together("prepare the data", patient=True):
            sizes = {"seq_len": training.seq_len, "default_vocab_size": default_vocab_size}
            corpus = prepare_corpus(
                config.data, tokenizer, config.validation, rank=peers.rank, size=peers.size, **sizes
            )
        self.corpus = corpus
        self.fingerprints = {"tokenizer": corpus.tokenizer.fingerprint, "data": corpus.train.fingerprint}
        validation = "" if corpus.validation is None else corpus.validation.fingerprint
        peers.check_same_data(self.fingerprints | {"validation data": validation})
        if found:
            refuse_other_data(found.path, found.manifest, config, self.fingerprints)
        saved = found.manifest.config.training.global_batch_size if found else None
        training.global_batch_size = self._batch_size = training.sequences_a_step(dp, saved)
        self._step, self._position = (
            (found.manifest.progress.step, found.manifest.progress.samples) if found else (0, 0)
        )

    def batch_size(self, step: int) -> int:
        return self._batch_size

    def seq_len(self, step: int) -> int:
        return self._config.training.seq_len

    def train_batches(self, mesh: DeviceMesh) -> Iterator[list[MicroBatch]]:
        """This rank's micro-batches of each step that is still to come."""
        seed = self._config.training.seed
        return train_batches(self.corpus.train, seed=seed, start=self._position, **self._share(mesh))

    def validation_batches(self, step: int, mesh: DeviceMesh) -> Iterator[list[MicroBatch]]:
        assert self.corpus.validation is not None
        return validation_batches(self.corpus.validation, steps=self._config.validation.steps, **self._share(mesh))

    def validate(
        self, step: int, mesh: DeviceMesh, measure: Callable[[Iterator[list[MicroBatch]]], dict[str, float] | None]
    ) -> dict[str, float] | None:
        """The validation figures after `step`. None as soon as `measure` gives None."""
        return measure(self.validation_batches(step, mesh))

    def log_start(self, mesh: DeviceMesh) -> None:
        training, train = self._config.training, self.corpus.train
        passes = train.epochs(self._position + max(0, training.steps - self._step) * self._batch_size)
        alike = len({f"{n:.3g}" for _, n in passes}) == 1  # as they are unless the sources have weights
        epochs = f"{passes[0][1]:.3g} epochs" if alike else ", ".join(f"{n:.3g} epochs of {name}" for name, n in passes)
        logger.info(
            f"data: {train.n_tokens:,} tokens, vocabulary {self.corpus.tokenizer.vocab_size:,}; "
            f"{training.steps} steps of {self._batch_size} x {training.seq_len} make {epochs}"
        )

    def _share(self, mesh: DeviceMesh) -> dict:
        sizes = {"global_batch_size": self._batch_size, "micro_batch_size": self._config.training.micro_batch_size}
        return sizes | {"rank": mesh["dp"].get_local_rank(), "size": mesh["dp"].size()}
