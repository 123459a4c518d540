"""The training loop. It owns the run's progress: the step, and the position in the data."""

import logging
import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace

from torchtrain.checkpoint.tensors import model_state
from torchtrain.config import JobConfig
from torchtrain.errors import TorchtrainError
from torchtrain.metrics.meter import Row, joined
from torchtrain.metrics.outputs import Outputs
from torchtrain.metrics.profiler import maybe_profile
from torchtrain.optim.schedule import learning_rate
from torchtrain.parallelisms.reductions import global_norm
from torchtrain.runtime.control import Control
from torchtrain.runtime.logs import set_up_logging
from torchtrain.training.batch import prefetch
from torchtrain.training.own_model import BuildModel, seed_torch
from torchtrain.training.startup import MakeOptimizers, Run, start_run, take_over_folder
from torchtrain.training.step import StepResult, read_back, train_step
from torchtrain.training.validation import measure_loss, reshard

logger = logging.getLogger(__name__)

AfterStep = Callable[[Run, int], Mapping[str, float] | None]


@dataclass(frozen=True)
class TrainResult:
    step: int
    finished: bool  # False if a signal stopped the run
    metrics: Row = field(default_factory=dict, compare=False)  # the last row that was logged


def train(
    config: JobConfig,
    *,
    model: BuildModel | None = None,
    optimizers: MakeOptimizers | None = None,
    after_step: AfterStep | None = None,
) -> TrainResult:
    """Run or resume a job: as one of its ranks under a launcher, else as the whole of it.

    `model(config, vocab_size, mesh)` builds a parallelised model to train in place of Llama.
    `optimizers(model, config)` makes a list of torch optimizers in place of `[optimizer]`.
    `after_step(run, step)` runs on every rank, and the figures that it returns join that step's row.
    """
    set_up_logging()
    with start_run(config, model, optimizers) as run:
        progress, steps = run.progress, config.training.steps
        if progress.has_finished(steps):
            logger.info(f"this run is already finished, at step {progress.step}. Raise training.steps to go on")
            return TrainResult(progress.step, True, progress.last_row)
        control = Control(config.checkpoint, steps, run.peers)
        with closing(take_over_folder(run)) as outputs:
            with control.in_charge(), run.saver:
                _loop(run, outputs, control, after_step)
            outputs.flush()
        run.meter.log_summary()
        if progress.has_finished(steps):
            logger.info(f"finished at step {progress.step}; the results are in {config.dump_folder}")
        elif config.checkpoint.enable:
            logger.info(f"stopped and saved at step {progress.step}. To resume, run the same command again")
        else:
            logger.info(f"stopped at step {progress.step}, unsaved, since checkpoint.enable = false")
        return TrainResult(progress.step, progress.has_finished(steps), progress.last_row)


def _loop(run: Run, outputs: Outputs, control: Control, after_step: AfterStep | None) -> None:
    config, training, progress, dp = run.config, run.config.training, run.progress, run.dp
    if progress.unwritten_row:
        _report(run, progress.unwritten_row, outputs, control)
    host_batches = run.feed.train_batches(run.mesh)
    unread: list[StepResult] = []  # reading them makes the host wait, so only a row or a checkpoint does
    run.meter.restart_clock()
    with closing(prefetch(host_batches, run.device)) as batches:
        for step in range(progress.step + 1, training.steps + 1):
            seed_torch(training.seed, step, dp.get_local_rank())
            lr = learning_rate(step, training.steps, run.optimizer.peak_lr, config.lr_scheduler)
            with maybe_profile(step, config.profiling, config.dump_folder, run.peers):
                unread.append(train_step(run.model, run.optimizer, run.meter.timed_next(batches), dp, lr))
                progress.advance(run.feed.batch_size(step))
                row = _row(run, unread) if _row_due(run) else None
            if after_step:
                row = _with_users_figures(run, row, after_step(run, step) or {})
            if row:
                _report(run, row, outputs, control)
            decision = control.agree(step, failing=run.saver.failed)  # every rank saves, or stops, at the same step
            if decision.save:
                _catch_up(run, unread)
                outputs.flush()
                _save(run, last=decision.stop)
            if decision.stop:
                break


def _row_due(run: Run) -> bool:
    step, config = run.progress.step, run.config
    return step in (1, config.training.steps) or step % config.metrics.log_freq == 0 or _validation_due(run)


def _validation_due(run: Run) -> bool:
    step, config = run.progress.step, run.config
    is_time = step % config.validation.interval == 0 or step == config.training.steps
    return is_time and run.corpus.validation is not None


def _row(run: Run, unread: list[StepResult]) -> Row:
    step = run.progress.step
    row = joined({"step": step}, _catch_up(run, unread))
    return joined(row, run.meter.figures(run.feed.batch_size(step) * run.feed.seq_len(step)))


def _catch_up(run: Run, unread: list[StepResult]) -> Row:
    """Count the unread steps' targets and skipped updates into the progress. Returns the last one's figures."""
    progress = run.progress
    row: Row = {}
    for step, row in enumerate(read_back(unread, run.dp) if unread else [], progress.step - len(unread) + 1):
        progress.tokens += row["tokens"]
        if math.isfinite(row["grad_norm"]):
            progress.skipped_in_a_row = 0
        elif row["loss_scale"] > 1:
            logger.info(f"step {step}: skipped, as float16 overflowed at loss scale {row['loss_scale']:g}")
        else:
            progress.skipped_in_a_row += 1
            logger.warning(f"step {step}: skipped, as the gradient is not finite")
        if progress.skipped_in_a_row >= run.config.training.max_skipped_steps:
            raise TorchtrainError(
                f"the gradient was not finite in {progress.skipped_in_a_row} steps in a row, up to step {step} "
                "(training.max_skipped_steps). Those updates were skipped, and no checkpoint holds them. "
                "Try a lower optimizer.lr, from an earlier checkpoint.load_step if need be."
            )
    unread.clear()
    return row | {"tokens": progress.tokens}


def _with_users_figures(run: Run, row: Row | None, figures: Mapping[str, float]) -> Row | None:
    reshard(run.model)  # in case the user has called it
    if figures and not row:  # Python shows this once
        warnings.warn(
            "after_step's figures are logged only at steps that have a row: see metrics.log_freq", stacklevel=1
        )
    return row and joined(row, {key: float(value) for key, value in figures.items()})


def _report(run: Run, row: Row, outputs: Outputs, control: Control) -> None:
    """Validate if that is due, and write the row."""
    if run.corpus.validation is not None and _validation_due(run):
        batches = run.feed.validation_batches(run.progress.step, run.mesh)
        figures = measure_loss(run.model, prefetch(batches, run.device), run.dp, control.stop_requested)
        if figures is None:  # a signal cut it short, and the resumed run makes up for it
            run.progress.unwritten_row = row
            return
        row = joined(row, figures)
    run.meter.restart_clock()
    outputs.write(row)
    run.progress.last_row, run.progress.unwritten_row = row, None


def _save(run: Run, *, last: bool) -> None:
    """Save, unless the run looks poisoned: pruning would then trade good checkpoints for bad ones."""
    step = run.progress.step
    if not global_norm(run.model.parameters()).isfinite():
        raise TorchtrainError(
            f"the weights are not finite after step {step}, so they were not saved. Try a lower optimizer.lr."
        )
    if run.progress.skipped_in_a_row and not last:
        logger.warning(f"step {step}: not saved, as its gradient is not finite")
        return
    state = {"model": model_state(run.model), "optimizer": run.optimizer.state_dict()}
    run.saver.save(state, replace(run.manifest, optimizer=run.optimizer.plain_state()), wait=last)
