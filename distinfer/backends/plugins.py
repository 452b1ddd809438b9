"""Backends that other packages offer, through the entry points of `distinfer.backends`."""

from importlib.metadata import entry_points

from distinfer.backends.base import Backend
from distinfer.cache import Cache
from distinfer.errors import Refused, one_line
from distinfer.job.settings import BACKEND_ENTRY_POINTS


def open_plugin(name: str, cache: Cache, cores: int) -> Backend:
    try:
        backend: Backend = entry_points(group=BACKEND_ENTRY_POINTS)[name].load()(cache, cores)
    except Exception as error:
        raise Refused(
            f"the backend '{name}' does not load: {type(error).__name__}: {one_line(error)}", ("backend",)
        ) from error
    backend.name = name
    return backend
