"""Reading the coming steps' sequences at once, which hides the time that a bucket takes to answer."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

THREADS = 16
READS_AHEAD = 64  # or one step's, if that is more. Each holds one sequence, so this bounds the memory

Item = TypeVar("Item")
Result = TypeVar("Result")


def fetch_ahead(
    read: Callable[[Item], Result], steps: Iterable[Sequence[Item]], *, is_remote: bool
) -> Generator[list[Result], None, None]:
    """For each step, what `read` gives for its items. An error is raised only at the step that needs that item."""
    if not is_remote:
        yield from (list(map(read, items)) for items in steps)
        return
    pool, coming = ThreadPoolExecutor(THREADS, "fetch"), deque[list[Future[Result]]]()
    try:
        for items in steps:
            coming.append([pool.submit(read, item) for item in items])
            # A rank beyond the batch has steps with no items.
            while len(coming) > 1 and sum(len(step) or 1 for step in coming) - len(coming[0]) >= READS_AHEAD:
                yield [future.result() for future in coming.popleft()]
        while coming:
            yield [future.result() for future in coming.popleft()]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
