"""From a model's files to its program."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from distinfer.errors import Refused
from distinfer.job.model import Model
from distinfer.models.formats import holds_program, read_again, read_bytes, read_file, require_inputs
from distinfer.models.options import stored_options
from distinfer.models.ranks import RankPrograms
from distinfer.models.search import Found, find_graphs
from distinfer.program.graph import Program
from distinfer.program.rings import read_rings
from distinfer.program.topology import Topology

_AT = ("model",)
_RING_FILE = "rings.csv"


@dataclass(frozen=True)
class Loaded:
    program: Program
    files: dict[str, Path]  # by the names that they have in a copy
    topology: Topology | None = None  # of ready-made ranks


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
    return load(model, find_graphs(model), None, by_rows=False).program


def load(model: Model, found: Found, ring_file: str | None, by_rows: bool) -> Loaded:
    if len(found.graphs) > 1:
        loaded = _ready_made(model, found.graphs, ring_file, by_rows)
    else:
        loaded = Loaded(*read_file(found.graphs[0], model, by_rows, found.download))
    require_inputs(model, loaded.program)
    return loaded


def _ready_made(model: Model, graphs: list[Path], ring_file: str | None, by_rows: bool) -> Loaded:
    root = Path(model.path)
    if not (ring_path := Path(ring_file or root / _RING_FILE)).is_file() and not ring_file:
        raise Refused(f"{root} has no {_RING_FILE}; name the ranks' ring file with 'parallel.rings'", _AT)
    if model.params:
        raise Refused("each rank has parameters of its own, beside its program", (*_AT, "params"))
    rings, read = read_rings(ring_path, len(graphs)), [read_file(graph, model, by_rows) for graph in graphs]
    ranks = RankPrograms([program for program, _ in read], rings)
    files = {f"rank_{rank}/{name}": path for rank, (_, own) in enumerate(read) for name, path in own.items()}
    return Loaded(ranks.whole, {**files, _RING_FILE: ring_path}, ranks.topology)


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
