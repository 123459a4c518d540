"""`torchtrain generate` and `torchtrain chat`: text from a model, on one device."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import torch

from torchtrain.config import load_config
from torchtrain.config.schema import Precision
from torchtrain.datasets import Tokenizer
from torchtrain.datasets.readers.tool_calls import read_tools
from torchtrain.errors import UserError
from torchtrain.evaluation.evaluated_model import EvaluatedModel
from torchtrain.evaluation.generation import for_generation
from torchtrain.models import LanguageModel, new_model
from torchtrain.models.sampling import Sampling, sample
from torchtrain.pretrained.model_source import ModelSource, open_source
from torchtrain.pretrained.tokenizer_files import prompt_ids, stop_ids
from torchtrain.runtime.device import compute_dtype, device_type
from torchtrain.startup.build import adapt
from torchtrain.startup.own_model import BuildModel
from torchtrain.startup.probes import refuse_changed_model
from torchtrain.startup.training_on import keys_for_4_bits
from torchtrain.startup.weights import load_source

logger = logging.getLogger(__name__)

Tools = Sequence[Mapping[str, Any]]

_TOOLS_FIX = 'Give a JSON file such as [{"name": "add", "description": "Adds.", "parameters": {}}].'
_NOT_UTF_8 = "{} is not valid UTF-8. Convert it, or check the terminal's encoding."


def generate(
    name: str,
    prompt: str,
    sampling: Sampling,
    *,
    max_new_tokens: int = 200,
    chat: bool = False,
    tools: Tools | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    build: BuildModel | None = None,
    allow_changed_model: bool = False,
) -> Iterator[str]:
    """The text that follows `prompt`, as it is drawn; with `chat` or `tools`, the response to it."""
    _check_text(prompt, "--prompt")
    writer = _Writer(name, sampling, max_new_tokens, device, precision, build, allow_changed_model)
    if tools:
        ids = writer.tokenizer.encode_prompt(prompt, tools=tools)
    else:
        ids = prompt_ids(writer.tokenizer, prompt, chat=chat)
    return writer.then_closing(writer.text_after(ids, special=bool(tools)))


def converse(
    name: str,
    messages: Iterable[str],
    sampling: Sampling,
    *,
    system: str | None,
    tools: Tools | None,
    max_new_tokens: int,
    device: str,
    precision: Precision,
    build: BuildModel | None,
    allow_changed_model: bool,
) -> Iterator[str]:
    """The response to each of the user's `messages`, as it is drawn, and then a line break. Each sees all before it."""
    _check_text(system or "", "--system")
    writer = _Writer(name, sampling, max_new_tokens, device, precision, build, allow_changed_model)
    return writer.then_closing(_responses(writer, messages, system, tools))


def _responses(writer: "_Writer", messages: Iterable[str], system: str | None, tools: Tools | None) -> Iterator[str]:
    turns = [{"role": "system", "content": system}] if system else []
    for message in messages:
        _check_text(message, "the message")
        turns.append({"role": "user", "content": message})
        # All of it is read again, since a template may rewrite earlier turns, as those that drop reasoning do.
        ids, response = writer.tokenizer.encode_prompt(turns, tools=tools), ""
        if len(ids) > writer.context_length:
            logger.warning(
                f"the conversation has {len(ids)} tokens, but the model's context is {writer.context_length}"
            )
        for text in writer.text_after(ids, special=bool(tools)):
            response += text
            yield text
        if tools:  # their names would be read back as ordinary characters
            response = writer.tokenizer.special_names.sub("", response)
        turns.append({"role": "assistant", "content": response.strip()})
        yield "\n"


def load_tools(path: str) -> Tools:
    """The definitions in a JSON file, as a serving client sends them."""
    try:
        content = json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read --tools {path}: {getattr(error, 'strerror', error)}. {_TOOLS_FIX}") from None
    is_request = isinstance(content, dict) and "tools" in content
    tools = read_tools(content["tools"] if is_request else content)
    if not tools or not all(isinstance(tool, dict) and "type" in tool for tool in tools):
        raise UserError(f"--tools {path} is not a list of tools, each with a name. {_TOOLS_FIX}")
    return tools


