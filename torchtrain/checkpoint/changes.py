"""How a checkpoint's config bears on the one that resumes it, or branches from it.

A key that is named nowhere here affects the losses: unset, it takes the checkpoint's value; set, it may change, and the
log says that it did. So a new key needs a place only if a change must be refused, or cannot alter the losses.
"""

import json
import os
from collections.abc import Iterable, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from torchtrain.addresses import masked_values
from torchtrain.checkpoint.manifest import BASE, Manifest
from torchtrain.config import JobConfig
from torchtrain.config.any_shape import Shape
from torchtrain.config.keys import KEYS, SECTIONS
from torchtrain.config.section import dotted_keys
from torchtrain.config.stages import at_step
from torchtrain.datasets import Corpus
from torchtrain.errors import UserError

# Each of these names keys, or whole sections.
_FREE = {
    *("job", "parallelism", "checkpoint", "validation", "metrics", "profiling", "data.cache_folder"),
    *("training.micro_batch_size", "training.compile", "training.deterministic"),
    *("training.activation_checkpoint", "training.max_skipped_steps"),
}
# The position in the data is a count of sequences, which means nothing once one of the first three changes.
_FIXED = {"training.seq_len", "training.seed", "data.shuffle", "lora", "model.freeze", "objective.name"}
# These are compared by what they give, so that files may move. The keys only explain a difference.
_BY_CONTENT = {"model", "tokenizer", "data"}
_LOGGED = {"data.mask_documents"}  # although its section is compared by content

REPLACED = "replaced"  # the fingerprint of a past stage whose data has changed since


def saved_values(config: JobConfig, saved: JobConfig) -> dict[str, Any]:
    """The checkpoint's value of each key that affects the losses and that the user has not set, where it differs."""
    given = _given_keys(config)
    keys = [key for key in KEYS if key == "validation.fraction" or not _is_in(key, _FREE)]
    unset = {key: attrgetter(key)(saved) for key in keys if key not in given}
    return {key: value for key, value in unset.items() if value != attrgetter(key)(config)}


def with_saved_values(config: JobConfig, saved: JobConfig) -> JobConfig:
    """So a new default never changes a run."""
    taken = saved_values(config, saved)
    try:
        return config.replace(taken)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").rstrip(".")
        raise UserError(f"{reason}. The config leaves these keys to the checkpoint: {listed(taken)}.") from None


def listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {_toml(value)}" for key, value in values.items())


def _given_keys(config: JobConfig) -> set[str]:
    """The keys that the user has set, and those in whose place one of them stands."""
    given = config.model_fields_set & {"stages"}
    for name in SECTIONS:
        section = getattr(config, name)
        keys = set(section.model_fields_set)
        for alternatives in section.ALTERNATIVES:
            if keys.intersection(alternatives):
                keys.update(alternatives)
        given.update(f"{name}.{key}" for key in keys)
    if config.validation.dataset is not None:
        given.add("validation.fraction")
    if config.training.global_batch_size is None:  # which would follow the mesh
        given.discard("training.global_batch_size")
    return given


def honoured_changes(saved: JobConfig, config: JobConfig) -> list[str]:
    """Changes that alter the curve from here on."""
    before, now = _values(saved), _values(config)
    keys = [key for key in before | now if key in _LOGGED or not _is_in(key, _FREE | _FIXED | _BY_CONTENT)]
    return _differences(before, now, keys)


def shape_changes(saved: Shape, shape: Shape) -> list[str]:
    """Only a branch may have any."""
    return [_difference(f"model.{key}", *values) for key, values in saved.differences(shape).items()]


def refuse_changes_after_end(checkpoint: Path, saved: Manifest, config: JobConfig) -> None:
    """With no step left to take, the earlier result would pass for that of the new settings."""
    step, changes = saved.progress.step, honoured_changes(saved.config, config)
    if changes and step >= config.training.steps:
        raise UserError(
            f"{checkpoint} leaves this run no step to take, and was trained with other settings: {'; '.join(changes)}. "
            f"Give the new settings their own job.dump_folder, or raise {config.training.length_key} to go on."
        )


