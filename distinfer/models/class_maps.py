"""The ZipMaps of a scikit-learn classifier, which pair each score with its class."""

from dataclasses import dataclass
from pathlib import Path

from distinfer.models.locate import LocatedModel
from distinfer.program.topology import Topology


@dataclass(frozen=True)
class ClassMap:
    scores: str  # the tensor that goes in
    classes: tuple[str, ...]


def class_maps(model: LocatedModel) -> dict[str, ClassMap]:
    """By the name of each map. Only a model that has one is read again."""
    if "ZipMap" not in model.signature.operators or model.topology:
        return {}
    from distinfer.models.loading import load_programs
    from distinfer.program.graph import name_of

    program, _ = load_programs({name: Path(path) for name, path in model.files.paths.items()}, Topology.grid(1, 1))
    found: dict[str, ClassMap] = {}
    for node in program.graph:
        if node.op_type not in ("ZipMap", "Identity") or (source := node.inputs[0]) is None:
            continue
        if node.op_type == "ZipMap":
            classes = [label for attribute in node.attributes.values() for label in attribute.value]
            found[name_of(node.outputs[0])] = ClassMap(name_of(source), tuple(map(str, classes)))
        elif source.name in found:
            found[name_of(node.outputs[0])] = found[source.name]
    return found
