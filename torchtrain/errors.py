"""Errors that are shown as one message, with no traceback."""

import importlib
from types import ModuleType


class TorchtrainError(Exception):
    """A run cannot go on, for a reason that its message gives in full."""

    exit_status = 1


class UserError(TorchtrainError, ValueError):
    """A mistake in a config, flag or input file. The message names the place, the values and the mend."""

    exit_status = 2


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f'Run pip install ".[{extra}]" in the torchtrain checkout, with this Python\'s pip.'
        ) from error
