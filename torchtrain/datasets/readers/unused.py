"""What a record has beside the fields that are read: metadata, a repetition, or something that must not be lost.

The last is refused until `data.ignore` names it.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from torchtrain.config.reading import ReadOptions
from torchtrain.constants import IGNORE_INDEX
from torchtrain.datasets.readers import field_names as names
from torchtrain.datasets.readers.faults import BadRecord
from torchtrain.datasets.readers.fields import describe, is_blank, number, parsed, plain, squeezed

AS_CONTEXT = "Put it in a text field named context to make it a part of the prompt"
SHORT_CHARS = 20  # a shorter text may be found in another by chance
_AS_RESPONSE = "Set data.response_field to train on it"
_PROSE_WORDS = 8
# Fields that mean something to other trainers, and what to do if they are left over.
_MEANT = {
    "chosen": _AS_RESPONSE,
    "history": "Write it as a list of [instruction, response] pairs",
    "tool_calls": "Move it into the turn that makes the calls",
    "train_on": "Give a weight of 0 to each turn that is not to be learnt",
    **dict.fromkeys(("tools", "functions"), "Write it as a list of definitions"),
    **dict.fromkeys(names.REASONING, "Move it into the turn whose reasoning it is"),
    **dict.fromkeys((*names.INPUTS, *names.CHOICES), AS_CONTEXT),
}


def refuse_unless_ignored(
    name: str, problem: str, fix: str, options: ReadOptions, effect: str = "leave it out"
) -> None:
    if not options.may_ignore(name):
        key = f"data.ignore = {json.dumps([*options.ignore, name])} to {effect}"
        raise BadRecord(problem, f"{fix}, or set {key}" if fix else f"Set {key}")


def weight_of(value: Any, name: str, options: ReadOptions) -> bool:
    """Whether a flag or a weight is on."""
    weight = number(value)
    if weight is None or not weight >= 0:
        raise BadRecord(f"{name} is {describe(value)}, not true, false or a weight")
    if weight not in (0, 1):
        problem = f"{name} is {describe(value)}, but only the weights 0 and 1 are supported"
        fix = "Put such records in a source of their own, with a weight in data.dataset"
        refuse_unless_ignored(name, problem, fix, options, "take every weight but 0 as 1")
    return weight != 0


def is_wanted(others: Mapping[str, Any], options: ReadOptions) -> bool:
    """False if a label or a weight marks the record as one not to learn. A label such as 3 or "spam" is a class."""
    if any(plain(str(others[name])) == "false" for name in names.LABELS if name in others):
        return False
    if number(others.get("kto_tag")) == 0 or not has_weight(others, options):
        return False
    if number(others.get("label")) in (0, -1):
        problem = f"label is {describe(others['label'])}, which may be a class or may mark the response as wrong"
        fix = "Write it as false to leave the record out"
        refuse_unless_ignored("label", problem, fix, options, "train on every response")
    return True


def has_weight(others: Mapping[str, Any], options: ReadOptions) -> bool:
    """False if the record's weight is 0. One that is no number, such as "5 kg", is metadata."""
    given = [name for name in names.WEIGHTS if not is_blank(number(others.get(name)))]
    return all(weight_of(others[name], name, options) for name in given)


def refuse_pairs(others: Mapping[str, Any], options: ReadOptions) -> None:
    """Preference data, unless a key says which of the two responses to train on."""
    if options.response_field or plain(options.prompt_field or "") == "chosen":
        return
    for name in names.REJECTED:
        if not isinstance(others.get(name, False), bool):
            problem, fix = f"the record has {name}, so it is a preference pair", 'Set objective.name = "dpo"'
            refuse_unless_ignored(name, problem, fix, options, "fine-tune on the chosen responses alone")


def refuse_beside_text(others: Mapping[str, Any], text: str, options: ReadOptions) -> None:
    """Fields that would make a record more than plain text."""
    refuse_pairs(others, options)
    _refuse_token_labels(others, options)
    for name, value in others.items():
        is_address = name.endswith("_url") or (isinstance(value, str) and value.startswith("http"))
        if name in names.MEDIA and not is_address and value and not is_blank(parsed(value)):
            refuse_unless_ignored(name, f"the record has {name}, but only text is trained on", "", options)
        if name in names.RESPONSES and isinstance(value, str) and squeezed(value) not in squeezed(text):
            fix = "Set data.prompt_field to the field that it responds to"
            refuse_unless_ignored(name, f"{name} would go unused, as the record has no prompt", fix, options)
        if name == "content" and value != text and _is_prose(value) and squeezed(str(value)) not in squeezed(text):
            fix = "Set data.text_field to the one to train on"
            refuse_unless_ignored(name, "content would go unused, as the record also has text", fix, options)


