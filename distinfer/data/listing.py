"""Finds the files that the input names, and tells the format of each."""

import glob
import os
from dataclasses import dataclass
from pathlib import Path

from distinfer.data.ahead import ahead
from distinfer.data.formats import FORMATS
from distinfer.data.formats.text import COMPRESSIONS
from distinfer.data.storage import Listing, Stamp, Stores
from distinfer.errors import Refused, listing
from distinfer.job.storage import Input

_AT = ("input",)
_BY_SUFFIX = {suffix: name for name, known in FORMATS.items() for suffix in known.suffixes}
_FORMAT_ADVICE = "set 'input.format'"
_PAPERS = ("readme", "license", "licence")


@dataclass(frozen=True, slots=True)
class Found:
    stamp: Stamp
    root: str  # the folder that its location names
    format: str


def find_files(source: Input, stores: Stores, output: str) -> tuple[list[Found], list[str]]:
    """The files to read, in the order of their paths, and the names of those that are left out."""
    named = {stores.path_of(location): None for location in source.path}
    listings = [_listed(location, stores, output) for location in named]
    by_path = {stamp.path: (stamp, found.root) for found in listings for stamp in found.files}
    paths = sorted(by_path)
    formats = {path: _format_by_name(path) for path in paths}
    if source.format:
        formats = _forced(formats, source.format) | dict.fromkeys(named.keys() & formats, source.format)
    else:
        unknown = [path for path in paths if not formats[path]]
        is_remote = any(stores.holding(location).is_remote for location in named)
        sniffed = ahead(lambda path: _format_by_content(path, stores, path in named), unknown, is_remote)
        formats |= zip(unknown, sniffed, strict=True)
        formats |= dict.fromkeys(
            _companions({p: name for p, name in formats.items() if name and p not in named}, formats)
        )
    skipped = [os.path.basename(path) for path in paths if not formats[path]]
    if len(skipped) == len(paths):
        others = f", only {listing(skipped, 3)}; {_FORMAT_ADVICE} to read those" if skipped else ""
        raise Refused(f"no file of a known format in {listing(named, 3)}{others}", _AT)
    return [Found(*by_path[path], name) for path in paths if (name := formats[path])], skipped


def _listed(location: str, stores: Stores, output: str) -> Listing:
    store = stores.holding(location)
    try:
        found = store.find(location)
    except (OSError, ValueError) as error:
        place = getattr(error, "filename", None) or location
        raise Refused(f"cannot list {place}: {store.explain(error)}", _AT) from None
    if not found.matches:
        raise Refused(f"{location} {'matches no file' if glob.has_magic(location) else 'does not exist'}", _AT)
    real_output = _real(output)
    for match in found.matches:
        if real_output.startswith(real := _real(match)) or real.startswith(real_output):
            raise Refused(f"the output and the input {match} lie one inside the other", ("output",))
    return found


def _real(path: str) -> str:
    return os.path.join(os.path.realpath(path) if os.path.isabs(path) else path, "")


def _format_by_name(path: str) -> str | None:
    stem, suffix = os.path.splitext(path.lower())
    if suffix not in COMPRESSIONS:
        return _BY_SUFFIX.get(suffix)
    name = _BY_SUFFIX.get(os.path.splitext(stem)[1])
    return name if name and FORMATS[name].is_text else None


def _format_by_content(path: str, stores: Stores, is_named: bool) -> str | None:
    """None for a file in a folder that is plainly no data, such as a README."""
    store, suffixes = stores.holding(path), Path(path.lower()).suffixes
    try:
        with store.open(path) as file:
            start = file.read(6)
    except OSError as error:
        raise Refused(f"cannot read {path}: {store.explain(error)}", _AT) from None
    name = next((name for name, known in FORMATS.items() if start.startswith(known.magic)), None)
    inner = suffixes[-2] if len(suffixes) > 1 else None
    if not name and inner in (".csv", ".tsv", ".jsonl", ".ndjson"):
        raise Refused(f"{path} has an unknown ending after {inner}; unpack or move it, or {_FORMAT_ADVICE}", _AT)
    if name not in (None, "images") and suffixes and not is_named:  # perhaps a backup, to be scored twice
        raise Refused(f"{path} holds {name} under another ending; move it, or {_FORMAT_ADVICE} to read it", _AT)
    if name is None and is_named:
        raise Refused(f"the format of {path} is not known; {_FORMAT_ADVICE} to one of {listing(FORMATS)}", _AT)
    return name


def _companions(in_folders: dict[str, str], formats: dict[str, str | None]) -> list[str]:
    """Beside tables, images are what rows point to, and `.json` files describe the dataset."""
    images = [path for path, name in in_folders.items() if name == "images"]
    documents = [
        path for path, name in in_folders.items() if name == "jsonl" and ".json" in Path(path.lower()).suffixes
    ]
    doubtful = {*images, *documents}
    tables = {name for path, name in formats.items() if name and path not in doubtful} - {"images"}
    if tables:
        return images if tables == {"jsonl"} else [*images, *documents]
    if images and documents:
        raise Refused(f"the rows may be images or those of {documents[0]}; {_FORMAT_ADVICE} to images or jsonl", _AT)
    return []


def _forced(formats: dict[str, str | None], wanted: str) -> dict[str, str | None]:
    """Where some files have the format's own ending, those with another format's are left out."""
    has_own = wanted in formats.values()

    def is_read(path: str, name: str | None) -> bool:
        if name or wanted == "images":
            return name == wanted or not (has_own or name == "images")
        return not os.path.basename(path).lower().startswith(_PAPERS)

    return {path: wanted if is_read(path, name) else None for path, name in formats.items()}
