"""All that a run knows of its data: how many steps it has, and what each of them is fed."""

import logging
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from uuid import uuid4

from torch.distributed.device_mesh import DeviceMesh

from torchtrain.checkpoint.changes import REPLACED, data_key, fingerprints_of, refuse_other_data
from torchtrain.checkpoint.find import Found
from torchtrain.config import JobConfig
from torchtrain.config.reading import TokenizerSection
from torchtrain.datasets import MicroBatch, validation_batches
from torchtrain.datasets.corpus import prepare_run
from torchtrain.datasets.course import Course
from torchtrain.parallelisms.mesh import data_rank_and_size
from torchtrain.runtime.peers import Peers

logger = logging.getLogger(__name__)

Batches = Iterator[list[MicroBatch]]  # one rank's micro-batches, for each global batch
Figures = dict[str, float]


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
        self._context_degree = config.parallelism.context_parallel_degree
        launch = peers.from_first(uuid4().hex)
        with peers.together("prepare the data", patient=True):
            self.corpus = prepare_run(config, tokenizer, default_vocab_size, peers.rank, peers.size, launch)
        self.fingerprints = fingerprints_of(self.corpus)
        validation = "" if self.corpus.validation is None else self.corpus.validation.fingerprint
        peers.check_same_data(self.fingerprints | {"validation data": validation})
        past, saved_size, replaced = None, None, []
        if found:
            past, saved_size = found.manifest.progress, found.manifest.config.training.global_batch_size
            replaced = refuse_other_data(found.path, found.manifest, config, self.fingerprints, branch=branch)
            if any(found.manifest.fingerprints.get(data_key(step)) != REPLACED for step in replaced):
                logger.warning(
                    "the data has changed since that checkpoint, so the new stage starts it in a fresh order"
                )
            self.fingerprints |= dict.fromkeys(map(data_key, replaced), REPLACED)
        training.global_batch_size = training.sequences_a_step(dp // self._context_degree, saved_size)
        self._course = Course(config, self.corpus, training.global_batch_size, past, replaced)
        self._timeline, training.steps = self._course.timeline, self._course.steps
        governing = [s for s in config.stages if s.global_batch_size and s.from_step <= self._timeline.taken + 1]
        if governing and saved_size not in (None, training.global_batch_size):
            logger.warning(
                f"training.global_batch_size has no effect any more: the stage from step {governing[-1].from_step} "
                "sets the batch size. Add another stage to change it"
            )

    def batch_size(self, step: int) -> int:
        return self._timeline.batch_size(step)

    def seq_len(self, step: int) -> int:
        return self._timeline.stage(step).seq_len

    def train_batches(self, mesh: DeviceMesh) -> Batches:
        """For each step that is still to come."""
        rank, size = data_rank_and_size(mesh, self._context_degree)
        return self._course.batches(self._config.training.micro_batch_size, rank, size)

    def validate(self, step: int, mesh: DeviceMesh, measure: Callable[[Batches], Figures | None]) -> Figures | None:
        """The figures of `measure`, and with several sources each one's loss too. None as soon as it gives None."""
        corpus = self.corpus.at_step(step)
        samples, batches = corpus.validation, self._validation_batches(step, mesh)
        assert samples is not None
        if len(samples.streams) == 1 and not corpus.also_held_out:
            return measure(batches(samples))
        row: Figures = {}
        loss_sum, count = 0.0, 0
        sources = [(samples, i) for i in range(len(samples.streams))] + [(each, 0) for each in corpus.also_held_out]
        for each, i in sources:
            figures = measure(batches(each, source=i))
            if figures and figures["val_tokens"] and each is samples:
                loss_sum += figures["val_loss"] * figures["val_tokens"]
                count += int(figures["val_tokens"])
            elif figures and not figures["val_tokens"]:  # validation.steps has passed this small source by
                figures = measure(islice(batches(each, source=i, steps=None), self._config.validation.steps))
            if figures is None:
                return None
            key = f"val_loss/{each.streams[i].name}"
            row[f"{key} ({len(row) + 1})" if key in row else key] = figures["val_loss"]
        loss = loss_sum / count if count else math.nan
        perplexity = math.inf if loss > math.log(sys.float_info.max) else math.exp(loss)
        return {"val_loss": loss, "val_perplexity": perplexity, "val_tokens": count} | row

    def _validation_batches(self, step: int, mesh: DeviceMesh) -> Callable[..., Batches]:
        """Batches have the first stage's size, so that validation.steps means the same sequences in all stages."""
        rank, size = data_rank_and_size(mesh, self._context_degree)
        in_training = math.ceil(self._timeline.stage(step).global_batch_size / size)
        return partial(
            validation_batches,
            global_batch_size=self._timeline.stages[0].global_batch_size,
            micro_batch_size=min(self._config.training.micro_batch_size or in_training, in_training),
            steps=self._config.validation.steps,
            rank=rank,
            size=size,
        )

    def log_start(self, mesh: DeviceMesh) -> None:
        for line in self._course.describe():
            logger.info(line)
        for stage in self._config.stages:
            if stage.from_step > self._course.steps:
                logger.warning(
                    f"the stage from step {stage.from_step} never begins: the run has {self._course.steps} steps"
                )
        _, size = data_rank_and_size(mesh, self._context_degree)
        coming = [
            self._timeline.taken + 1,
            *(s.from_step for s in self._config.stages if s.from_step > self._timeline.taken),
        ]
        smallest = min(self._timeline.stage(step).global_batch_size for step in coming)
        if smallest < size:
            logger.warning(
                f"a global batch of {smallest} sequences is shared by {size} dp ranks, so {size - smallest} of them "
                "compute only padding. Raise training.global_batch_size, or use more tensor or context parallelism"
            )
