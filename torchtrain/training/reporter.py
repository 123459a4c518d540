"""Steps' results to rows of metrics. Reading them makes the host wait, so only a row or a checkpoint does."""

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from torchtrain.errors import Diverged, UserError
from torchtrain.evaluation.validation import validation_is_due
from torchtrain.metrics import Row
from torchtrain.metrics.hardware import peak_flops
from torchtrain.metrics.meter import VALIDATION_KEYS, Meter, joined
from torchtrain.metrics.outputs import Outputs
from torchtrain.models import LanguageModel
from torchtrain.objectives import Batch
from torchtrain.runtime.control import Control
from torchtrain.runtime.device import compute_dtype, device_name
from torchtrain.runtime.peers import Peers
from torchtrain.startup.run import Run
from torchtrain.startup.summary import log_way_on
from torchtrain.training.folder import take_over_folder
from torchtrain.training.results import StepResult, read_back

logger = logging.getLogger(__name__)


class Reporter:
    """A row is open from its step until it is written. It lives in the run's progress, so a checkpoint keeps it."""

    def __init__(self, run: Run, control: Control) -> None:
        self.run, self.control = run, control
        peak = peak_flops(device_name(run.device), compute_dtype(run.config.training.precision, run.device.type))
        self.meter = Meter(run.device, run.mesh.size(), peak)
        self._is_owed = run.progress.unwritten_row is not None
        first_step = run.progress.step if self._is_owed else run.progress.step + 1
        self.outputs = Outputs(run.config, run.progress.run_name, first_step, run.peers)
        self._has_warned = False
        self._unlogged: dict[str, int] = {}  # the user's metrics since the last row, each with its latest step
        self._unread: list[tuple[StepResult, dict[str, Tensor]]] = []
        self._prepare_for(run.progress.step + 1)

    def open_first_row(self) -> bool:
        """Whether a row is to be written before the first step."""
        run, progress = self.run, self.run.progress
        is_new = progress.step == 0 or run.origin.is_branch
        if self._is_owed:
            take_over_folder(run, self.outputs)
        elif run.config.validation.at_start and is_new and validation_is_due(run, 0):
            progress.unwritten_row = {"step": progress.step}
        self.meter.restart_clock()
        return progress.unwritten_row is not None

    @property
    def awaits_validation(self) -> bool:
        return not self._is_owed or validation_is_due(self.run, self.run.progress.step)

    def write_first_row(self, validation: Row) -> None:
        run, progress = self.run, self.run.progress
        self.write_row(validation)
        # After the last step no save follows, and each rerun would take the run for unfinished.
        needs_it = run.config.checkpoint.keep_best or progress.step >= run.config.training.steps
        if self._is_owed and needs_it and progress.unwritten_row is None:
            self.outputs.flush()
            run.saver.note_validation(progress)

    def add_step(self, result: StepResult, batches: list[Batch]) -> None:
        """If the step has a row, open it: the step's metrics, with the peaks and the speed since the last row."""
        run, progress = self.run, self.run.progress
        if run.config.training.z_loss and "z_loss" not in result.other_sums:
            source = "objective" if run.manifest.own_objective else "model"
            raise UserError(f'training.z_loss is set, but the {source} returns no Losses with "z_loss" in logged.')
        self._unread.append((result, run.optimizer.last_update))
        tokens = run.loader.batch_size(progress.step) * run.loader.seq_len(progress.step)
        self.meter.count(tokens, _flops_per_token(run.model, batches) if self.meter.peak_flops else 0.0)
        if self._has_row(progress.step):
            row = joined({"step": progress.step}, self.catch_up())
            peaks, progress.peaks = progress.peaks, {}
            progress.unwritten_row = joined(row, peaks | self.meter.metrics())
            _keep_clear_of_validation(row)
        self._prepare_for(progress.step + 1)

    def add_users_metrics(self, metrics: Mapping[str, float] | None) -> None:
        progress, metrics = self.run.progress, metrics or {}
        if not isinstance(metrics, Mapping):
            raise UserError(f"after_step returned {type(metrics).__name__}. Return numbers by name in a dict, or None.")
        _keep_clear_of_validation(metrics)
        if progress.unwritten_row:
            progress.unwritten_row = joined(progress.unwritten_row, {key: float(x) for key, x in metrics.items()})
            self._refuse_lost_metrics(metrics)
        elif metrics:
            self._unlogged |= dict.fromkeys(metrics, progress.step)
            if not self._has_warned:
                logger.warning("after_step's metrics are logged only at steps with a row: see metrics.log_freq")
                self._has_warned = True

    def _refuse_lost_metrics(self, logged: Mapping[str, float]) -> None:
        """A metric of every step is sampled by the rows, as the loss is. One that comes only between them is lost."""
        lost, self._unlogged = {name: step for name, step in self._unlogged.items() if name not in logged}, {}
        if lost and self.run.peers.rank == 0:
            name = min(lost)
            raise UserError(
                f"after_step returned {name!r} at step {lost[name]}, which has no row, and not at the next row, so it "
                f"is lost. Return it at multiples of metrics.log_freq = {self.run.config.metrics.log_freq}, or set "
                "that key to 1."
            )

    def write_row(self, validation: Row) -> None:
        """Write the open row, if there is one. If that fails, it does on all ranks, and the run saves and stops."""
        progress = self.run.progress
        if progress.unwritten_row is None:
            return
        # after_step may have measured a val_NAME of its own for a sum that the objective logs.
        row = progress.unwritten_row | {key: x for key, x in validation.items() if key not in progress.unwritten_row}
        self.meter.restart_clock()
        with self.control.save_before_failing():
            self.outputs.write(row, self.run.loader.epochs(progress.step))
            progress.last_row, progress.unwritten_row = row, None
        if progress.unwritten_row is not None:  # the write has failed
            self.control.is_stopping = True

    def flush(self) -> None:
        with self.control.save_before_failing():
            self.outputs.flush()

    def close(self) -> None:
        self.outputs.close()

    def log_end(self) -> None:
        config, progress = self.run.config, self.run.progress
        self.meter.log_summary()
        if progress.has_finished(config.training.steps):
            logger.info(f"finished at step {progress.step}; the results are in {config.dump_folder}")
            log_way_on(self.run)
        elif not self.outputs.is_open:
            logger.info("stopped before the first step")
        elif config.checkpoint.enable:
            logger.info(f"stopped and saved at step {progress.step}. To resume, run the same command again")
        else:
            logger.info(f"stopped at step {progress.step}, unsaved, since checkpoint.enable = false")

    def _has_row(self, step: int) -> bool:
        config = self.run.config
        is_time = step in (1, config.training.steps) or step % config.metrics.log_freq == 0
        return is_time or validation_is_due(self.run, step)

    def _prepare_for(self, step: int) -> None:
        self.run.optimizer.measure_layers = self.run.config.metrics.layer_norms and self._has_row(step)

    def catch_up(self) -> Row:
        """Count the unread steps into the run's progress. Returns the last one's metrics."""
        if not self._unread:
            return {}
        progress, (results, updates) = self.run.progress, zip(*self._unread, strict=True)
        self._unread.clear()
        if self.run.manifest.own_model or self.run.manifest.own_objective:
            _check_same_names(results, self.run.peers)
        values = iter(torch.stack([x for update in updates for x in update.values()]).tolist())
        for i, row in enumerate(read_back(list(results), self.run.dp)):
            update = {key: next(values) for key in updates[i]}
            self._count(progress.step - len(results) + 1 + i, row, update.pop("spike"))
        return joined(row, update) | {"tokens": progress.tokens}

    def _count(self, step: int, row: Row, spike: float) -> None:
        progress, peaks, limit = self.run.progress, self.run.progress.peaks, self.run.config.training.max_skipped_steps
        progress.tokens += row["tokens"]
        is_finite = math.isfinite(row["grad_norm"])
        peaks["skipped_steps"] = peaks.get("skipped_steps", 0) + (not (is_finite and row["tokens"]) or spike > 0)
        if not row["tokens"]:
            row.update(loss=math.nan, max_loss=math.nan)
            logger.warning(
                f"step {step}: skipped, as its batch has no target. Raise training.seq_len or the batch size"
            )
            return
        if not is_finite and row["loss_scale"] > 1:
            logger.info(f"step {step}: skipped, as float16 overflowed at loss scale {row['loss_scale']:g}")
            return
        for key in ("loss", "grad_norm"):
            highest = peaks.get(f"peak_{key}", -math.inf)
            if not (math.isnan(highest) or row[key] <= highest):  # NaN is higher than any number
                peaks |= {f"peak_{key}": row[key], f"peak_{key}_step": step}
        progress.skipped_in_a_row = 0 if is_finite else progress.skipped_in_a_row + 1
        if spike:
            logger.warning(
                f"step {step}: skipped, as its gradient norm of {row['grad_norm']:.4g} is {spike:.1f} times the recent "
                f"level. To see its text, run torchtrain data {self.run.config.dump_folder} --step {step}"
            )
        elif not is_finite:
            logger.warning(f"step {step}: skipped, as the gradient is not finite")
        if progress.skipped_in_a_row >= limit:
            raise Diverged(
                f"the gradient was not finite in {progress.skipped_in_a_row} steps in a row, up to step {step} "
                "(training.max_skipped_steps). Those updates were skipped, and no checkpoint holds them. "
                "Try a lower optimizer.lr, from an earlier checkpoint.load_step if need be."
            )


