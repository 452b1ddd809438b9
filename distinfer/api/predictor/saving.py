"""A predictor in a folder. docs/predictor.md describes the format."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

import distinfer
from distinfer.api.predictor.building import Outcome
from distinfer.cache import Cache
from distinfer.errors import Refused, one_line
from distinfer.program.graph import Program, save
from distinfer.program.plan import GRAPH_FILE

FORMAT = 1
_INDEX, _SOURCE, _ENTRIES = "predictor.json", "source", "optimised"


class _Index(BaseModel):
    format: int
    release: str
    machine: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    settings: dict[str, Any]
    outcome: Any


@dataclass(frozen=True)
class Saved:
    index: _Index
    folder: Path

    @property
    def source(self) -> Path:
        return self.folder / _SOURCE / GRAPH_FILE

    def outcome_for(self, machine: str, cache: Cache) -> Outcome | None:
        """Puts its entries in the cache. Another release or kind of machine analyses the source again."""
        if (self.index.release, self.index.machine) != (distinfer.__version__, machine):
            return None
        try:
            outcome = _Holder.model_validate({"outcome": self.index.outcome}).outcome
        except ValidationError:
            raise _damaged(self.folder / _INDEX) from None
        stored = [entry.name for entry in (self.folder / _ENTRIES).glob("[!.]*") if entry.is_dir()]
        for key in stored:
            if cache.get(key) is None:
                with cache.scratch() as scratch:
                    shutil.copytree(self.folder / _ENTRIES / key, scratch / key).rename(cache.root / key)
        for key in (*stored, *outcome.entries):
            if cache.get(key) is None:
                raise _damaged(self.folder / _ENTRIES / key)
        return outcome


def _damaged(path: Path) -> Refused:
    return Refused(f"{path} is {'damaged' if path.exists() else 'missing'}; save the predictor again")


class _Holder(BaseModel, ser_json_inf_nan="constants"):
    outcome: Outcome


def find_saved(model: Any) -> Saved | None:
    if not isinstance(model, str | os.PathLike) or not (path := Path(model, _INDEX)).is_file():
        return None
    try:
        index = _Index.model_validate_json(path.read_bytes())
    except ValidationError:
        raise _damaged(path) from None
    if index.format != FORMAT:
        raise Refused(f"{path} has format {index.format}; upgrade distinfer to open it")
    return Saved(index, path.parent)


def save_to(
    folder: Path, program: Program, outcome: Outcome, cache: Cache, entries: Iterable[str], **facts: Any
) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Refused(f"{folder} is not an empty folder")
    plain = _Holder(outcome=outcome).model_dump(mode="json")
    index = _Index(format=FORMAT, release=distinfer.__version__, **plain, **facts)
    try:
        (folder / _SOURCE).mkdir(parents=True)
        save(program, folder / _SOURCE)
        for key in dict.fromkeys(entries):
            shutil.copytree(cache.require(key), folder / _ENTRIES / key)
        (folder / _INDEX).write_text(index.model_dump_json(indent=1), "utf-8")  # last, so that it vouches for the rest
    except OSError as error:
        raise Refused(f"cannot write {folder}: {error.strerror or one_line(error)}") from None
