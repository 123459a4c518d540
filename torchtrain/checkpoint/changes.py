"""What may differ between a checkpoint's config and the one that resumes it, or branches from it.

A key that is named nowhere here may change, and the log says that it did. So a new key needs a place only if a change
must be refused, or cannot alter the losses.
"""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from torchtrain.checkpoint.manifest import Manifest
from torchtrain.config import JobConfig
from torchtrain.config.model import LlamaConfig
from torchtrain.datasets import Corpus
from torchtrain.errors import UserError

# Each of these names keys, or whole sections.
_FREE = {
    *("job", "parallelism", "checkpoint", "validation", "metrics", "profiling", "data.cache_folder"),
    *("training.micro_batch_size", "training.compile", "training.deterministic"),
    *("training.activation_checkpoint", "training.max_skipped_steps"),
}
# The position in the data is a count of sequences, which means nothing once one of the first three changes.
_FIXED = {"training.seq_len", "training.seed", "data.shuffle", "lora", "model.freeze"}
# These are compared by what they give, so that files may move. The keys only explain a difference.
_BY_CONTENT = {"model", "tokenizer", "data"}
_LOGGED = {"data.mask_documents"}  # although its section is compared by content

REPLACED = "replaced"  # the fingerprint of a past stage whose data has changed since


def honoured_changes(saved: JobConfig, config: JobConfig) -> list[str]:
    """Changes that alter the curve from here on."""
    before, now = _values(saved), _values(config)
    # An unset global batch size means the checkpoint's, and version 0.1 wrote false for an unset mask.
    now["training.global_batch_size"] = config.training.global_batch_size or saved.training.global_batch_size
    if config.job.config_version == 1 or saved.job.config_version == 1:
        before["data.mask_documents"] = bool(saved.data.mask_documents)
        now["data.mask_documents"] = bool(config.data.mask_documents)
    keys = [key for key in before | now if key in _LOGGED or not _is_in(key, _FREE | _FIXED | _BY_CONTENT)]
    return _differences(before, now, keys)


def refuse_other_run(
    checkpoint: Path, saved: Manifest, config: JobConfig, shape: LlamaConfig, *, branch: bool = False
) -> None:
    """Refuse another model, or another order of the data. A branch may change RoPE's scaling, which no weight holds."""
    before, now, step = _values(saved.config), _values(config), saved.progress.step
    problems = _differences(before, now, [key for key in before | now if _is_in(key, _FIXED)])
    base, source = saved.config.model.init_from, config.model.init_from
    # The frozen base of an adapter is compared by its content.
    if source is not None and "base" not in saved.inherited and not _same_place(base, source):
        problems.append(_difference("model.init_from", base, source))
    parent, named = saved.config.checkpoint.branch_from, config.checkpoint.branch_from
    if named is not None and not branch and not _same_place(parent, named):
        problems.append(_difference("checkpoint.branch_from", parent, named))
    for key, values in saved.shape.differences(shape).items():
        if not (branch and key == "rope_scaling"):
            problems.append(_difference(f"model.{key}", *values))
    if _begun(saved.config, step) != _begun(config, step):
        begun = [[stage for stage in each.stages if stage.from_step <= step] for each in (saved.config, config)]
        problems.append(_difference(f"the list of stages up to step {step}", *begun))
    if not problems:
        return
    ways = []
    if saved.config.training.seq_len != config.training.seq_len:
        ways.append(_add_a_stage(step, f"seq_len = {config.training.seq_len}"))
    if _begun(saved.config, step) != _begun(config, step):
        ways.append(f"Only stages from step {step + 1} on may be added or edited.")
    if not branch and saved.shape.rope_scaling != shape.rope_scaling:
        ways.append(f'To go on with other scaling, set checkpoint.branch_from = "{checkpoint}" in a new run.')
    raise _refusal(checkpoint, _differences(before, now, ["model.flavor"]) + problems, ways, branch)


def data_key(from_step: int) -> str:
    """Where a manifest's fingerprints have that of the data from this step on."""
    return "data" if from_step == 1 else f"data from step {from_step}"


def fingerprints_of(corpus: Corpus) -> dict[str, str]:
    data = {data_key(from_step): stage.train.fingerprint for from_step, stage in corpus.by_stage().items()}
    return {"tokenizer": corpus.tokenizer.fingerprint, **data}


