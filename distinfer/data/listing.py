"""Finds the files that the input names, and tells the format of each."""

import glob
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from distinfer.data.ahead import ahead
from distinfer.data.formats import FORMATS
from distinfer.data.formats.text import COMPRESSIONS
from distinfer.data.storage import Listing, Stamp, Stores
from distinfer.data.storage.store import is_hidden
from distinfer.errors import Refused, listing
from distinfer.job.storage import Input

_AT = ("input",)
_BY_SUFFIX = {suffix: name for name, known in FORMATS.items() for suffix in known.suffixes}
_FORMAT_ADVICE = "set 'input.format'"
_PAPERS = ("readme", "license", "licence")
_TABLE_LOGS = {"_delta_log": "a Delta Lake", ".hoodie": "a Hudi"}
_PROBED_TABLES = 8  # each costs requests


@dataclass(frozen=True, slots=True)
class Found:
    stamp: Stamp
    root: str  # the folder that its location names
    format: str


def find_files(source: Input, stores: Stores, output: str) -> tuple[list[Found], list[str]]:
    """The files to read, in the order of their paths, and notes on those that are left out."""
    named = {stores.path_of(location): None for location in source.path}
    listings = [_listed(location, stores, output) for location in named]
    by_path = {stamp.path: (stamp, found.root) for found in listings for stamp in found.files}
    aside = {path for path in by_path.keys() - named.keys() if _is_set_aside(path)}
    paths = sorted(by_path.keys() - aside)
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
        in_folders = {path: name for path, name in formats.items() if name and path not in named}
        _require_no_packed_twins(in_folders)
        _require_no_managed_table(in_folders, paths, stores)
    skipped = [os.path.basename(path) for path in paths if not formats[path]]
    underscored = [os.path.basename(path) for path in sorted(aside) if _format_by_name(path)]
    notes = [f"not read as rows, which 'input.format' can change: {listing(skipped, 3)}"] if skipped else []
    if underscored:
        notes.append(f"names that start with '_' are read only if 'input' lists each: {listing(underscored, 3)}")
    if len(skipped) == len(paths):
        others = f", only {listing(skipped, 3)}; {_FORMAT_ADVICE} to read those" if skipped else ""
        others += f"; {notes[-1]}" if underscored else ""
        raise Refused(f"no file of a known format in {listing(named, 3)}{others}", _AT)
    return [Found(*by_path[path], name) for path in paths if (name := formats[path])], notes


def _is_set_aside(path: str) -> bool:
    return is_hidden(os.path.basename(path)) and _format_by_name(path) != "images"


def _require_no_packed_twins(formats: dict[str, str]) -> None:
    """`gunzip -k` leaves one, and each row would be scored twice."""
    for path in formats:
        plain, suffix = os.path.splitext(path)
        if suffix.lower() in COMPRESSIONS and plain in formats:
            raise Refused(f"{path} may be a copy of {plain}; move one away, or {_FORMAT_ADVICE} to read both", _AT)


def _require_no_managed_table(formats: dict[str, str], paths: list[str], stores: Stores) -> None:
    """Its folder keeps the files of earlier versions, so rows would be repeated, and deleted ones come back."""

    def kind(table: str) -> str | None:
        store = stores.holding(table)
        with suppress(OSError):  # a role may be allowed no more than the files that the job names
            return next((name for log, name in _TABLE_LOGS.items() if store.exists(f"{table}/{log}")), None)
        return None

    folders = dict.fromkeys(os.path.dirname(path) for path, name in formats.items() if name == "parquet")
    tables = list(dict.fromkeys(re.sub(r"(/[^/]*=[^/]*)+$", "", folder) or "/" for folder in folders))
    logs = (path for path in paths if folders and path.endswith(".metadata.json"))
    iceberg = ((path.rpartition("/metadata/")[0], "an Iceberg") for path in logs if "/metadata/" in path)
    for table, name in chain(iceberg, ((table, kind(table)) for table in tables[:_PROBED_TABLES])):
        if name:
            raise Refused(
                f"{table} is {name} table, whose files may hold replaced and deleted rows; "
                "export it to plain Parquet, or set input.format=parquet to read every file all the same",
                _AT,
            )


def _listed(location: str, stores: Stores, output: str) -> Listing:
    store = stores.holding(location)
    try:
        found = store.find(location)
    except (OSError, ValueError) as error:
        place = getattr(error, "filename", None) or location
        raise Refused(f"cannot list {place}: {store.explain(error)}", _AT) from None
    if not found.matches:
        cause = "matches no file" if glob.has_magic(location) else "does not exist"
        start = "" if store.is_remote else ". A relative path in a job file starts at that file's folder"
        raise Refused(f"{location} {cause}; set 'input' to the file, folder or glob that holds the rows{start}", _AT)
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
