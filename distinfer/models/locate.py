"""From the job's `model` key to a program and the files that define it."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from distinfer.cache import FileSet
from distinfer.errors import KeyPath, Refused, listing, suggest
from distinfer.job.model import Model
from distinfer.models.folder import SIDE_FILES, ModelFolder
from distinfer.models.formats import (
    holds_program,
    option_files,
    read_again,
    read_bytes,
    read_file,
    require_inputs,
    stored_options,
)
from distinfer.models.hugging_face.checkpoint import checkpoint_among, is_checkpoint
from distinfer.models.hugging_face.export import export
from distinfer.models.paddle.layouts import program_meant_by, programs_among
from distinfer.models.ranks import RankPrograms, rank_folders
from distinfer.program.graph import Program, signature_of
from distinfer.program.rings import read_rings
from distinfer.program.signature import Signature
from distinfer.program.topology import Topology

if TYPE_CHECKING:
    from distinfer.models.hub import Repository

_AT = ("model",)
_USUAL_NAMES = ("model.onnx", "onnx/model.onnx")
_RING_FILE = "rings.csv"


@dataclass(frozen=True)
class LocatedModel:
    files: FileSet
    signature: Signature
    folder: ModelFolder
    revision: str | None  # the commit, for a model from the Hub
    topology: Topology | None = None  # of ready-made ranks


@dataclass(frozen=True)
class _Loaded:
    program: Program
    files: dict[str, Path]  # by the names that they have in a copy
    folders: list[Path]  # in which to look for a tokenizer and the like
    revision: str | None = None
    topology: Topology | None = None
    origin: str | None = None  # the digest of the checkpoint, for an export


def load_program(source: str | os.PathLike[str] | bytes, params: bytes | None = None, **options: Any) -> Program:
    """One plain program, from whatever the job's `model` may name, or from bytes. `options` are that key's.

    `params` are the bytes of a Paddle program's combined parameters. Ready-made ranks are joined into one program.
    A tensor with LoD is packed, and has its offsets in `<name>.lod`.
    """
    in_memory = isinstance(source, bytes | bytearray | memoryview)
    named = {} if params is None or in_memory else {"params": params}
    try:
        model = Model.model_validate({"path": "." if in_memory else source, **named, **options})
    except ValidationError as error:
        first = error.errors()[0]
        raise Refused(first["msg"], (*_AT, *first["loc"])) from None
    if isinstance(source, bytes | bytearray | memoryview):
        return read_bytes(bytes(source), params, model)
    return _load(model, None, None, by_rows=False).program


def locate_model(model: Model, ring_file: str | None, revision: str | None = None) -> LocatedModel:
    """`revision` is the commit that an earlier run of this job used."""
    loaded = _load(model, ring_file, revision, by_rows=True)
    signature = signature_of(loaded.program)
    if loaded.topology:  # a tensor inside one rank may be only its share of the whole
        ends = {name: signature.tensors[name] for name in (*signature.inputs, *signature.outputs)}
        signature = replace(signature, tensors=ends)
    files = FileSet.of(loaded.files | option_files(model))
    return LocatedModel(files, signature, ModelFolder(loaded.folders, loaded.origin), loaded.revision, loaded.topology)


def _load(model: Model, ring_file: str | None, revision: str | None, by_rows: bool) -> _Loaded:
    if not model.file and len(folders := rank_folders(Path(model.path))) > 1:
        loaded = _ready_made(model, folders, ring_file, by_rows)
    else:
        repository = _repository(model.path, revision, _AT)
        root, graph = _download(repository, model.file) if repository else _on_disk(Path(model.path), model.file)
        inner = PurePosixPath(graph.relative_to(root)).parent
        download = (lambda names: repository.download([str(inner / name) for name in names])) if repository else None
        folders, origin = [graph.parent, root], None
        if is_checkpoint(graph):
            exported = export(graph, download)
            graph, origin, folders, download = exported.graph, exported.origin, [exported.graph.parent, *folders], None
        program, files = read_file(graph, model, by_rows, download)
        loaded = _Loaded(program, files, folders, repository.revision if repository else None, origin=origin)
    require_inputs(model, loaded.program)
    return loaded


def _ready_made(model: Model, folders: list[Path], ring_file: str | None, by_rows: bool) -> _Loaded:
    root, graphs = Path(model.path), [_on_disk(folder, None)[1] for folder in folders]
    if not (ring_path := Path(ring_file or root / _RING_FILE)).is_file() and not ring_file:
        raise Refused(f"{root} has no {_RING_FILE}; name the ranks' ring file with 'parallel.rings'", _AT)
    if model.params:
        raise Refused("each rank has parameters of its own, beside its program", (*_AT, "params"))
    rings, read = read_rings(ring_path, len(folders)), [read_file(graph, model, by_rows) for graph in graphs]
    ranks = RankPrograms([program for program, _ in read], rings)
    files = {f"rank_{rank}/{name}": path for rank, (_, own) in enumerate(read) for name, path in own.items()}
    return _Loaded(ranks.whole, {**files, _RING_FILE: ring_path}, [root], topology=ranks.topology)


def load_programs(files: dict[str, Path], topology: Topology) -> tuple[Program, list[Program]]:
    """From the files of a located model: the model as one plain program, and the programs to analyse."""
    options = stored_options(files)
    if holds_program(files):
        return (program := read_again(files, options)), [program]
    shares = (
        {name.removeprefix(folder): path for name, path in files.items() if name.startswith(folder)}
        for folder in map("rank_{}/".format, range(topology.ranks))
    )
    ranks = RankPrograms([read_again(share, options) for share in shares], topology.rings)
    return ranks.whole, ranks.programs


def locate_tokenizer(location: str, at: KeyPath) -> tuple[Path | None, ModelFolder]:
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
