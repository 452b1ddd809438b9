"""The files that a graph names for its weights. They must lie in its own folder."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from distinfer.errors import Refused

_AT = ("model",)
# Fetches files of the model from the Hub, by their names beside the graph.
Download = Callable[[list[str]], object]


def refuse_pointer(start: bytes, origin: Path | str) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise Refused(f"{origin} is a Git LFS pointer; run 'git lfs pull'", _AT)


def weight_files(graph: Path, names: Iterable[str], download: Download | None) -> dict[str, Path]:
    files = {name: graph.parent / name for name in names}
    for name in files:
        if os.path.isabs(name) or ".." in name.split("/") or "\0" in name:
            raise Refused(f"the weight file {name!r} lies outside the model's folder", _AT)
    if files and download:
        download(list(files))
    for file in files.values():
        if not os.path.isfile(file):
            raise Refused(f"the model's weight file {file} is missing", _AT)
        # The Hub's cache links both the graph and its weights to files in one other folder.
        real = file.resolve()
        if not real.is_relative_to(graph.parent.resolve()) and real.parent != graph.resolve().parent:
            raise Refused(f"the weight file {file} is a link that leads outside the model's folder", _AT)
    return files
