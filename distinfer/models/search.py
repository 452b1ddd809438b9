"""Finds a model's graph on a disk or on the Hub, without reading it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from distinfer.errors import KeyPath, Refused, listing, suggest
from distinfer.job.model import Model
from distinfer.models.folder import SIDE_FILES, ModelFolder
from distinfer.models.hugging_face.checkpoint import checkpoint_among, is_checkpoint
from distinfer.models.hugging_face.export import export
from distinfer.models.paddle.layouts import program_meant_by, programs_among
from distinfer.models.weight_files import Download

if TYPE_CHECKING:
    from distinfer.models.hub import Repository

_AT = ("model",)
_USUAL_NAMES = ("model.onnx", "onnx/model.onnx")


@dataclass(frozen=True)
class Found:
    graphs: list[Path]  # one, or one for each ready-made rank
    folders: list[Path]  # in which to look for a tokenizer and the like
    download: Download | None = None
    revision: str | None = None
    origin: str | None = None  # the digest of the checkpoint, for an export


def find_graphs(model: Model, revision: str | None = None) -> Found:
    """A checkpoint is exported."""
    if not model.file and len(ranks := _rank_folders(Path(model.path))) > 1:
        return Found([_on_disk(folder, None)[1] for folder in ranks], [Path(model.path)])
    repository = _repository(model.path, revision, _AT)
    root, graph = _download(repository, model.file) if repository else _on_disk(Path(model.path), model.file)
    inner, revision = PurePosixPath(graph.relative_to(root)).parent, repository.revision if repository else None
    download = (lambda names: repository.download([str(inner / name) for name in names])) if repository else None
    if not is_checkpoint(graph):
        return Found([graph], [graph.parent, root], download, revision)
    exported = export(graph, download)
    return Found([exported.graph], [exported.graph.parent, graph.parent, root], None, revision, exported.origin)


def _rank_folders(folder: Path) -> list[Path]:
    found = {
        int(path.name[5:]): path for path in folder.glob("rank_*") if re.fullmatch(r"rank_(0|[1-9]\d*)", path.name)
    }
    if absent := set(range(len(found))) - found.keys():
        raise Refused(f"{folder} has rank_{max(found)} but no rank_{min(absent)}", _AT)
    return [found[rank] for rank in range(len(found))]


def find_tokenizer(location: str, at: KeyPath) -> tuple[Path | None, ModelFolder]:
    """A tokenizer that the job names: its file, a folder or a Hub repository."""
    repository = _repository(location, None, at)
    path = repository.download(SIDE_FILES) if repository else Path(location)
    folder = ModelFolder([path.parent if path.is_file() else path])
    return path if path.is_file() else folder.find("tokenizer.json"), folder


def _repository(location: str, revision: str | None, at: KeyPath) -> Repository | None:
    if not location.startswith("hf://"):
        return None
    from distinfer.models.hub import Repository

    return Repository(location, revision, at)


def _download(repository: Repository, file: str | None) -> tuple[Path, Path]:
    wanted = [file] if file else _USUAL_NAMES
    root = repository.download([*SIDE_FILES, *wanted])
    name = next((name for name in wanted if (root / name).is_file()), None)
    if name is None:
        name = _choose(repository.file_names(), file)
        repository.download([name])
    return root, root / name


def _on_disk(path: Path, file: str | None) -> tuple[Path, Path]:
    if path.is_dir():
        names = [found.relative_to(path).as_posix() for pattern in ("*", "*/*") for found in sorted(path.glob(pattern))]
        return path, path / (file if file and (path / file).is_file() else _choose(names, file))
    if not (path := program_meant_by(path)).exists():
        near = [found.name for pattern in ("*.onnx", "*.pdmodel") for found in path.parent.glob(pattern)]
        hint = suggest(path.name, near) if near else "a model on the Hub is written hf://owner/name"
        raise Refused(f"{path} does not exist; {hint}", _AT)
    if file:
        raise Refused("'file' chooses inside a folder or repository, but 'path' is a file", (*_AT, "file"))
    _checkpoint([path.name])
    return (path.parent.parent if path.parent.name == "onnx" else path.parent), path


def _choose(names: list[str], file: str | None) -> str:
    onnx_files, paddle_programs = [name for name in names if name.endswith(".onnx")], programs_among(names)
    if file:
        raise Refused(f"the model has no file '{file}'; {suggest(file, onnx_files + paddle_programs)}", (*_AT, "file"))
    if any(name.startswith("rank_1/") for name in names):
        raise Refused("rank_N/ programs are read from a folder; download the repository and name that", _AT)
    if usual := [name for name in _USUAL_NAMES if name in onnx_files]:
        return usual[0]
    if len(graphs := onnx_files or paddle_programs) > 1:
        kind = "ONNX files" if onnx_files else "Paddle programs"
        raise Refused(f"the model has several {kind}; set model.file to one of {listing(graphs)}", _AT)
    if not (found := graphs[0] if graphs else _checkpoint(names)):
        raise Refused("the model holds no .onnx file, no Paddle program and no model.safetensors", _AT)
    return found


def _checkpoint(names: list[str]) -> str | None:
    """The weights that can be exported. Others that come without a graph are refused."""
    if any(name.endswith((".pdparams", ".pdiparams")) for name in names):
        raise Refused("the model has Paddle weights but no program; export it with paddle.jit.save", _AT)
    return checkpoint_among(names)
