"""What concurrent.futures lacks."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


def _settle(future: Future[Any], work: Callable[[], Any], on_error: Callable[[BaseException], BaseException]) -> None:
    try:
        result = work()
    except BaseException as error:
        with suppress(InvalidStateError):  # it was given up on
            future.set_exception(on_error(error))
    else:
        with suppress(InvalidStateError):
            future.set_result(result)


def _unchanged(value: Any) -> Any:
    return value


def in_thread(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """The thread does not hold up the end of the process, so Ctrl-C need not wait for an engine's build."""
    future: Future[Any] = Future()
    threading.Thread(target=_settle, args=(future, lambda: function(*arguments), _unchanged), daemon=True).start()
    return future


class Threads:
    """Takes work in order. Unlike ThreadPoolExecutor's threads, one that is stuck does not keep the process alive."""

    def __init__(self, count: int, name: str) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=self._work, name=name, daemon=True) for _ in range(count)]
        self._closing, self._closed = threading.Lock(), False
        for thread in self._threads:
            thread.start()

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._closing:
            if self._closed:
                raise CancelledError
            self._tasks.put((future, partial(function, *arguments)))
        return future

    def _work(self) -> None:
        while task := self._tasks.get():
            if self._closed:
                task[0].set_exception(CancelledError())
            else:
                _settle(*task, _unchanged)
            del task  # which may hold a window of rows

    def close(self) -> None:
        """Cancels the work that has not begun."""
        with self._closing:
            self._closed = True
        for _ in self._threads:
            self._tasks.put(None)

    def join(self) -> None:
        for thread in self._threads:
            thread.join()


class OpenCalls:
    """The calls that a worker has yet to answer. Whoever waits for one must hear when the worker is lost."""

    def __init__(self) -> None:
        self._futures: set[Future[Any]] = set()
        self._loss: BaseException | None = None

    def add(self, future: Future[T]) -> Future[T]:
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        if self._loss:
            self.fail(self._loss)
        return future

    def fail(self, loss: BaseException) -> None:
        """Also those that are added later."""
        self._loss = loss
        for future in self._futures.copy():
            with suppress(InvalidStateError):
                future.set_exception(loss)


def gathered(sources: Sequence[Future[Any]]) -> Future[list[Any]]:
    """Fails as soon as one does, since the others may be waiting for it."""
    future: Future[list[Any]] = Future()

    def on_done(done: Future[Any]) -> None:
        if done.exception():
            _settle(future, done.result, _unchanged)
        elif all(source.done() for source in sources):
            _settle(future, lambda: [source.result() for source in sources], _unchanged)

    for source in sources:
        source.add_done_callback(on_done)
    return future


def mapped(
    source: Future[Any],
    on_result: Callable[[Any], Any] = _unchanged,
    on_error: Callable[[BaseException], BaseException] = _unchanged,
) -> Future[Any]:
    future: Future[Any] = Future()
    source.add_done_callback(lambda _: _settle(future, lambda: on_result(source.result()), on_error))
    return future
