"""A tokenizer as files from which AutoTokenizer gives our ids."""

import base64
import json
from pathlib import Path
from typing import Any

from torchtrain.datasets.chat import HEADINGS
from torchtrain.datasets.tokenizer import Tokenizer
from torchtrain.errors import UserError
from torchtrain.huggingface.config import read_json, write_json

MODEL, SETTINGS = "tokenizer.json", "tokenizer_config.json"

_MARK = "\u2581"  # SentencePiece's spelling of a space
# How `ChatFormat` lays out turns for a tokenizer with no template of its own.
_PLAIN_TEMPLATE = (
    "{% set headings = " + json.dumps(HEADINGS) + " %}{{ bos_token or '' }}{% for message in messages %}"
    "{{ headings[message.role] + message.content + ((eos_token or '') if message.role == 'assistant' else '\\n\\n') }}"
    "{% endfor %}{% if add_generation_prompt %}{{ headings.assistant }}{% endif %}"
)


def write_tokenizer(tokenizer: Tokenizer, folder: Path, context_length: int, *, add_template: bool) -> None:
    tokenizer.save(folder)
    settings = read_json(folder / SETTINGS) if (folder / SETTINGS).exists() else {}
    if not (folder / MODEL).exists():
        write_json(folder / MODEL, _from_sentencepiece(tokenizer, (folder / "tokenizer.model").read_bytes()))
    # Other classes, and these keys, make transformers rebuild parts of tokenizer.json in its own way.
    for key in ("auto_map", "add_bos_token", "add_eos_token", "add_prefix_space", "legacy"):
        settings.pop(key, None)
    names = {token: name for name, token in tokenizer.specials.items()}
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": None if tokenizer.bos_id is None else names[tokenizer.bos_id],
        "eos_token": None if tokenizer.eos_id is None else names[tokenizer.eos_id],
        "model_max_length": context_length,
        "model_input_names": ["input_ids", "attention_mask"],  # transformers 4 adds one that Llama refuses
        "clean_up_tokenization_spaces": False,
    }
    if add_template and not tokenizer.chat_template:
        settings["chat_template"] = _PLAIN_TEMPLATE
    write_json(folder / SETTINGS, settings)


def opening_ids(tokenizer: Tokenizer, folder: Path) -> list[int]:
    """What AutoTokenizer puts before a text, once the tokenizer in `folder` is exported."""
    if tokenizer.bos_id is None:
        return []
    if (folder / MODEL).exists():
        import tokenizers

        theirs = tokenizers.Tokenizer.from_str((folder / MODEL).read_text(encoding="utf-8-sig"))
        if theirs.encode("a").ids[:1] != [tokenizer.bos_id]:
            return []
    return [tokenizer.bos_id]


def _from_sentencepiece(tokenizer: Tokenizer, serialised: bytes) -> dict[str, Any]:
    """The content of a tokenizer.json. transformers' own conversion assumes Llama 2's settings, which ours lack."""
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(serialised)  # type: ignore[attr-defined]
    rules, kinds = proto.normalizer_spec, proto.SentencePiece
    # Where the mark itself survives in text, the pieces must spell their spaces as spaces to tell the two apart.
    space = " " if tokenizer.decode(tokenizer.encode(f"a{_MARK}b")) == f"a{_MARK}b" else _MARK
    pieces = [(piece.piece.replace(_MARK, space), piece.score, piece.type) for piece in proto.pieces]
    whole = sorted((text for text, _, kind in pieces if kind == kinds.USER_DEFINED), key=len, reverse=True)
    unknown = proto.trainer_spec.unk_id

    model: dict[str, Any] = {"byte_fallback": proto.trainer_spec.byte_fallback}
    if proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
        model |= {"type": "Unigram", "unk_id": unknown, "vocab": [[text, score] for text, score, _ in pieces]}
    elif proto.trainer_spec.model_type == proto.trainer_spec.BPE:
        # SentencePiece joins the two neighbours that make the best-scoring piece, wherever they divide it.
        scores = {text: score for text, score, kind in pieces if kind == kinds.NORMAL}
        halves = ((t[:i], t[i:]) for t in sorted(scores, key=lambda t: -scores[t]) for i in range(len(t) - 1, 0, -1))
        model |= {
            "type": "BPE",
            "unk_token": pieces[unknown][0],
            "fuse_unk": True,
            "ignore_merges": bool(whole),
            "vocab": {text: token for token, (text, _, _) in enumerate(pieces)},
            "merges": [pair for pair in halves if pair[0] in scores and pair[1] in scores],
        }
    else:
        raise UserError("only a BPE or unigram SentencePiece model can be exported, and this one is neither.")

    normalizers: list[dict[str, Any]] = []
    decoders = [_replace(space, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if table := rules.precompiled_charsmap:
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()})
    if rules.remove_extra_whitespaces:
        normalizers.append(_replace(r"\A +| +\z|(?<= ) +", "", "Regex"))
    if rules.add_dummy_prefix:
        normalizers.append({"type": "Prepend", "prepend": " "})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    any_whole = "|".join("".join(f"\\x{{{ord(character):x}}}" for character in text) for text in whole)
    split = {"type": "Split", "pattern": {"Regex": any_whole}, "behavior": "Isolated", "invert": False}
    flags = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": name, **flags} for name, token in tokenizer.specials.items()],
        "normalizer": {"type": "Sequence", "normalizers": [*normalizers, _replace(" ", space)]},
        "pre_tokenizer": split if whole else None,
        "post_processor": None if tokenizer.bos_id is None else _adds(pieces[tokenizer.bos_id][0], tokenizer.bos_id),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model,
    }


def _replace(pattern: str, content: str, kind: str = "String") -> dict[str, Any]:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _adds(bos: str, bos_id: int) -> dict[str, Any]:
    first, second = ([{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": x, "type_id": 0}}] for x in "AB")
    specials = {bos: {"id": bos, "ids": [bos_id], "tokens": [bos]}}
    return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": specials}
