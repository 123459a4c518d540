"""One interface to SentencePiece and Hugging Face tokenizers."""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from torchtrain.datasets.cache import key_of
from torchtrain.datasets.chat import ChatFormat
from torchtrain.datasets.segments import Segment
from torchtrain.errors import import_extra

_BOS_NAMES = ("<s>", "<|begin_of_text|>", "<bos>", "<|startoftext|>", "[BOS]", "[CLS]")
_EOS_NAMES = ("</s>", "<|end_of_text|>", "<eos>", "<|endoftext|>", "[EOS]", "[SEP]")
_SPACE_MARK = "\u2581"  # SentencePiece's own spelling of a space


class Tokenizer(ABC):
    """Text never becomes a special token: "</s>" in a document is four ordinary characters."""

    vocab_size: int
    specials: dict[str, int]
    bos_id: int | None
    eos_id: int | None
    special_pattern: str  # finds the special tokens in a chat template's output
    prefix_after_special = True  # whether text after a special token is encoded as if it began the document

    def __init__(self, files: Mapping[str, bytes], model: bytes, config: Mapping[str, Any]) -> None:
        self._files = files
        self.config = config
        self.chat_template: str | None = config.get("chat_template")
        self.fingerprint = key_of(hashlib.sha256(model).hexdigest(), self.bos_id, self.eos_id, self.chat_template)

    def encode(self, text: str) -> list[int]:
        """Without BOS and EOS."""
        return self.encode_batch([text])[0]

    def encode_prompt(self, prompt: str | Sequence[Mapping[str, str]]) -> list[int]:
        """An instruction, or turns with a role and content, as training presents them, up to the response."""
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return [token for ids in self.encode_segments(self.chat.segments(turns, prompt=True)) for token in ids]

    def encode_segments(self, segments: Sequence[Segment]) -> list[list[int]]:
        """Each segment's ids, on all cores."""
        # Some tokenizers put a space before a text. A segment that goes on from another must not get one, so it is
        # encoded after a line break, which is then taken off.
        anchor = self._anchor
        texts = [
            "\n" + segment.content if anchor and segment.continues else segment.content
            for segment in segments
            if isinstance(segment.content, str)
        ]
        encoded = iter(self.encode_batch(texts))
        result = []
        for content, _, continues, _ in segments:
            ids = next(encoded) if isinstance(content, str) else [content]
            if anchor and continues and isinstance(content, str):
                ids = ids[len(anchor) :] if ids[: len(anchor)] == anchor else self.encode(content)
            result.append(ids)
        return result

    def save(self, folder: Path) -> None:
        """Write the files that `load_tokenizer(folder)` reads."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in self._files.items():
            Path(folder, name).write_bytes(content)

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> list[list[int]]: ...

    @abstractmethod
    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The text; with `special`, BOS, EOS and their like are spelt out."""

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self)

    @cached_property
    def _anchor(self) -> list[int]:
        """A line break's ids, if the tokenizer puts a space before a text."""
        line_break = self.encode("\n")
        return [] if self.encode("\x01\n") == self.encode("\x01") + line_break else line_break


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, files: Mapping[str, bytes], config: Mapping[str, Any]) -> None:
        import sentencepiece

        model = self._model = sentencepiece.SentencePieceProcessor()
        model.load_from_serialized_proto(files["tokenizer.model"])
        self.vocab_size = model.vocab_size()
        self.bos_id = model.bos_id() if model.bos_id() >= 0 else None
        self.eos_id = model.eos_id() if model.eos_id() >= 0 else None
        self._space_mark = [model.piece_to_id(f"<0x{byte:02X}>") for byte in _SPACE_MARK.encode()]
        super().__init__(files, files["tokenizer.model"], config)

    @cached_property
    def specials(self) -> dict[str, int]:  # type: ignore[override]
        return {self._model.id_to_piece(i): i for i in range(self.vocab_size) if self._model.is_control(i)}

    @cached_property
    def special_pattern(self) -> str:  # type: ignore[override]
        return "|".join(map(re.escape, sorted(self.specials, key=len, reverse=True)))

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        encoded = self._model.encode(texts, num_threads=cores)
        for i, text in enumerate(texts):
            # The library would give this character back as a space. Spelt in bytes, it survives.
            if _SPACE_MARK in text and self._model.is_byte(self._space_mark[0]) and not self._anchor:
                parts = self._model.encode(text.split(_SPACE_MARK), num_threads=1)
                encoded[i] = [token for ids in parts for token in (*ids, *self._space_mark)][: -len(self._space_mark)]
        return encoded

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        # An embedding may have more rows than the tokenizer has pieces.
        known = [int(token) for token in ids if token < self.vocab_size]
        if not special:
            return self._model.decode(known)
        runs = groupby(known, self._model.is_control)
        return "".join(
            "".join(map(self._model.id_to_piece, run)) if control else self._model.decode(list(run))
            for control, run in runs
        )


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, files: Mapping[str, bytes], config: Mapping[str, Any]) -> None:
        tokenizers = import_extra("tokenizers", "hf", "A tokenizer.json")
        model = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode("utf-8-sig"))
        if getattr(model.model, "dropout", None):
            model.model.dropout = None
        # From version 1.0 only a compiled tokenizer encodes, and each call takes the options.
        self._is_compiled = hasattr(model, "compile")
        if not self._is_compiled:
            model.no_truncation()
            model.no_padding()
        self._model = model.compile() if self._is_compiled else model
        vocabulary = self._model.get_vocab()
        self.vocab_size = max(vocabulary.values()) + 1
        named = [config[key] for key in ("bos_token", "eos_token") if config.get(key) in vocabulary]
        added = {token.content: token for token in self._model.get_added_tokens_decoder().values() if token.special}
        if unmarked := [name for name in named if name not in added]:
            model.add_special_tokens(unmarked)
            self._model = model.compile() if self._is_compiled else model
        self.specials = {name: vocabulary[name] for name in [*added, *named]}
        self.bos_id = self._find(config, "bos_token", _BOS_NAMES)
        self.eos_id = self._find(config, "eos_token", _EOS_NAMES)
        self.special_pattern = "|".join(
            r"\s*" * getattr(added.get(name), "lstrip", 0)
            + re.escape(name)
            + r"\s*" * getattr(added.get(name), "rstrip", 0)
            for name in sorted(self.specials, key=len, reverse=True)
        )
        if self.specials:
            after, alone = self._encode([next(iter(self.specials)) + "a", "a"], as_text=False)
            self.prefix_after_special = after[1:] == alone
        # A unigram vocabulary holds its special tokens as ordinary pieces too, and would still find them in text.
        found = zip(self.specials.items(), self._encode(list(self.specials)), strict=True)
        leaks = [name for (name, token), ids in found if token in ids and len(name) > 1]
        self._leaks = re.compile("|".join(map(re.escape, leaks))) if leaks else None
        super().__init__(files, files["tokenizer.json"], config)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        encoded = self._encode(texts)
        for i, text in enumerate(texts):
            if self._leaks and self._leaks.search(text):
                cuts = [0, *(match.start() + 1 for match in self._leaks.finditer(text)), len(text)]
                pieces = [Segment(text[start:stop], continues=start > 0) for start, stop in pairwise(cuts)]
                encoded[i] = [token for ids in self.encode_segments(pieces) for token in ids]
        return encoded

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        return self._model.decode([int(token) for token in ids], skip_special_tokens=not special)

    def _encode(self, texts: list[str], *, as_text: bool = True) -> list[list[int]]:
        """`as_text` reads a special token's name as ordinary characters."""
        if self._is_compiled:
            options = {"encode_special_tokens": as_text, "padding": None, "truncation": None}
            encodings = self._model.encode_batch(texts, add_special_tokens=False, **options)
        else:
            if self._model.encode_special_tokens != as_text:  # setting it would wait for other threads' calls
                self._model.encode_special_tokens = as_text
            encodings = self._model.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _find(self, config: Mapping[str, Any], key: str, usual: Sequence[str]) -> int | None:
        names = [config[key]] if key in config else usual
        return next((self.specials[name] for name in names if name in self.specials), None)