def typed_messages() -> Iterator[str]:
    """Each line of standard input that is not blank. A terminal gets a prompt, and line editing."""
    if sys.stdin is None:
        return
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (input uses it once it is imported)
    while True:
        try:
            line = input("> " if at_terminal else "")
        except EOFError:
            return
        except UnicodeDecodeError:
            raise UserError(_NOT_UTF_8.format("standard input")) from None
        if message := line.removeprefix("\ufeff").strip():
            yield message


def piped_prompt() -> str:
    """All of standard input, less the line break that ends a file. A terminal gives nothing."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    try:
        text = sys.stdin.read()
    except UnicodeDecodeError:
        raise UserError(_NOT_UTF_8.format("standard input")) from None
    except OSError:  # it is not open for reading, as under nohup
        return ""
    _check_text(text, "standard input")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")


def load_model(source: ModelSource, device: str = "cpu", dtype: torch.dtype = torch.float32) -> LanguageModel:
    """The whole model on one device, from a source that was opened with no peers."""
    if source.adapters and (keys := keys_for_4_bits(source)):
        config = load_config(overrides=keys | {"training.precision": str(dtype).removeprefix("torch.")})
        model = adapt(new_model(source.shape), config, device, source.adapters.token_rows).allocate(device)
        model.compute_dtype = dtype
        load_source(source, model, config, source.tokenizer(), source.adapters.token_rows)
        return model.requires_grad_(False).eval()
    model = new_model(source.shape).to(dtype).requires_grad_(False).allocate(device).eval()
    source.load_into(model)
    return model


class _Writer:
    def __init__(
        self,
        name: str,
        sampling: Sampling,
        max_new_tokens: int,
        device: str,
        precision: Precision,
        build: BuildModel | None,
        allow_changed_model: bool,
    ) -> None:
        kind = device_type(device, 1)
        if build:  # which takes a mesh, here of one rank
            keys: dict[str, Any] = {"job.device": kind, "training.precision": precision, "model.init_from": name}
            keys["checkpoint.allow_changed_model"] = allow_changed_model
            with ExitStack() as stack:
                evaluated = EvaluatedModel(name, load_config(overrides=keys), stack, build)
                source, model = evaluated.source, evaluated.build()[0].eval()
                self._model, self.job = for_generation(model, source.context_length, is_own=True), stack.pop_all()
        else:
            source = open_source(name)
            refuse_changed_model(source.folder, source.manifest, allow_changed_model)
            model = load_model(source, kind, compute_dtype(precision, kind))
            self._model, self.job = for_generation(model, source.context_length, is_own=False), ExitStack()
        self.tokenizer, self.context_length = source.tokenizer(), source.context_length
        self._sampling, self._max_new_tokens = sampling, max_new_tokens
        self._stops = stop_ids(self.tokenizer, source.generation)

    def then_closing(self, texts: Iterator[str]) -> Iterator[str]:
        with self.job:
            yield from texts

    def text_after(self, ids: list[int], *, special: bool = False) -> Iterator[str]:
        """`special` shows special tokens too, with which some models mark a tool call."""
        tokens = islice(sample(self._model, ids, self._sampling, self.tokenizer.vocab_size), self._max_new_tokens)
        return stream_text(
            self.tokenizer, ids, takewhile(lambda token: token not in self._stops, tokens), special=special
        )


def _check_text(text: str, what: str) -> None:
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise UserError(_NOT_UTF_8.format(what))


def stream_text(
    tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int], *, special: bool = False
) -> Iterator[str]:
    """Tokens are decoded with all before them, as one alone may lose its leading space or be a part of a character."""
    ids, text = list(prompt), tokenizer.decode(prompt, special=special)
    shown = len(text)
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids, special=special)
        if not text.endswith("\ufffd"):
            yield text[shown:]
            shown = len(text)
    yield text[shown:]
