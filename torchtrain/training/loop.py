"""The training loop."""

import logging
from contextlib import closing
from dataclasses import dataclass

from torchtrain.config import JobConfig
from torchtrain.datasets import train_batches, validation_batches
from torchtrain.errors import TorchtrainError
from torchtrain.metrics.profiler import maybe_profile
from torchtrain.optim.update import learning_rate
from torchtrain.parallelisms.reductions import global_norm
from torchtrain.runtime.control import Control
from torchtrain.runtime.logs import set_up_logging
from torchtrain.runtime.prefetch import prefetch
from torchtrain.training.startup import Run, start_run
from torchtrain.training.step import train_step
from torchtrain.training.validation import measure_loss

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    step: int
    finished: bool  # False if a signal stopped the run


def train(config: JobConfig) -> TrainResult:
    """Run or resume a job: as one of its ranks under a launcher, else as the whole of it."""
    set_up_logging()
    with start_run(config) as run:
        steps, progress = config.training.steps, run.manifest.progress
        if progress.step >= steps and progress.unwritten_row is None:
            logger.info(f"this run is already finished, at step {progress.step}. Raise training.steps to go on")
            return TrainResult(progress.step, finished=True)
        control = Control(config.checkpoint, steps, run.peers)
        with control.in_charge(), run.saver:
            _loop(run, control)
        run.outputs.flush()
        run.meter.log_summary()
        finished = progress.step >= steps and progress.unwritten_row is None
        if finished:
            logger.info(f"finished at step {progress.step}; the results are in {config.dump_folder}")
        elif config.checkpoint.enable:
            logger.info(f"stopped and saved at step {progress.step}. To resume, run the same command again")
        else:
            logger.info(f"stopped at step {progress.step}, unsaved, since checkpoint.enable = false")
        return TrainResult(progress.step, finished)


def _loop(run: Run, control: Control) -> None:
    config, training, progress, dp = run.config, run.config.training, run.manifest.progress, run.dp
    host_batches = train_batches(
        run.corpus.train,
        seed=training.seed,
        start=progress.samples,
        global_batch_size=run.batch_size,
        micro_batch_size=training.micro_batch_size,
        rank=dp.get_local_rank(),
        size=dp.size(),
    )
    _report(run, control)
    with closing(prefetch(host_batches, run.device)) as batches:
        for step in range(progress.step + 1, training.steps + 1):
            lr = learning_rate(step, training.steps, config.optimizer.lr, config.lr_scheduler)
            with maybe_profile(step, config.profiling, config.dump_folder, run.peers):
                run.meter.add(train_step(run.model, run.optimizer, run.meter.timed_next(batches), dp, lr))
                if step in (1, training.steps) or step % config.metrics.log_freq == 0 or _validation_due(run):
                    progress.unwritten_row = run.meter.row()
            _report(run, control)
            decision = control.agree(step, failing=run.saver.failed)  # every rank saves, or stops, at the same step
            if decision.save:
                _save(run, last=decision.stop)
            if decision.stop:
                break


def _validation_due(run: Run) -> bool:
    step, config = run.manifest.progress.step, run.config
    return run.corpus.validation is not None and (
        step % config.validation.interval == 0 or step == config.training.steps
    )


def _report(run: Run, control: Control) -> None:
    """Write this step's row, if it has one. If a signal cuts its validation short, the resumed run does."""
    progress, dp = run.manifest.progress, run.dp
    if (row := progress.unwritten_row) is None:
        return
    if run.corpus.validation is not None and _validation_due(run):
        batches = validation_batches(
            run.corpus.validation,
            global_batch_size=run.batch_size,
            micro_batch_size=run.config.training.micro_batch_size,
            steps=run.config.validation.steps,
            rank=dp.get_local_rank(),
            size=dp.size(),
        )
        if not (figures := measure_loss(run.model, prefetch(batches, run.device), dp, control.stop_requested)):
            return
        row |= figures
    run.meter.restart_clock()
    run.outputs.write(row)
    progress.unwritten_row = None


def _save(run: Run, *, last: bool) -> None:
    """Save, unless the run looks poisoned: pruning would then trade good checkpoints for bad ones."""
    run.meter.catch_up()
    progress = run.manifest.progress
    if not global_norm(run.state["model"].values()).isfinite():
        raise TorchtrainError(
            f"the weights are not finite after step {progress.step}, so they were not saved. Try a lower optimizer.lr."
        )
    if progress.skipped_in_a_row and not last:
        logger.warning(f"step {progress.step}: not saved, as its gradient is not finite")
        return
    run.outputs.flush()
    run.saver.save(run.state, run.manifest, wait=last)
