"""What concurrent.futures lacks."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any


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
