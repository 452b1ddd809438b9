"""YAML text to plain values, with the line of each key, and back."""

import re
from typing import Any, ClassVar

import yaml

from distinfer.errors import KeyPath

_MOST_VALUES = 100_000  # aliases can make a short file expand without end
_MOST_DEPTH = 32
_SLIPS = {
    r" *\t": "a tab indents this line; use spaces",
    r"[\w -]*:?\xa0": "this line has a no-break space, as copied from a web page; type a plain one",
    r"```": "remove the ``` lines around the job",
    r"[ -]*\w+:[^\s/]": "a space must follow the colon",
    r'[^#]*"[A-Za-z]:\\': "a backslash in double quotes starts an escape; use single quotes",
}


class _Loader(yaml.SafeLoader):
    """Reads as text all that is not plainly a number, so `no`, `007` and `2024-01-02` can name columns."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*(_[0-9]{3})*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)|\.nan",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"({_pattern})\Z"), None)


def parse(text: str | bytes) -> tuple[Any, dict[KeyPath, int]]:
    """Raises `yaml.YAMLError` for malformed text and for a key that stands twice."""
    loader = _Loader(text)
    lines: dict[KeyPath, int] = {}
    try:
        root = loader.get_single_node()
    except RecursionError:
        raise yaml.YAMLError(f"nested more than {_MOST_DEPTH} deep") from None
    if root is None:
        return None, lines
    _record_lines(root, (), lines)
    return loader.construct_document(root), lines


def cause_of(error: yaml.MarkedYAMLError, text: bytes) -> tuple[int | None, str]:
    """The line and the cause. The parser notices some usual slips only later, or in words of its own."""
    if error.problem_mark is None:
        return None, str(error.problem)
    number = error.problem_mark.line + 1
    lines = text.decode(errors="replace").split("\n")
    for near in range(min(number, len(lines)), max(number - 2, 0), -1):
        for pattern, cause in _SLIPS.items():
            if re.match(pattern, lines[near - 1]):
                return near, cause
    return number, str(error.problem)


def dump(values: Any) -> str:
    """Text that `parse` reads back as the same values: all strings are quoted."""

    class Dumper(yaml.SafeDumper):
        pass

    Dumper.add_representer(str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"'))
    return yaml.dump(values, Dumper=Dumper, sort_keys=False)


def _record_lines(node: yaml.Node, path: KeyPath, lines: dict[KeyPath, int]) -> None:
    if len(path) > _MOST_DEPTH or len(lines) > _MOST_VALUES:
        limit = f"nested more than {_MOST_DEPTH} deep, or more than {_MOST_VALUES:,} values"
        raise yaml.MarkedYAMLError(problem=limit, problem_mark=node.start_mark)
    children: list[tuple[str | int, yaml.Node, yaml.Node]] = []
    if isinstance(node, yaml.MappingNode):
        children = [(str(key.value), key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]
    for name, start, child in children:
        if (*path, name) in lines:
            raise yaml.MarkedYAMLError(problem=f"the key '{name}' stands twice", problem_mark=start.start_mark)
        lines[*path, name] = start.start_mark.line + 1
        _record_lines(child, (*path, name), lines)
