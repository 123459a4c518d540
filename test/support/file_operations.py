"""Count what a block of code asks of the file system."""

import builtins
import io
import os
from contextlib import ExitStack, contextmanager
from unittest import mock


@contextmanager
def file_operations(under):
    """The opens, stats and listings of paths in the folder `under`."""
    seen = []

    def counted(real):
        def call(path=".", *arguments, **options):
            if isinstance(path, (str, os.PathLike)) and os.fspath(path).startswith(str(under)):
                seen.append((real.__name__, os.fspath(path)))
            return real(path, *arguments, **options)

        return call

    functions = [(module, "open") for module in (builtins, io, os)]
    functions += [(os, name) for name in ("stat", "lstat", "scandir", "listdir")]
    with ExitStack() as stack:
        for module, name in functions:
            stack.enter_context(mock.patch.object(module, name, counted(getattr(module, name))))
        yield seen
