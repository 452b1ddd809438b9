"""Plain values in the artefact cache."""

from collections.abc import Callable
from typing import TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from distinfer.cache import Cache

T = TypeVar("T")
_FILE = "value.json"


def _adapter(kind: type[T]) -> TypeAdapter[tuple[T]]:
    # In a tuple, which lets the setting reach a dataclass. An error may be infinite.
    return TypeAdapter(tuple[kind], config=ConfigDict(ser_json_inf_nan="constants"))  # type: ignore[valid-type, arg-type]


def recall(cache: Cache, key: str, kind: type[T], usable: Callable[[T], bool] = lambda _: True) -> T | None:
    if folder := cache.get(key):
        try:
            if usable(found := _adapter(kind).validate_json((folder / _FILE).read_bytes())[0]):
                return found
        except (ValidationError, FileNotFoundError):  # another job may just have replaced it
            pass
        cache.remove(key)
    return None


def remembered(
    cache: Cache, key: str, kind: type[T], make: Callable[[], T], usable: Callable[[T], bool] = lambda _: True
) -> T:
    if (found := recall(cache, key, kind, usable)) is not None:
        return found
    made = make()
    if usable(made):
        cache.add(lambda folder: (folder / _FILE).write_bytes(_adapter(kind).dump_json((made,))), key)
    return made