def refuse_other_run(
    checkpoint: Path, saved: Manifest, config: JobConfig, shape: Shape, *, branch: bool = False
) -> None:
    """Refuse another model, or another order of the data. A branch may change RoPE's scaling, which no weight holds."""
    before, now, step = _values(saved.config), _values(config), saved.progress.step
    problems = _differences(before, now, [key for key in before | now if _is_in(key, _FIXED)])
    ways = []
    if saved.config.training.seq_len != config.training.seq_len:
        ways.append(_stage_advice(step, f"seq_len = {config.training.seq_len}", undo=True))

    base, source = saved.config.model.init_from, config.model.init_from
    # The frozen base of an adapter is compared by its content.
    if source is not None and BASE not in saved.inherited and not _same_place(base, source):
        problems.append(_difference("model.init_from", base, source))
    parent, named = saved.config.checkpoint.branch_from, config.checkpoint.branch_from
    if named is not None and not branch and not _same_place(parent, named):
        problems.append(_difference("checkpoint.branch_from", parent, named))

    for key, values in saved.shape.differences(shape).items():
        if key == "rope_scaling":
            if branch:
                continue
            ways.append(f'To go on with other scaling, set checkpoint.branch_from = "{checkpoint}" in a new run.')
        problems.append(_difference(f"model.{key}", *values))

    if _begun(saved.config, step) != _begun(config, step):
        begun = [[stage for stage in each.stages if stage.from_step <= step] for each in (saved.config, config)]
        problems.append(_difference(f"the list of stages up to step {step}", *begun))
        ways.append(f"Only stages from step {step + 1} on may be added or edited.")
    if problems:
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

    Other tokens under the same keys pass in two cases. If a stage takes over at the next step, they replace the old:
    the result lists the first steps of such stages, with those replaced earlier. For the other, see `corrected_after`.
    """
    step = saved.progress.step
    if saved.fingerprints["tokenizer"] != fingerprints["tokenizer"]:
        changed_keys = _changed_keys(saved.config, config, {"tokenizer"})
        causes = changed_keys or [_edited("tokenizer.path", config.tokenizer.path)]
        evidence = _other_fingerprint("tokenizer", saved.fingerprints["tokenizer"], fingerprints["tokenizer"])
        raise _refusal(checkpoint, [*causes, evidence], [], branch)

    is_taken_over = any(stage.from_step == step + 1 and stage.dataset for stage in config.stages)
    replaced = []
    for from_step in _stages_with_other_data(saved, config, fingerprints):
        was, now = saved.fingerprints.get(data_key(from_step), ""), fingerprints.get(data_key(from_step), "")
        if was == REPLACED:
            replaced.append(from_step)
            continue
        evidence = _other_fingerprint("data", was, now)
        name = "data.dataset" if from_step == 1 else f"the dataset from step {from_step}"
        dataset_before, dataset = (at_step(each, from_step).data.dataset for each in (saved.config, config))
        changed_keys = _changed_keys(saved.config, config, {"data", "validation.fraction", "validation.dataset"})
        if _show(dataset) != _show(dataset_before):  # the checkpoint's has no secrets
            advice = _stage_advice(step, f"dataset = {_toml(dataset)}", undo=True)
            raise _refusal(checkpoint, [_difference(name, dataset_before, dataset), evidence], [advice], branch)
        if changed_keys:
            raise _refusal(checkpoint, [*changed_keys, evidence], [], branch)
        if is_taken_over:
            replaced.append(from_step)
        elif not saved.earlier_readers:
            advice = _stage_advice(step, f"dataset = {_toml(at_step(config, step).data.dataset)}", undo=False)
            raise _refusal(checkpoint, [_edited(name, dataset), evidence], [advice], branch)
    return replaced


def corrected_after(saved: Manifest, config: JobConfig, fingerprints: Mapping[str, str]) -> int:
    """The last step that was trained on tokens which today's readers no longer give, or 0."""
    others = _stages_with_other_data(saved, config, fingerprints)
    if saved.earlier_readers and any(saved.fingerprints.get(data_key(first)) != REPLACED for first in others):
        return saved.progress.step
    return saved.progress.corrected_after


def _stages_with_other_data(saved: Manifest, config: JobConfig, fingerprints: Mapping[str, str]) -> list[int]:
    """The first steps of those that have begun. The config's own data is the stage from step 1."""
    begun = sorted({1, *(stage.from_step for stage in config.stages if stage.from_step <= saved.progress.step)})
    return [first for first in begun if saved.fingerprints.get(data_key(first)) != fingerprints.get(data_key(first))]


def _changed_keys(saved: JobConfig, config: JobConfig, names: set[str]) -> list[str]:
    """The differences in these keys or sections that may have given other tokens."""
    before, now = _values(saved), _values(config)
    keys = [key for key in before | now if _is_in(key, names) and key not in {*_LOGGED, "data.cache_folder"}]
    return _differences(before, now, keys)


def _edited(name: str, value: Any) -> str:
    return f"{name} = {_show(value)} has other content than it had, or is now read otherwise"


def _other_fingerprint(what: str, before: str, now: str) -> str:
    return _difference(f"the {what}'s fingerprint", before[:12], now[:12])


def _values(config: JobConfig) -> dict[str, Any]:
    return dotted_keys(config.model_dump(exclude_none=True))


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
    return "unset" if value is None else json.dumps(masked_values(value), default=_keys_of, ensure_ascii=False)


def _keys_of(table: BaseModel) -> dict[str, Any]:
    return table.model_dump(exclude_none=True)


def _toml(value: Any) -> str:
    """On one line."""
    if isinstance(value, BaseModel):
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in _keys_of(value).items()) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else _show(value)


def _stage_advice(step: int, line: str, *, undo: bool) -> str:
    action = "change that back and add" if undo else "add"
    return (
        f"To go on with the same weights, moments and step, {action} this stage to the config:\n"
        f"[[stages]]\nfrom_step = {step + 1}\n{line}\n"
    )


def _refusal(checkpoint: Path, problems: list[str], ways: list[str], branch: bool) -> UserError:
    start = f"cannot {'branch' if branch else 'resume'} from {checkpoint}: {'; '.join(problems)}."
    last = (
        f"{'Otherwise change' if ways else 'Change'} that back, or start a new run in another job.dump_folder, where "
        f'model.init_from = "{checkpoint}" takes these weights along.'
    )
    return UserError(" ".join([start, *ways, last]).replace("\n ", "\n"))
