"""The `input` and `output` sections."""

import codecs
import re
from typing import Annotated, Self

from pydantic import AfterValidator, ByteSize, Field, model_validator

from distinfer.job.address import SCHEMES, Address
from distinfer.job.section import AsList, Names, NoFlag, Positive, Section, StoredLocation, one_of, problem

_COMPRESSIONS = {
    "parquet": ("snappy", "zstd", "gzip", "brotli", "lz4", "none"),
    "arrow": ("none", "zstd", "lz4"),
    "jsonl": ("none", "gzip", "zstd"),
}
_TYPES = (
    *("string", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float32", "float64", "date32", "timestamp[s]", "timestamp[ms]", "timestamp[us]", "timestamp[ns]"),
)


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise problem(f"unknown encoding '{name}'; usual ones are 'utf-8', 'utf-16' and 'cp1252'") from None
    return codecs.lookup(name).name.removesuffix("-sig")


def _one_character(text: str) -> str:
    text = {"tab": "\t", "\\t": "\t"}.get(text, text)
    if len(text) != 1 or not text.isascii() or text in "\r\n\0":
        raise problem("expected one ASCII character, or 'tab'")
    return text


def _server(url: str) -> str:
    if not re.fullmatch(r"https?://[^/@?\s]+/?", url):
        raise problem("expected http://HOST:PORT or https://HOST, without credentials")
    return url.rstrip("/")


_Character = Annotated[str, AfterValidator(_one_character)]


class ReaderOptions(Section):
    """How text becomes values. All of these count in the fingerprint."""

    encoding: Annotated[str, AfterValidator(_known_encoding)] = "utf-8"
    types: dict[str, Annotated[str, one_of(*_TYPES)]] = Field(default_factory=dict)
    skip_rows: Annotated[int, Field(ge=0), NoFlag] = 0
    malformed: Annotated[str, one_of("refuse", "skip")] = "refuse"
    delimiter: _Character | None = None
    quote: Annotated[str, one_of('"', "'", "none")] = '"'
    names: Names = ()
    nulls: Names = ("",)
    decimal: Annotated[str, one_of(".", ",")] | None = None
    thousands: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    trim: bool | None = None
    empty_rows: Annotated[str, one_of("skip", "keep")] = "skip"

    @model_validator(mode="after")
    def _marks_differ(self) -> Self:
        if self.thousands == (self.decimal or "."):
            raise problem(f"'{self.thousands}' is the decimal mark; set 'decimal' too", "thousands")
        if self.delimiter == self.quote:
            raise problem("this is the quote", "delimiter")
        return self


class StoreOptions(Section):
    """How to reach object stores."""

    endpoint: Annotated[str, AfterValidator(_server)] | None = None
    region: str | None = None
    anonymous: bool = False
    timeout: Positive = 20.0


class Input(ReaderOptions, StoreOptions):
    shorthand = "path"

    path: Annotated[tuple[StoredLocation, ...], AsList, Field(min_length=1, repr=False)]
    format: Annotated[str, one_of("parquet", "arrow", "csv", "tsv", "jsonl", "images")] | None = None
    missing: Annotated[str, one_of("refuse", "keep", "prune")] = "refuse"
    buckets: Annotated[tuple[StoredLocation, ...], AsList, Field(repr=False)] = ()  # that rows may point into
    max_row_size: Annotated[ByteSize, Field(gt=0, le=1 << 30)] = ByteSize(256_000_000)

    @model_validator(mode="after")
    def _in_known_places(self) -> Self:
        if any(path.startswith("hf://") for path in self.path):
            raise problem("'hf://' names models only; download the dataset and give its folder")
        if not all((address := Address.parse(bucket)) and address.scheme in SCHEMES for bucket in self.buckets):
            raise problem("expected addresses such as 's3://photos'", "buckets")
        return self


class Output(StoreOptions):
    shorthand = "path"

    path: Annotated[StoredLocation, Field(repr=False)]
    format: Annotated[str, one_of(*_COMPRESSIONS)] = "parquet"
    compression: str | None = None

    @model_validator(mode="after")
    def _writable(self) -> Self:
        if self.path.startswith("hf://"):
            raise problem("'hf://' names models only; give a folder")
        if self.codec not in (known := _COMPRESSIONS[self.format]):
            raise problem(f"{self.format} output takes one of: {', '.join(known)}", "compression")
        return self

    @property
    def codec(self) -> str:
        return self.compression or _COMPRESSIONS[self.format][0]

    @property
    def suffix(self) -> str:
        outer = {"gzip": ".gz", "zstd": ".zst"}.get(self.codec, "") if self.format == "jsonl" else ""
        return f".{self.format}{outer}"
