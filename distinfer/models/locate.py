"""From the job's `model` key to a program and the files that define it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from distinfer.cache import FileSet
from distinfer.errors import KeyPath, Refused, listing, suggest
from distinfer.job.model import Model
from distinfer.models.folder import SIDE_FILES, ModelFolder
from distinfer.models.onnx_file import load_onnx
from distinfer.models.ranks import RankPrograms, graph_name, rank_folders
from distinfer.program.graph import Program, signature_of
from distinfer.program.plan import GRAPH_FILE
from distinfer.program.rings import read_rings
from distinfer.program.signature import Signature
from distinfer.program.topology import Topology

if TYPE_CHECKING:
    from distinfer.models.hub import Repository

_AT = ("model",)
_USUAL_NAMES = ("model.onnx", "onnx/model.onnx")
_RING_FILE = "rings.csv"
_PADDLE = ("*.pdmodel", "*.pdiparams", "__model__")


@dataclass(frozen=True)
class LocatedModel:
    files: FileSet
    signature: Signature
    folder: ModelFolder
    revision: str | None  # the commit, for a model from the Hub
    topology: Topology | None = None  # of ready-made ranks


def locate_model(model: Model, ring_file: str | None, revision: str | None = None) -> LocatedModel:
    """`revision` is the commit that an earlier run of this job used."""
    if not model.file and len(folders := rank_folders(Path(model.path))) > 1:
        return _ready_made(Path(model.path), folders, ring_file)
    repository = _repository(model.path, revision, _AT)
    if repository:
        root, graph = _download(repository, model.file)
    else:
        root, graph = _on_disk(Path(model.path), model.file)
    inner = PurePosixPath(graph.relative_to(root)).parent
    program, weights = load_onnx(
        graph, (lambda names: repository.download([str(inner / name) for name in names])) if repository else None
    )
    return LocatedModel(
        FileSet.of({**weights, GRAPH_FILE: graph}),
        signature_of(program),
        ModelFolder([graph.parent, root]),
        repository.revision if repository else None,
    )


def _ready_made(root: Path, folders: list[Path], ring_file: str | None) -> LocatedModel:
    graphs = [_on_disk(folder, None)[1] for folder in folders]
    if not (ring_path := Path(ring_file or root / _RING_FILE)).is_file() and not ring_file:
        raise Refused(f"{root} has no {_RING_FILE}; name the ranks' ring file with 'parallel.rings'", _AT)
    ranks = RankPrograms(graphs, read_rings(ring_path, len(folders)))
    signature = signature_of(ranks.whole)
    # A tensor inside one rank may be only its share of the whole.
    ends = {name: signature.tensors[name] for name in (*signature.inputs, *signature.outputs)}
    return LocatedModel(
        FileSet.of({**ranks.files, _RING_FILE: ring_path}),
        replace(signature, tensors=ends),
        ModelFolder([root]),
        None,
        ranks.topology,
    )


def load_programs(files: dict[str, Path], topology: Topology) -> tuple[Program, list[Program]]:
    """From the files of a located model: the model as one plain program, and the programs to analyse."""
    if GRAPH_FILE in files:
        program, _ = load_onnx(files[GRAPH_FILE])
        return program, [program]
    ranks = RankPrograms([files[graph_name(rank)] for rank in range(topology.ranks)], topology.rings)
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
    if not path.exists():
        near = [found.name for found in path.parent.glob("*.onnx")]
        hint = suggest(path.name, near) if near else "a model on the Hub is written hf://owner/name"
        raise Refused(f"{path} does not exist; {hint}", _AT)
    if file:
        raise Refused("'file' chooses inside a folder or repository, but 'path' is a file", (*_AT, "file"))
    _refuse_later_formats([path.name])
    return (path.parent.parent if path.parent.name == "onnx" else path.parent), path


def _choose(names: list[str], file: str | None) -> str:
    graphs = [name for name in names if name.endswith(".onnx")]
    if file:
        raise Refused(f"the model has no file '{file}'; {suggest(file, graphs)}", (*_AT, "file"))
    if any(name.startswith("rank_1/") for name in names):
        raise Refused("rank_N/ programs are read from a folder; download the repository and name that", _AT)
    if usual := [name for name in _USUAL_NAMES if name in graphs]:
        return usual[0]
    if len(graphs) > 1:
        raise Refused(f"the model has several ONNX files; set model.file to one of {listing(graphs)}", _AT)
    if not graphs:
        _refuse_later_formats(names)
        raise Refused("the model holds no .onnx file", _AT)
    return graphs[0]


def _refuse_later_formats(names: list[str]) -> None:
    if any(PurePosixPath(name).match(pattern) for name in names for pattern in _PADDLE):
        raise Refused("Paddle models are not yet supported", _AT)
    if any(name.endswith((".safetensors", "pytorch_model.bin", ".pt", ".pth")) for name in names):
        raise Refused("a model with PyTorch weights only is not yet supported; export it to ONNX first", _AT)
