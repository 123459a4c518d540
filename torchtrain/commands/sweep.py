"""`torchtrain sweep`: a run for each combination of some keys' values, started as `torchtrain train` starts it."""

import itertools
import json
import logging
import os
import re
import shlex
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtrain.checkpoint.store import Store
from torchtrain.commands.compare.logged_run import is_run, read_run
from torchtrain.commands.compare.ranking import rank_runs, settings_of
from torchtrain.commands.prepare import prepare
from torchtrain.config import JobConfig, load_config
from torchtrain.config.flags import parse_flags
from torchtrain.errors import UserError
from torchtrain.launch.local import count_processes, launch_alone, launch_local, was_signalled
from torchtrain.runtime.environment import launched

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    arguments: list[str]  # for `torchtrain train`
    config: JobConfig
    n_processes: int


def sweep(
    arguments: list[str], over: Sequence[str], *, index: int | None, n_processes: int | None, command: list[str]
) -> int:
    """`arguments` are CONFIG and its flags, and each of `over` is KEY=A,B. Returns the exit status."""
    if launched():
        raise UserError("sweep starts each run's ranks itself. Run it with no launcher, and with --nproc.")
    trials = _trials(arguments, over, n_processes)
    if index is not None and index not in range(len(trials)):
        raise UserError(f"--index {index}: this sweep has {len(trials)} runs, numbered 0 to {len(trials) - 1}.")
    if index is None and command[-1] == "train":  # a `--script` may bring data of its own
        _prepare_data([trial.config for trial in trials])

    failed = []
    for i in range(len(trials)) if index is None else [index]:
        trial, folder = trials[i], trials[i].config.dump_folder
        title = f"run {i + 1} of {len(trials)} (--index {i}), {folder}"
        if outcome := _outcome(trial.config):
            logger.info(f"{title}: skipped, as it has {outcome}")
            continue
        logger.info(f"{title}: starting")
        status = _launch(trial, command)
        if was_signalled():
            logger.info("the sweep has stopped. To go on, run the same command again")
            return status
        if status and _outcome(trial.config) == "diverged":
            logger.warning(f"{title}: diverged")
        elif status:
            failed.append(folder.name)
            logger.warning(f"{title}: failed, for the reason above")

    begun = [trial.config.dump_folder for trial in trials if is_run(trial.config.dump_folder)]
    if index is None and begun:
        ranking = rank_runs(begun)
        print(f"\n{ranking.table()}\n", flush=True)
        if caveat := ranking.caveat():
            logger.warning(caveat)
        logger.info(f"to draw the curves: torchtrain compare {shlex.quote(str(begun[0].parent))} --out curves.png")
    if failed:
        logger.warning(f"failed, and tried again by the same command: {', '.join(failed)}")
    return 1 if failed else 0


def _trials(arguments: list[str], over: Sequence[str], n_processes: int | None) -> list[Trial]:
    """All are checked. The last key changes fastest."""
    axes = [_flags_of(text) for text in over]
    keys = [key for flags in axes for key in parse_flags(flags[:1])[1]]
    for key in keys:
        if keys.count(key) > 1 or key in parse_flags(arguments)[1]:
            raise UserError(f"{key} is given twice. Give all of its values in one --over, and no flag for it.")
    trials: dict[str, Trial] = {}
    for flags in itertools.product(*axes):
        shared = load_config([*arguments, *flags])
        folder = shared.dump_folder / _folder_name(parse_flags(flags)[1])
        own = [*arguments, *flags, f"--job.dump_folder={folder}"]
        config = load_config(own)
        if not Path(os.path.abspath(config.checkpoint_folder)).is_relative_to(os.path.abspath(folder)):
            raise UserError(
                f'with checkpoint.folder = "{config.checkpoint.folder}" all runs would save to one place. '
                "Name a folder inside job.dump_folder."
            )
        trial = Trial(own, config, count_processes(config, n_processes))
        twin = trials.setdefault(repr(shared), trial)
        if twin is not trial:
            raise UserError(f"{' '.join(flags)} gives the same run as {twin.config.dump_folder.name}. Drop one value.")
    return list(trials.values())


def _flags_of(text: str) -> list[str]:
    """KEY=A,B as a flag for each value. A comma inside a list, a table or a glob's braces belongs to its value."""
    key, _, listed = text.partition("=")
    values, depth = [""], 0
    for piece in re.findall(r'"(?:\\.|[^"\\])*"|.', listed, re.DOTALL):
        if piece in ("[", "{"):
            depth += 1
        elif piece in ("]", "}"):
            depth -= 1
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    key, values = key.strip().lstrip("-").replace("-", "_"), [value.strip() for value in values]
    if not key or not all(values):
        raise UserError(f"--over {text} should be a key and its values, as in --over optimizer.lr=1e-3,3e-3.")
    if key in ("job.dump_folder", "job.config_file"):
        raise UserError(f"--over cannot vary {key}: a sweep has one config, and names each run's folder itself.")
    return [f"--{key}={value}" for value in values]


def _folder_name(values: dict[str, Any]) -> str:
    """By the values alone, so that a sweep which gains values, or lists them in another order, finds its runs."""
    parts = []
    for key, value in sorted(values.items()):
        text = value if isinstance(value, str) else json.dumps(value)
        if not re.fullmatch(r"[\w.+-]{1,40}", text, re.ASCII):
            last = text.partition("?")[0].rstrip("/").rpartition("/")[2].rpartition("@")[2]  # no password or token
            text = f"{'_'.join(re.findall(r'[A-Za-z0-9.]+', last))[:30]}-{zlib.crc32(os.fsencode(text)):08x}"
        parts.append(f"{key.replace('/', '_')}={text}")
    name = ",".join(parts)
    return name if len(name) <= 200 else f"{name[:190]}-{zlib.crc32(name.encode()):08x}"


def _prepare_data(configs: list[JobConfig]) -> None:
    """So that a missing file stops the sweep now. A run with a checkpoint to start from may take its keys from that."""
    new = [config for config in configs if not (is_run(config.dump_folder) or config.checkpoint.branch_from)]
    by_data = {
        repr((each.data, each.tokenizer, each.validation, each.stages, each.model.init_from)): each for each in new
    }
    for config in by_data.values():
        prepare(config)


def _outcome(config: JobConfig) -> str | None:
    """The state of a run that has ended with these settings. What to do about other settings is the trainer's call."""
    if not is_run(config.dump_folder):
        return None
    run = read_run(config.dump_folder)
    stored, given = settings_of(run.config), settings_of(config, only_given=True)
    for key, value in given.items():
        if value != stored.get(key) and not key.startswith(("job.", "parallelism.")):
            return None
    is_saved = not config.checkpoint.enable or run.step in Store(config.checkpoint_folder).steps()
    return run.state if run.state == "diverged" or (run.state == "finished" and is_saved) else None


def _launch(trial: Trial, program: list[str]) -> int:
    command, variables = [*program, *trial.arguments], dict(os.environ)
    is_alone = trial.n_processes == 1 and program[-1] == "train"  # a `--script` may count on torchrun's variables
    try:
        return launch_alone(command) if is_alone else launch_local(command, trial.n_processes)
    finally:  # the next run would take what torchrun has set for the user's choice
        os.environ.clear()
        os.environ.update(variables)
