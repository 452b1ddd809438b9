"""Two things that concurrent.futures lacks."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


def _settle(future: Future[Any], work: Callable[[], Any], on_error: Callable[[BaseException], BaseException]) -> None:
    try:
        result = work()
    except BaseException as error:
        future.set_exception(on_error(error))
    else:
        future.set_result(result)


def _unchanged(value: Any) -> Any:
    return value


def in_thread(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """The thread does not hold up the end of the process, so Ctrl-C need not wait for an engine's build."""
    future: Future[Any] = Future()
    threading.Thread(target=_settle, args=(future, lambda: function(*arguments), _unchanged), daemon=True).start()
    return future


def mapped(
    source: Future[Any],
    on_result: Callable[[Any], Any] = _unchanged,
    on_error: Callable[[BaseException], BaseException] = _unchanged,
) -> Future[Any]:
    future: Future[Any] = Future()
    source.add_done_callback(lambda _: _settle(future, lambda: on_result(source.result()), on_error))
    return future
