"""The parts of the check in order, each under its time limit and printed as it ends."""

import json
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torchtrain.commands.check import health, kernels, promise, setting
from torchtrain.commands.check.process_pool import ProcessPool, Skipped
from torchtrain.commands.check.real_steps import real_steps
from torchtrain.commands.check.subject import Subject, scratch_folder
from torchtrain.config import load_config
from torchtrain.config.flags import parse_flags
from torchtrain.errors import TorchtrainError, UserError
from torchtrain.launch.script import Script
from torchtrain.runtime.malloc import malloc_variables
from torchtrain.runtime.program import term_as_interrupt

_SECONDS_A_RANK = 0.5  # on top of each limit, since a large job takes minutes to connect


class CheckPart(NamedTuple):
    name: str
    run: Callable[[Subject], str]  # returns what it has found, or raises Failed or Skipped
    seconds: float = 120


def parts(pool: ProcessPool) -> list[CheckPart]:
    compiled = [CheckPart("promise: compiled in 16 bits", promise.same_compiled, 300)]
    return [
        CheckPart("setting: versions", setting.versions),
        CheckPart("setting: ranks connect", setting.ranks_connect),
        CheckPart("setting: attention kernel", kernels.attention_kernel),
        CheckPart("setting: host memory", setting.host_memory),
        CheckPart("setting: disk space", setting.disk_space),
        CheckPart("setting: shared folder", setting.shared_folder, 240),
        CheckPart("health: matrix speed", health.matrix_speed),
        CheckPart("health: arithmetic", health.same_arithmetic),
        CheckPart("health: bandwidth", health.bandwidth),
        *(CheckPart(f"kernels: loss at {n:,} rows", partial(kernels.fused_loss, n), 180) for n in (128256, 50257)),
        CheckPart("kernels: causal attention", partial(kernels.attends, False, False)),
        CheckPart("kernels: attention within documents", partial(kernels.attends, True, False)),
        CheckPart("kernels: attention within a window", partial(kernels.attends, False, True)),
        CheckPart("kernels: attention within both", partial(kernels.attends, True, True)),
        *(CheckPart(f"kernels: {name}", partial(kernels.other_layer, name), 400) for name in kernels.LAYERS),
        CheckPart("kernels: compiled block", kernels.compiled_block, 400),
        CheckPart("kernels: no host sync", kernels.no_host_sync),
        CheckPart("promise: one process", promise.one_process),
        *(CheckPart(f"promise: {kind}", partial(promise.same_on_mesh, kind)) for kind in promise.meshes(pool.size)),
        *(CheckPart(f"promise: {name}", partial(promise.same_with_feature, name)) for name in promise.FEATURES),
        *(compiled if pool.device == "cuda" else []),
        CheckPart("promise: background save and signal", promise.stop_by_signal),
        CheckPart("promise: resume on another mesh", promise.resume, 180),
        CheckPart("config: real steps", real_steps, 900),
    ]


def check(
    arguments: Sequence[str] = (),
    *,
    n_processes: int | None = None,
    gpus: int | None = None,
    only: Sequence[str] = (),
    as_json: bool = False,
    script: Script | None = None,
) -> list[dict[str, str]]:
    """`arguments` are a CONFIG and its flags. Returns each part's name, status and detail, on every rank."""
    config, (path, flags) = load_config(list(arguments)), parse_flags(arguments)
    script = _for_other_processes(script or Script())
    has_config = bool(path or script.keywords) or any(not key.startswith("job.") for key in flags)
    if gpus and not has_config:
        raise UserError("--gpus is the size of the job that a CONFIG describes. Name one, or use --nproc.")
    os.environ.update(malloc_variables())
    with term_as_interrupt(), tempfile.TemporaryDirectory(prefix="torchtrain-check-") as logs:
        pool = ProcessPool(config.job.device, n_processes, Path(logs))
        chosen, results = _choose(parts(pool), only, pool), []
        with scratch_folder(config, pool) as scratch:
            subject = Subject(pool, scratch, config, has_config, gpus, script)
            for part in chosen:
                started, limit = time.monotonic(), part.seconds + _SECONDS_A_RANK * pool.size
                pool.deadline = started + (config.job.timeout_seconds if "job.timeout_seconds" in flags else limit)
                result = _outcome(part, subject)
                results.append(result)
                line = f"{result['status']}  {part.name}: {result['detail']} ({time.monotonic() - started:.0f} s)"
                if pool.own.rank == 0:
                    print(line, file=sys.stderr if as_json else sys.stdout, flush=True)
        if pool.own.rank == 0:
            print(json.dumps(results, indent=2) if as_json else _summary(results), flush=True)
        pool.leave()
    return results


def _for_other_processes(script: Script) -> Script:
    needed = Script(script.model, script.objective, script.optimizers)
    try:
        pickle.dumps(needed)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"check runs your functions in other processes, so define them at the top level of a file: {error}."
        ) from None
    return needed


def _choose(everything: list[CheckPart], only: Sequence[str], pool: ProcessPool) -> list[CheckPart]:
    for text in only:
        if not any(text in part.name for part in everything):
            raise UserError(f"--only {text} is in no part's name. They are: {'; '.join(p.name for p in everything)}.")
    if only and pool.size > pool.n_devices:
        only = [*only, "ranks connect"]  # which finds out how they can share a GPU
    return [part for part in everything if not only or any(text in part.name for text in only)]


def _outcome(part: CheckPart, subject: Subject) -> dict[str, str]:
    try:
        status, detail = "pass", part.run(subject)
    except Skipped as reason:
        status, detail = "skip", str(reason)
    except TorchtrainError as error:
        status, detail = "fail", str(error)
    return {"name": part.name, "status": status, "detail": detail}


def _summary(results: list[dict[str, str]]) -> str:
    passed, failed, skipped = ([r["name"] for r in results if r["status"] == each] for each in ("pass", "fail", "skip"))
    return f"\n{len(passed)} passed, {len(skipped)} skipped, {len(failed)} failed" + "".join(f"\n  {x}" for x in failed)