def refuse_beside_turns(
    others: Mapping[str, Any], turns: Sequence[Mapping[str, Any]], options: ReadOptions, *, is_pair: bool
) -> None:
    """`others` are the fields that were not read. `is_pair` says that the turns came from a prompt and a response."""
    _refuse_token_labels(others, options)
    is_answered = not turns or turns[-1]["role"] == "assistant"
    for name, value in others.items():
        if name in names.RESPONSES and not is_answered:
            refuse_unless_ignored(name, f"{name} would go unused", _AS_RESPONSE, options)
        fix = _fix_if_lost(name, parsed(value), options, is_pair=is_pair)
        if fix and not _repeats(name, parsed(value), turns):
            ignored = "reasoning" if name in names.REASONING and options.may_ignore("reasoning") else name
            refuse_unless_ignored(ignored, f"{describe(name)} would go unused", fix, options)


def is_identifier(text: str) -> bool:
    """Whether a field that is named like a passage only says which one is meant, by a number, a file or an address."""
    return bool(re.fullmatch(r"[!-~]{1,500}", text) and re.search(r"[\d/_]|\.\w", text))


def _fix_if_lost(name: str, value: Any, options: ReadOptions, *, is_pair: bool) -> str | None:
    """What to do about a field that would be missed. None for metadata."""
    if name in _MEANT:
        return None if name == "chosen" and options.response_field else _MEANT[name]
    if name in names.PASSAGES:
        return None if all(map(is_identifier, _leaves(value))) else AS_CONTEXT
    if name in names.TEXTS:
        return AS_CONTEXT if _is_prose(value) else None
    if name in names.RESPONSES:  # `answer` is a solution's last line
        is_second = is_pair and not options.response_field and name != "answer" and _is_prose(value)
        return _AS_RESPONSE if is_second else None
    if options.prompt_field:  # the user has said what the prompt is
        return None
    if name in names.PROMPTS:
        return "Set data.prompt_field to the field that has the whole prompt" if isinstance(value, str) else None
    return AS_CONTEXT if is_pair and not is_metadata(name) and _is_prose(value) else None


@lru_cache(maxsize=1024)
def is_metadata(name: str) -> bool:
    words = re.findall(r"[^\W\d_]+", plain(name))
    return not words or words[0] in names.METADATA_PREFIXES or words[-1].removesuffix("s") in names.METADATA


def _is_prose(value: Any) -> bool:
    if isinstance(value, list):
        return any(_is_prose(item) for item in value if isinstance(item, str))
    if not isinstance(value, str):
        return False
    n_words = len(value.split(maxsplit=_PROSE_WORDS))
    n_ideographs = sum(char >= "\u2e80" for char in value[:100])  # which have no spaces between them
    return n_words + n_ideographs // 2 >= _PROSE_WORDS


def _repeats(name: str, value: Any, turns: Sequence[Mapping[str, Any]]) -> bool:
    """Whether the turns have all of a field's text, or the field is the record again in another layout."""
    said = [turn for turn in turns if name not in names.CHOICES or turn["role"] != "assistant"]
    texts = [squeezed(f"{turn.get('reasoning_content', '')} {turn.get('content', '')}") for turn in said]
    if all(any(squeezed(leaf) in text for text in texts) for leaf in _leaves(value)):
        return True
    if not turns or name in _MEANT or name in names.PASSAGES or not isinstance(value, str):
        return False
    prompt = next((turn["content"] for turn in turns if turn["role"] == "user"), "")
    opening, value = squeezed(prompt.partition("\n\n")[0]), squeezed(value)
    return opening in value and (len(opening) >= SHORT_CHARS or texts[-1] in value)


def _leaves(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list):
            pending += item
        elif item is not None:
            yield str(item)


def _refuse_token_labels(others: Mapping[str, Any], options: ReadOptions) -> None:
    for name in ("labels", *names.TARGET_MASKS):
        marks = parsed(others.get(name))
        if isinstance(marks, list) and (IGNORE_INDEX if name == "labels" else 0) in marks:
            problem = f"{name} picks targets among token ids, but the record would be read from its text"
            refuse_unless_ignored(name, problem, 'Set data.text_field = "input_ids" to train on the ids', options)