def refuse_other_data(
    checkpoint: Path, saved: Manifest, config: JobConfig, fingerprints: Mapping[str, str], *, branch: bool = False
) -> list[int]:
    """Refuse another tokenizer, or other data in a stage that has begun.

    Data that has changed under the same names passes if a stage takes over at the next step. Returns the first steps of
    the stages whose data was replaced in that way, now or earlier.
    """
    before, now, step = _values(saved.config), _values(config), saved.progress.step

    def explained(what: str, names: set[str], name: str, value: Any) -> tuple[list[str], list[str]]:
        keys = [key for key in before | now if _is_in(key, names) and key not in {*_LOGGED, "data.cache_folder"}]
        changed = _differences(before, now, keys)
        was, is_now = saved.fingerprints.get(what, ""), fingerprints.get(what, "")
        cause = changed or [f"{name} = {_show(value)} has other content than it had, or is now read otherwise"]
        return changed, [*cause, _difference(f"the {what.split()[0]}'s fingerprint", was[:12], is_now[:12])]

    if saved.fingerprints["tokenizer"] != fingerprints["tokenizer"]:
        _, problems = explained("tokenizer", {"tokenizer"}, "tokenizer.path", config.tokenizer.path)
        raise _refusal(checkpoint, problems, [], branch)
    taken_over = any(stage.from_step == step + 1 and stage.dataset for stage in config.stages)
    datasets = {1: config.data.dataset} | {stage.from_step: stage.dataset for stage in config.stages}
    earlier = {1: saved.config.data.dataset} | {stage.from_step: stage.dataset for stage in saved.config.stages}
    replaced, dataset = [], None
    for from_step in datasets:
        what, dataset = data_key(from_step), datasets[from_step] or dataset
        if from_step > step or (was := saved.fingerprints.get(what)) == fingerprints.get(what):
            continue
        name = "data.dataset" if from_step == 1 else f"the dataset from step {from_step}"
        changed, problems = explained(what, {"data", "validation.fraction"}, name, dataset)
        if from_step > 1 and earlier.get(from_step) != datasets[from_step]:
            changed = [_difference(name, earlier.get(from_step), datasets[from_step])]
            problems = [*changed, problems[-1]]
        if was != REPLACED and (changed or not taken_over):
            current = [each for first, each in datasets.items() if each and first <= step][-1]
            way = _add_a_stage(step, f"dataset = {_toml(dataset if changed else current)}", back=bool(changed))
            is_of_names = not changed or changed[0].startswith(name)
            raise _refusal(checkpoint, problems, [way] if is_of_names else [], branch)
        replaced.append(from_step)
    return replaced


def _values(config: JobConfig) -> dict[str, Any]:
    tables = config.model_dump(exclude_none=True)
    whole = {name: tables.pop(name) for name in ("extra", "stages")}
    return {f"{section}.{key}": value for section, table in tables.items() for key, value in table.items()} | whole


def _is_in(key: str, names: set[str]) -> bool:
    return key in names or key.partition(".")[0] in names


def _begun(config: JobConfig, step: int) -> list[tuple[Any, ...]]:
    """A stage's data is compared by its content."""
    stages = [stage for stage in config.stages if stage.from_step <= step]
    return [(stage.from_step, stage.seq_len, stage.global_batch_size, stage.dataset is None) for stage in stages]


def _same_place(one: str | None, other: str) -> bool:
    return one is not None and len({os.path.realpath(os.path.expanduser(name)) for name in (one, other)}) == 1


def _differences(before: Mapping[str, Any], now: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    return [_difference(key, before.get(key), now.get(key)) for key in keys if before.get(key) != now.get(key)]


def _difference(key: str, before: Any, now: Any) -> str:
    return f"{key} is {_show(now)}, and was {_show(before)}"


def _show(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, default=_keys_of, ensure_ascii=False)


def _keys_of(table: BaseModel) -> dict[str, Any]:
    return table.model_dump(exclude_none=True)


def _toml(value: Any) -> str:
    """On one line."""
    if isinstance(value, BaseModel):
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in _keys_of(value).items()) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else _show(value)


def _add_a_stage(step: int, line: str, *, back: bool = True) -> str:
    return (
        f"To go on with the same weights, moments and step, {'change that back and ' * back}add this stage to the "
        f"config:\n[[stages]]\nfrom_step = {step + 1}\n{line}\n"
    )


def _refusal(checkpoint: Path, problems: list[str], ways: list[str], branch: bool) -> UserError:
    start = f"cannot {'branch' if branch else 'resume'} from {checkpoint}: {'; '.join(problems)}."
    last = (
        f"{'Otherwise change' if ways else 'Change'} that back, or start a new run in another job.dump_folder, where "
        f'model.init_from = "{checkpoint}" takes these weights along.'
    )
    return UserError(" ".join([start, *ways, last]).replace("\n ", "\n"))
