"""Works on many files or blocks side by side. pyarrow lets other threads run while it reads and parses."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

from distinfer.backends.devices import count_cores

T = TypeVar("T")
R = TypeVar("R")
_MOST_THREADS = 8
_REQUESTS_AT_ONCE = 24


def ahead(work: Callable[[T], R], items: Iterable[T], remote: bool = False) -> Iterator[R]:
    """Results in order, with a bounded number made in advance. `remote` work mostly waits, so more of it runs."""
    rest = iter(items)
    if len(first := list(islice(rest, 2))) < 2:
        yield from map(work, first)
        return
    threads, pending = _REQUESTS_AT_ONCE if remote else min(count_cores(), _MOST_THREADS), deque[Future[R]]()
    pool = ThreadPoolExecutor(threads, "read")
    try:
        for item in chain(first, rest):
            pending.append(pool.submit(work, item))
            if len(pending) > threads + _MOST_THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # Without waiting: the collector may close this generator in one of the pool's own threads.
        pool.shutdown(wait=False, cancel_futures=True)
