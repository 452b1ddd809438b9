"""From the job's `model` key to the files that define it, and its signature."""

import os
from dataclasses import dataclass, replace
from functools import partial

import distinfer
from distinfer.cache import Cache, FileSet, digest, file_digest
from distinfer.job.model import Model
from distinfer.memo import remembered
from distinfer.models.folder import ModelFolder
from distinfer.models.options import option_files
from distinfer.models.paddle.layouts import combined_names
from distinfer.models.search import Found, find_graphs
from distinfer.program.signature import Signature
from distinfer.program.topology import Topology


@dataclass(frozen=True)
class LocatedModel:
    files: FileSet
    signature: Signature
    folder: ModelFolder
    revision: str | None  # the commit, for a model from the Hub
    topology: Topology | None = None  # of ready-made ranks


@dataclass(frozen=True)
class _Outline:
    files: FileSet
    signature: Signature
    topology: Topology | None


def locate_model(model: Model, ring_file: str | None, revision: str | None = None) -> LocatedModel:
    """`revision` is the commit that an earlier run of this job used. Files that are known are hashed, not parsed."""
    found = find_graphs(model, revision)
    # A Paddle program takes the first of these that there is.
    beside = [(graph.parent / name).exists() for graph in found.graphs for name in combined_names(graph.name)]
    # With the content from before it is parsed, or a model that is replaced meanwhile would keep the old outline.
    contents = [file_digest(graph) for graph in found.graphs if graph.is_file() and os.access(graph, os.R_OK)]
    key = digest("outline", distinfer.__version__, repr([model, found.graphs, ring_file, beside]), contents)
    read = partial(_outline, model, found, ring_file)
    outline = remembered(Cache(), key, _Outline, read, _can_be_kept)
    folder = ModelFolder(found.folders, found.origin)
    return LocatedModel(outline.files, outline.signature, folder, found.revision, outline.topology)


def _can_be_kept(outline: _Outline) -> bool:
    """JSON holds no path that is not text."""
    return all(map(str.isprintable, outline.files.paths.values())) and outline.files.is_unchanged()


def _outline(model: Model, found: Found, ring_file: str | None) -> _Outline:
    from distinfer.models.loading import load  # the ONNX libraries take longer to import than a small job to run
    from distinfer.program.graph import signature_of

    loaded = load(model, found, ring_file, by_rows=True)
    signature = signature_of(loaded.program)
    if loaded.topology:  # a tensor inside one rank may be only its share of the whole
        ends = {name: signature.tensors[name] for name in (*signature.inputs, *signature.outputs)}
        signature = replace(signature, tensors=ends)
    return _Outline(FileSet.of(loaded.files | option_files(model)), signature, loaded.topology)
