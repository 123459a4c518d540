"""Runs a chat template as `transformers` does, within limits, and tells which output each message gave.

A template is a program from someone else's model folder. Jinja's sandbox keeps it from Python, but not from looping
for ever or filling the memory.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from datetime import date
from functools import wraps
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from torchtrain.datasets.readers.faults import MAX_RECORD_CHARS, OTHER_TEMPLATE, BadRecord
from torchtrain.errors import UserError

# Both are for one conversation. A real template takes about a millisecond.
MAX_SECONDS = 5.0
MAX_OUTPUT_CHARS = 2 * MAX_RECORD_CHARS

_LOOK_SECONDS = 0.02
_MAX_INTEGER_BITS = 1 << 12
# Methods and filters whose integer argument is the size of their result.
_SIZED = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice"}

Span = tuple[int, int]


class Rendered(NamedTuple):
    text: str
    spans: dict[int, Span]  # for a message's index, what the template's loop wrote while it was there


class Template:
    def __init__(self, source: str) -> None:
        environment = _Environment()
        # The generation tag marks responses for `transformers`. They are found without it here.
        source = re.sub(r"(\{%[-+]?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if true"), source)
        try:
            tree = _Instrument().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise UserError(f"the chat template is broken{line}: {error}. {OTHER_TEMPLATE}.") from None

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], *, prompt: bool) -> Rendered:
        """Raises BadRecord where the template refuses the messages, and UserError where it passes a limit."""
        given = {"tools": None, "documents": None, **variables, "messages": messages, "add_generation_prompt": prompt}
        chunks = []
        reset = _RUN.set(run := _Run(messages))
        try:
            for chunk in self._template.generate(given):
                chunks.append(chunk)
                run.length += len(chunk)
                _check_size(run.length)
        except _OverLimit as error:
            raise UserError(f"the chat template {error} on one conversation. {OTHER_TEMPLATE}.") from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRecord(f"the chat template fails ({str(error)[:500]})") from None
        finally:
            _RUN.reset(reset)
        return Rendered("".join(chunks), run.spans())


class _OverLimit(Exception):
    pass


class _Run:
    """The progress of one rendering."""

    def __init__(self, messages: Sequence[Mapping[str, Any]]) -> None:
        self.length = 0
        self._indices = {id(message): i for i, message in enumerate(messages)}
        self._responses = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        self._open: dict[int, tuple[int | None, int]] = {}  # for each loop, its message and where its output starts
        self._written: list[tuple[int, Span]] = []
        self._copies: dict[int, list[Span]] = {}  # for each loop, what it wrote for responses that the template rebuilt
        self._next_look = time.monotonic() + _LOOK_SECONDS
        self._deadline: float | None = None

    def check_time(self) -> None:
        """The limit is on processor time, so that a busy machine refuses nothing. That clock is slow to read."""
        if (now := time.monotonic()) > self._next_look:
            self._next_look = now + _LOOK_SECONDS
            self._deadline = self._deadline or time.thread_time() + MAX_SECONDS
            if time.thread_time() > self._deadline:
                raise _OverLimit(f"runs for more than {MAX_SECONDS:g} seconds")

    def reach(self, loop: int, item: Any) -> None:
        """A loop goes on to `item`, or with None has ended."""
        self.check_time()
        if loop in self._open:
            index, start = self._open.pop(loop)
            if index is None:
                self._copies.setdefault(loop, []).append((start, self.length))
            elif start < self.length:
                self._written.append((index, (start, self.length)))
        if id(item) in self._indices or (isinstance(item, dict) and item.get("role") == "assistant"):
            self._open[loop] = self._indices.get(id(item)), self.length

    def spans(self) -> dict[int, Span]:
        """Of the loops that pass over a message, the one that writes the most counts."""
        written = list(self._written)
        for copies in self._copies.values():
            if len(copies) == len(self._responses):
                written += (pair for pair in zip(self._responses, copies, strict=True) if pair[1][0] < pair[1][1])
        return dict(sorted(written, key=lambda pair: pair[1][1] - pair[1][0]))


_RUN: ContextVar[_Run] = ContextVar("run")


class _Instrument(NodeTransformer):
    """Makes each loop report its items, and each `~` its size. Nothing is added to the output."""

    def __init__(self) -> None:
        self._loops = 0

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        self.generic_visit(node)
        self._loops += 1
        item = nodes.Name(node.target.name, "load") if isinstance(node.target, nodes.Name) else nodes.Const(None)
        node.body.insert(0, self._report(item, node.lineno))
        return [node, self._report(nodes.Const(None), node.lineno)]

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "_checked", [], [], None, None).set_lineno(node.lineno)

    def _report(self, item: nodes.Expr, line: int) -> nodes.Node:
        return nodes.ExprStmt(nodes.Filter(item, "_reach", [nodes.Const(self._loops)], [], None, None)).set_lineno(line)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**"))

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.filters["tojson"] = _to_json
        self.filters = {name: _limited(name, function) for name, function in self.filters.items()}
        # Taking the context keeps Jinja from evaluating a call once, at compile time.
        self.filters["_reach"] = jinja2.pass_context(lambda _, item, loop: _RUN.get().reach(loop, item))
        self.filters["_checked"] = _checked
        # Today's date would give other tokens tomorrow. This is the one that Llama 3's templates fall back on.
        self.globals.update(raise_exception=_raise_exception, strftime_now=date(2024, 7, 26).strftime)
        del self.globals["lipsum"]  # random text, of any length

    @staticmethod
    def concat(chunks: Iterable[str]) -> str:
        """Joins what a macro or a block wrote."""
        _check_size(sum(map(len, listed := list(chunks))))
        return "".join(listed)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _RUN.get().check_time()
        _check_arguments(getattr(function, "__name__", ""), (getattr(function, "__self__", None), *args))
        return _checked(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator != "+" and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise _OverLimit(f"makes a number of more than {_MAX_INTEGER_BITS:,} bits")
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            _check_size(_size(right) * left if isinstance(left, int) else _size(left) * right)
        return _checked(self.binop_table[operator](left, right))


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        _check_arguments(name, args[hasattr(function, "jinja_pass_arg") :])
        return _checked(function(*args, **kwargs))

    return limited


def _check_arguments(name: str, args: Sequence[Any]) -> None:
    """Refuses a call that would pass the limit in one step. `args` begins with the value that is worked on."""
    if name in _SIZED:
        _check_size(max((arg for arg in args[1:] if isinstance(arg, int)), default=0))
    elif name == "replace" and len(args) > 2 and all(isinstance(arg, str) for arg in args[:3]):
        _check_size(args[0].count(args[1]) * len(args[2]))


def _size(value: Any) -> int:
    return len(value) if isinstance(value, str) else 8 * len(value) if isinstance(value, list | tuple) else 0


def _checked(value: Any) -> Any:
    _check_size(_size(value))
    return value


def _check_size(size: int) -> None:
    if size > MAX_OUTPUT_CHARS:
        raise _OverLimit(f"makes more than {MAX_OUTPUT_CHARS:,} characters")


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