def _check_same_names(results: Sequence[StepResult], peers: Peers) -> None:
    """The ranks' sums are added up by their places, so a name that one lacks would mix up the rest."""
    first, *others = peers.gather([set(result.other_sums) for result in results])
    for theirs in others:
        for names, their_names in zip(first, theirs, strict=True):
            if names != their_names:
                raise UserError(
                    f"only some ranks have {min(names ^ their_names)!r} in Losses.logged. Log it for every batch, "
                    "as 0 where it has nothing to count."
                )


def _keep_clear_of_validation(metrics: Mapping[str, object]) -> None:
    """Validation's metrics join a row last."""
    joined(
        dict.fromkeys(VALIDATION_KEYS), {name.partition("/")[0]: None for name in metrics if name.startswith("val_")}
    )


def _flops_per_token(model: nn.Module, batches: list[Batch]) -> float:
    """The mean over this rank's batches, which stands for all ranks'. 0 for a user's model that does not say."""
    seq_len, n_tokens = batches[0].tokens.size(1), sum(batch.tokens.numel() for batch in batches)
    if not isinstance(model, LanguageModel):
        return model.flops_per_token(seq_len) if hasattr(model, "flops_per_token") else 0.0  # type: ignore[operator]
    lengths, n_targets = [], 0
    for batch in batches:
        starts, has_target = batch.document_starts, batch.has_target
        lengths.append(np.full(len(batch.tokens), seq_len) if starts is None else np.diff(starts))
        n_targets += batch.targets.numel() if has_target is None else int(has_target.sum())
    return model.flops(np.concatenate(lengths), n_targets) / n_tokens
