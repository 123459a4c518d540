"""An error that leaves the weights good waits until the run has saved them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from torchtrain.errors import TorchtrainError
from torchtrain.runtime.peers import Peers

T = TypeVar("T")


class Failure:
    """This rank's first such error. True once there is one."""

    def __init__(self) -> None:
        self.error: Exception | None = None

    def __bool__(self) -> bool:
        return self.error is not None

    @contextmanager
    def put_off(self, *kinds: type[Exception]) -> Iterator[None]:
        """An explained error, or one of `kinds`, ends only the block."""
        kinds += (TorchtrainError, OSError)
        try:
            yield
        except kinds as error:
            self.error = self.error or error

    def until(self, items: Iterator[T], *last: T) -> Iterator[T]:
        """The items that come before any error, and after an error `last`."""
        with self.put_off():
            yield from items
            return
        yield from last

    def raise_on_all(self, peers: Peers) -> None:
        with peers.together("go on", patient=True):
            if self.error:
                raise self.error
