"""Opens many small files side by side. pyarrow lets other threads run while it reads and parses."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from distinfer.backends.devices import count_cores

T = TypeVar("T")
R = TypeVar("R")
_MOST_THREADS = 8


def ahead(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Results in order, with a bounded number made in advance."""
    threads, pending = min(count_cores(), _MOST_THREADS), deque[Future[R]]()
    with ThreadPoolExecutor(threads, "read") as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
