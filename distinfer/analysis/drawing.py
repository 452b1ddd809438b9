"""A program in Graphviz's language."""

import onnx_ir as ir

from distinfer.program.graph import Program, reads, spec_of


def to_dot(program: Program) -> str:
    """Weights are listed inside the nodes that read them."""
    graph, lines = program.graph, ["digraph program {", "node [shape=box]"]
    makers: dict[ir.Value, str] = {}

    def add(identity: str, label: list[str], given: list[ir.Value], style: str = "") -> None:
        lines.append(f"{identity} [label={_quoted(label)}{style}]")
        for value in (value for value in given if value in makers):
            lines.append(f"{makers[value]} -> {identity} [label={_quoted([str(value.name), str(spec_of(value))])}]")

    for number, value in enumerate(graph.inputs):
        makers[value] = f"in{number}"
        add(makers[value], [str(value.name)], [], ", shape=ellipse")
    for number, node in enumerate(graph):
        weights = [str(spec_of(value)) for value in reads(node) if value.is_initializer()]
        add(f"node{number}", [node.op_type, *weights], reads(node))
        makers |= dict.fromkeys(node.outputs, f"node{number}")
    for number, value in enumerate(graph.outputs):
        add(f"out{number}", [str(value.name)], [value], ", shape=ellipse")
    return "\n".join([*lines, "}", ""])


def _quoted(lines: list[str]) -> str:
    return '"' + "\\n".join(line.replace("\\", "\\\\").replace('"', '\\"') for line in lines) + '"'
