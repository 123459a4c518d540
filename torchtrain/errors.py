"""Errors that are shown as one message, with no traceback."""

import importlib
import re
from types import ModuleType

from torchtrain.addresses import masked_text


class TorchtrainError(Exception):
    """A run cannot go on, for a reason that its message gives in full."""

    exit_status = 1

    def __str__(self) -> str:
        return printable(masked_text(super().__str__()))


class UserError(TorchtrainError, ValueError):
    """A mistake in a config, flag or input file. The message names the place, the values and the fix."""

    exit_status = 2


class NeedsScript(UserError):
    """A checkpoint holds a model that only its user's script can build."""


class NotNative(UserError):
    """A config.json describes a model that our decoder would compute otherwise."""


class Diverged(TorchtrainError):
    """The gradients or the weights are no longer finite."""


def printable(text: str) -> str:
    """With control characters spelt out, so that a file's name or content cannot command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f'Run pip install ".[{extra}]" in the torchtrain checkout, with this Python\'s pip.'
        ) from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".!") or type(error).__name__
