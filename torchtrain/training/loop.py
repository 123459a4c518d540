"""The training loop, and one step of it."""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from torchtrain.config import JobConfig
from torchtrain.evaluation.validation import validate, validation_is_due
from torchtrain.metrics import Row
from torchtrain.metrics.profiler import maybe_profile, write_trace
from torchtrain.objectives import Batch, Objective
from torchtrain.optim.schedule import learning_rate
from torchtrain.optim.update import Optimizer
from torchtrain.parallelisms.context import count_targets
from torchtrain.parallelisms.fsdp import resharding
from torchtrain.parallelisms.reductions import all_reduce
from torchtrain.placement import refusing_to_read_parts
from torchtrain.runtime.control import Control, Interrupted
from torchtrain.runtime.logs import set_up_logging
from torchtrain.startup.make_objective import (
    ObjectiveFunction,
    refuse_unfit_objective,
    start_objective,
    users_objective,
)
from torchtrain.startup.own_model import BuildModel, seed_torch
from torchtrain.startup.run import MakeOptimizers, Run, start_run
from torchtrain.startup.summary import log_start
from torchtrain.training.checkpointing import refuse_drift, save_checkpoint, save_first_weights
from torchtrain.training.folder import noting_divergence, take_over_folder
from torchtrain.training.prefetcher import Prefetcher
from torchtrain.training.reporter import Reporter
from torchtrain.training.results import StepResult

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
    objective: ObjectiveFunction | Objective | None = None,
    optimizers: MakeOptimizers | None = None,
    after_step: AfterStep | None = None,
) -> TrainResult:
    """Run or resume a job: as one of its ranks under a launcher, else as the whole of it.

    `model(config, vocab_size, mesh)` builds a parallelised model to train in place of the one in `[model]`.
    `objective(run, batch)` returns a micro-batch's sums, in place of the next-token loss.
    `optimizers(model, config)` makes a list of torch optimizers in place of `[optimizer]`.
    `after_step(run, step)` runs on every rank, and the metrics that it returns join that step's row.
    """
    set_up_logging()
    refuse_unfit_objective(config, is_own=objective is not None)
    objective_name = getattr(objective, "__name__", type(objective).__name__) if objective else None
    with start_run(config, model, optimizers, objective_name) as run:
        log_start(run)
        progress, training = run.progress, run.config.training
        if progress.has_finished(training.steps):
            logger.info(f"this run is already finished, at step {progress.step}. Raise {training.length_key} to go on")
            return TrainResult(progress.step, True, progress.last_row)

        control = Control(run.config.checkpoint, training.steps, run.peers)
        objective = start_objective(run) if objective is None else users_objective(objective, run)
        with closing(Reporter(run, control)) as reporter, control.in_charge(), run.saver:
            with closing(Prefetcher(run, control)) as batches, noting_divergence(run, reporter.outputs):
                _loop(run, objective, after_step, batches, reporter, control)
            reporter.flush()
            control.raise_any_failure()
        reporter.log_end()
        return TrainResult(progress.step, progress.has_finished(training.steps), progress.last_row)


def _loop(
    run: Run,
    objective: Objective,
    after_step: AfterStep | None,
    batches: Prefetcher,
    reporter: Reporter,
    control: Control,
) -> None:
    config, progress, steps = run.config, run.progress, run.config.training.steps
    if reporter.open_first_row():  # for validation.at_start, or the row that a stopped run still owes
        with suppress(Interrupted):
            reporter.write_first_row(validate(run, objective, control) if reporter.awaits_validation else {})
        if control.is_stopping:
            return
    save_first_weights(run)

    for step in range(progress.step + 1, steps + 1):
        seed_torch(config.training.seed, step, run.dp.get_local_rank())
        lr = learning_rate(step, steps, run.optimizer.peak_lr, config.lr_scheduler)
        with maybe_profile(step, config.profiling) as profile:
            micro_batches = batches.current
            result = train_step(run.model, objective, run.optimizer, micro_batches, run.dp, lr)
            progress.advance(run.loader.batch_size(step))
            with reporter.meter.waiting_for_data():
                batches.advance()
            reporter.add_step(result, micro_batches)
        if not reporter.outputs.is_open:  # only now, so that a start that fails in its first step changes nothing
            refuse_drift(run)
            take_over_folder(run, reporter.outputs)

        with control.save_before_failing():
            write_trace(profile, step, config, run.peers)
        with control.save_before_failing(Exception):
            if after_step:
                with resharding(run.model), refusing_to_read_parts():  # in case the user calls the model, or reads it
                    reporter.add_users_metrics(after_step(run, step))
        with suppress(Interrupted):  # by a signal. The checkpoint keeps the row, and a resume validates
            reporter.write_row(validate(run, objective, control) if validation_is_due(run, step) else {})

        decision = control.agree(step, failing=run.saver.failed)  # every rank saves, or stops, at the same step
        if run.saver.is_among_best(progress) or decision.save:
            save_checkpoint(run, reporter, control, last=decision.stop)
        elif step == steps:
            refuse_drift(run)
        if decision.stop:
            return


def train_step(
    model: nn.Module, objective: Objective, optimizer: Optimizer, batches: list[Batch], dp: DeviceMesh, lr: float
) -> StepResult:
    """Take the gradient of the objective's mean over all dp ranks' micro-batches, and update. Nothing is read back."""
    objective = objective.for_step(batches, dp)
    count = torch.stack([objective.count(model, batch) for batch in batches]).sum()
    total = all_reduce(count, dp)
    loss_scale = optimizer.loss_scale.clone()
    # FSDP averages gradients over dp, where this needs their sum. In float16 that factor waits until they are float32,
    # or more ranks would overflow sooner.
    before, after = (1, dp.size()) if optimizer.scale_loss else (dp.size(), 1)
    scale = loss_scale * before / total.clamp(min=1)
    if balancer := optimizer.balancer:
        balancer.start_step([batch.targets for batch in batches], dp, loss_scale * before)

    sums: dict[str, Tensor] = {}
    zero = torch.zeros_like(scale, dtype=torch.float64)
    # Each micro-batch's gradient is reduced at once. Putting that off would keep whole, unsharded gradients.
    for i, batch in enumerate(batches, 1):
        if isinstance(model, FSDPModule):  # but replicas, which hold only shards, add theirs up once
            model.set_requires_all_reduce(i == len(batches))
        with balancer.counting(batch.targets) if balancer else nullcontext():
            losses = objective.losses(model, batch, scale)  # forward
        (losses.objective * scale).backward()
        for name, value in losses.logged.items():
            sums[name] = sums.get(name, zero) + value

    grad_norm = optimizer.step(lr, has_targets=total > 0, gradient_factor=after)
    n_targets = sum((count_targets(model, b.targets) for b in batches), zero) if objective.counts_pairs else None
    return StepResult(sums.pop("loss"), dict(sorted(sums.items())), count, grad_norm, loss_scale, lr, n_targets)
