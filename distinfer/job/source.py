"""Loads a job from a file or a mapping, applies overrides, and says where each key came from."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from distinfer.errors import DistinferError, KeyPath, Refused, one_line
from distinfer.job import yaml_file
from distinfer.job.address import without_credentials
from distinfer.job.schema import Job

S = TypeVar("S", bound=pydantic.BaseModel)
JobLike = str | os.PathLike[str] | Mapping[str, Any]
_SHORTHANDS = {"model": "path", "input": "path", "output": "path"}


class JobSource:
    """A validated `job`, the plain `values` that it was made from, and the `folder` where its paths start."""

    def __init__(self, given: JobLike, overrides: Sequence[str] = ()) -> None:
        self._lines: dict[KeyPath, int] = {}
        self._overridden: dict[KeyPath, str] = {}
        if isinstance(given, Mapping):
            self._name, self.folder, values = "job", Path.cwd(), copy.deepcopy(dict(given))
        else:
            self._name, self.folder = os.fspath(given), Path(os.path.abspath(given)).parent
            values = self._read()
        self.values = values
        with self.located():
            for override in overrides:
                self._override(values, override)
            try:
                self.job = Job.model_validate(values, context={"folder": self.folder})
            except pydantic.ValidationError as error:
                raise _refusal(error, values) from None

    @contextmanager
    def located(self) -> Iterator[None]:
        """Puts the file, line and key in front of any error that is about a key of the job, and hides credentials."""
        try:
            yield
        except DistinferError as error:
            place = f"{self._where(error.at)}: {'.'.join(map(str, error.at))}: " if error.at else ""
            if (message := without_credentials(f"{place}{error}")) == str(error):
                raise
            raise type(error)(message) from None

    def _where(self, at: KeyPath) -> str:
        for path, override in reversed(self._overridden.items()):
            if path[: len(at)] == at or at[: len(path)] == path:
                return f"override '{override}'"
        line = next((self._lines[at[:end]] for end in range(len(at), 0, -1) if at[:end] in self._lines), None)
        return f"{self._name}, line {line}" if line else self._name

    def _read(self) -> dict[str, Any]:
        try:
            values, self._lines = yaml_file.parse(text := Path(self._name).read_bytes())
        except OSError as error:
            raise Refused(f"cannot read the job file {self._name}: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:
            number, cause = yaml_file.cause_of(error, text)
            raise Refused(f"{self._name}{f', line {number}' if number else ''}: not valid YAML: {cause}") from None
        except (yaml.YAMLError, ValueError) as error:
            raise Refused(f"{self._name}: not valid YAML in UTF-8: {one_line(error)}") from None
        if not isinstance(values, dict):
            raise Refused(f"{self._name}: a job file is a mapping with the keys 'model', 'input' and 'output'")
        return values

    def _override(self, values: dict[str, Any], override: str) -> None:
        dotted, equals, text = override.partition("=")
        keys = dotted.split(".")
        if not equals or not all(keys):
            raise Refused(f"override '{override}': expected key=value or key.sub=value")
        try:
            value, _ = yaml_file.parse(text)
        except (yaml.YAMLError, ValueError):
            raise Refused(f"override '{override}': the value is not valid YAML; put text in quotes") from None
        section: Any = values
        path: KeyPath = ()
        for name in keys:
            key: Any = _key_in(section, name, override)
            path = (*path, key)
            if len(path) == len(keys):
                section[key] = value
            else:
                section[key] = _opened(section[key] if isinstance(section, list) else section.get(key), path)
                section = section[key]
        self._overridden[path] = override


def _key_in(section: Any, name: str, override: str) -> str | int:
    if not isinstance(section, list):
        return name
    if not name.isdecimal() or int(name) >= len(section):
        raise Refused(f"override '{override}': '{name}' is not a position in a list of {len(section)}, from 0")
    return int(name)


def _opened(value: Any, path: KeyPath) -> Any:
    """The section that an override reaches into: `output.format=jsonl` keeps the path of `output: out/`."""
    shorthand = "tensor" if len(path) == 2 and path[0] == "fetch" else _SHORTHANDS.get(".".join(map(str, path)))
    if shorthand and not isinstance(value, dict | None):
        return {shorthand: value}
    return value if isinstance(value, dict | list) else {}


def _refusal(error: pydantic.ValidationError, values: Any) -> Refused:
    first = error.errors()[0]
    at: list[Any] = []
    # Keep the steps of pydantic's path that the user wrote: it adds union tags and expanded shorthands.
    for step in (*first["loc"], first.get("ctx", {}).get("key")):
        if (isinstance(values, dict) and step in values) or (isinstance(values, list) and isinstance(step, int)):
            at.append(step)
            values = values[step]  # type: ignore[index]
    message = first["msg"] if first["type"] == "job" else first["msg"].replace("Input should be", "expected")
    if first["type"] == "missing":
        at.append(first["loc"][-1])
        message = "this key is required"
    elif first["type"] == "string_pattern_mismatch":
        message = "expected 'module:function'"
    return Refused(message, tuple(at))


def validated(kind: type[S], values: dict[str, Any]) -> S:
    """For keys that come as keywords, and so have no line."""
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as error:
        refusal = _refusal(error, values)
        raise Refused(f"{'.'.join(map(str, refusal.at))}: {refusal}") from None
