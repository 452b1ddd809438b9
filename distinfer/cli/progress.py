"""Shows a job's progress: a bar on a terminal, and a plain line now and then anywhere else."""

import time
from typing import Any, Self, TextIO

from distinfer.api.events import Observer

_LINE_SECONDS = 10.0
_FIGURES = "{percentage:3.0f}% {bar} {n:,}/{total:,} rows, {rate_noinv_fmt}, {remaining} left"
_CLEAR_LINE = "\r\x1b[K"


class Progress(Observer):
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._is_terminal = stream, stream.isatty()
        self._bar: Any = None
        self._start: tuple[float, int] | None = None
        self._last_line = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._is_terminal:
            self._stream.write(_CLEAR_LINE)

    def status(self, text: str) -> None:
        if self._is_terminal and self._bar is None:
            print(f"{_CLEAR_LINE}{text} ...", end="", file=self._stream, flush=True)

    def note(self, text: str) -> None:
        print(f"{_CLEAR_LINE if self._is_terminal else ''}note: {text}", file=self._stream, flush=True)

    def progress(self, done: int, total: int) -> None:
        now = time.monotonic()
        if self._start is None:
            self._start, self._last_line = (now, done), now
        if not self._is_terminal and now - self._last_line < _LINE_SECONDS:
            return
        from tqdm import tqdm

        if not self._is_terminal:
            self._last_line, (began, initial) = now, self._start
            figures = _FIGURES.replace(" {bar}", ",")
            print(
                tqdm.format_meter(done, total, now - began, unit=" rows", bar_format=figures, initial=initial),
                file=self._stream,
                flush=True,
            )
            return
        if self._bar is None:
            self._stream.write(_CLEAR_LINE)
            self._bar = tqdm(
                total=total,
                initial=done,
                unit=" rows",
                bar_format=_FIGURES,
                file=self._stream,
                smoothing=0,
                dynamic_ncols=True,
            )
        self._bar.update(done - self._bar.n)
