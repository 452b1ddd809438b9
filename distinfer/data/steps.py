"""The user's own Python steps: finds their source beside the job file, and runs them."""

import ast
import errno
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distinfer.cache import Cache, FileSet
from distinfer.errors import JobFailed, KeyPath, Refused, RowFault, one_line, suggest
from distinfer.job.feed import PythonStep

# These say nothing about the row, so they stop the job and never count against it.
_NOT_THE_ROWS_FAULT = (TimeoutError, ConnectionError, PermissionError, MemoryError, ImportError, SystemExit)


@dataclass(frozen=True)
class Step:
    name: str
    args: dict[str, Any]
    files: FileSet  # its module, the modules beside it that it imports, and the entry's `files`
    at: KeyPath

    @classmethod
    def find(cls, entry: PythonStep, folder: Path, at: KeyPath) -> "Step":
        module, sources = entry.python.partition(":")[0], dict[str, Path]()
        _add_sources(module, folder, sources, (*at, "python"))
        if not sources:
            near = suggest(module, [path.stem for path in folder.glob("*.py")])
            raise Refused(f"no module '{module}' in {folder}; {near}", (*at, "python"))
        for name in entry.files:
            if Path(name).is_absolute() or ".." in Path(name).parts or not (folder / name).is_file():
                raise Refused(f"'{name}' is not a file in or below {folder}", (*at, "files"))
            sources[Path(name).as_posix()] = folder / name
        return cls(entry.python, entry.args, FileSet.of(sources), (*at, "python"))

    @contextmanager
    def opened(self, cache: Cache) -> Iterator[Callable[..., Any]]:
        """Gives the function, or an instance of the class, which raises RowFault where it would raise."""
        name, path = next(iter(self.files.require(cache).items()))
        packages = {Path(file).parts[0].removesuffix(".py") for file in self.files.paths if file.endswith(".py")}
        with _importable(path.parents[len(Path(name).parts) - 1], packages):
            function = self._load()

            def call(*arguments: Any, **keywords: Any) -> Any:
                try:
                    return function(*arguments, **keywords)
                except (Exception, SystemExit) as error:
                    message = f"{self.name} raised {_described(error)}"
                    raise (RowFault(message) if _may_be_the_rows(error) else JobFailed(message, self.at)) from None

            yield call

    def _load(self) -> Callable[..., Any]:
        module_name, _, attribute = self.name.partition(":")
        try:
            module = importlib.import_module(module_name)
            found = getattr(module, attribute, None)
            if inspect.isclass(found):
                found = found(**self.args)
            elif callable(found):
                found = functools.partial(found, **self.args)
        except (Exception, SystemExit) as error:
            raise Refused(f"loading {self.name} raised {_described(error)}", self.at) from None
        if not callable(found):
            near = suggest(attribute, [name for name, value in vars(module).items() if callable(value)])
            raise Refused(f"'{module_name}' has no function or callable class '{attribute}'; {near}", self.at)
        return found  # type: ignore[no-any-return]


def _may_be_the_rows(error: BaseException | None) -> bool:
    """HTTP clients wrap a time-out in errors of their own, so the causes count too."""
    seen: set[BaseException] = set()
    while error is not None and error not in seen:
        if isinstance(error, _NOT_THE_ROWS_FAULT) or (isinstance(error, OSError) and not is_about_the_path(error)):
            return False
        seen.add(error)
        reason = getattr(error, "reason", None)
        error = error.__cause__ or (reason if isinstance(reason, BaseException) else error.__context__)
    return True


def is_about_the_path(error: OSError) -> bool:
    """As opposed to the storage. Decoders raise OSError without a number for a damaged file."""
    return error.errno in (None, errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG)


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {one_line(error)}"


@contextmanager
def _importable(folder: Path, packages: set[str]) -> Iterator[None]:
    """One process may run several jobs, so modules of the same names are set aside and put back."""

    def take() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}

    set_aside, wrote_bytecode = take(), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True  # bytecode goes by the second, and could outlive a quick edit
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        sys.path.remove(str(folder))
        take()
        sys.modules.update(set_aside)


def _add_sources(module: str, folder: Path, sources: dict[str, Path], at: KeyPath) -> None:
    parts = module.split(".")
    for depth in range(1, len(parts) + 1):
        stem = "/".join(parts[:depth])
        name = next((name for name in (f"{stem}/__init__.py", f"{stem}.py") if (folder / name).is_file()), None)
        if name is None or name in sources:
            continue
        sources[name] = folder / name
        try:
            tree = ast.parse((folder / name).read_bytes())
        except SyntaxError as error:
            raise Refused(f"{folder / name}, line {error.lineno}: {error.msg}", at) from None
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for imported in _imported_by(node, name.split("/")):
                    _add_sources(imported, folder, sources, at)


def _imported_by(node: ast.Import | ast.ImportFrom, file: list[str]) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    package = [*(file[: -node.level] if node.level else []), *([node.module] if node.module else [])]
    return [".".join([*package, alias.name]) for alias in node.names]
