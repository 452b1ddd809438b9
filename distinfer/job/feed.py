"""The entries of `feed`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, JsonValue, Tag, model_validator

from distinfer.errors import listing, suggest
from distinfer.job.section import AsList, Count, Location, Names, NoFlag, PythonName, Section, one_of, problem

Number = bool | int | float
Size = Annotated[
    tuple[Count, Count], BeforeValidator(lambda size: size if isinstance(size, list | tuple) else (size, size))
]
PerChannel = Annotated[tuple[float, ...], AsList]


class ColumnFeed(Section):
    column: str
    to: str | None = None
    fill: Number | str | None = None
    pad: Number | str | None = None
    mask: str | None = None

    @model_validator(mode="after")
    def _mask_needs_pad(self) -> Self:
        if self.mask is not None and self.pad is None:
            raise problem("'mask' marks padding, so it needs 'pad'", "mask")
        return self


class ColumnsFeed(Section):
    columns: Annotated[Names, Field(min_length=1)]
    to: str | None = None
    fill: Number | None = None


class TextInputs(Section):
    """The model's inputs for each of the tokenizer's outputs, where their names do not tell."""

    shorthand = "ids"

    ids: str | None = None
    mask: str | None = None
    token_types: str | None = None
    positions: str | None = None


class Chunks(Section):
    overlap: Annotated[int, Field(ge=0), NoFlag] = 0


class Chunking(Section):
    chunk: Chunks


Overflow = Annotated[
    Annotated[Literal["truncate", "fail"], one_of("truncate", "fail", "chunk"), Tag("<word>")]
    | Annotated[Chunking, Tag("<chunk>")],
    Discriminator(lambda overflow: "<chunk>" if isinstance(overflow, dict | Chunking) else "<word>"),
    BeforeValidator(lambda overflow: {"chunk": {}} if overflow == "chunk" else overflow),
]


class TextFeed(Section):
    text: Annotated[Names, Field(min_length=1, max_length=2)]
    to: TextInputs | None = None
    tokenizer: Location | None = None
    max_length: Count | None = None
    overflow: Overflow = "truncate"
    prefix: str = ""

    @property
    def chunks(self) -> Chunks | None:
        return self.overflow.chunk if isinstance(self.overflow, Chunking) else None


class Resize(Section):
    """Either an exact `size`, or limits on the sides of an image that keeps its proportions."""

    size: Size | None = None
    shortest: Count | None = None
    longest: Count | None = None
    multiple_of: Count | None = None
    pad: Annotated[int, Field(ge=0, le=255)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _pad_flag(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("pad"), bool):
            return {**given, "pad": 0 if given["pad"] else None}
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.size and self.model_fields_set != {"size"}:
            raise problem("'size' is exact, so it goes with no other key", "size")
        if self.pad is not None and not (self.multiple_of or self.longest):
            raise problem("'pad' needs 'multiple_of' or 'longest' to pad up to", "pad")
        return self


class ImageFeed(Section):
    image: str
    to: str | None = None
    resize: Resize | None = None
    crop: Size | None = None
    resample: Annotated[str, one_of("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")] | None = None
    channels: (
        Annotated[
            str,
            one_of("rgb", "bgr", "gray"),
            BeforeValidator(lambda name: {"1": "gray", "3": "rgb", "grey": "gray"}.get(str(name), str(name).lower())),
        ]
        | None
    ) = None
    scale: float | None = None
    mean: PerChannel | None = None
    std: PerChannel | None = None
    _folder: str | None = None

    @property
    def folder(self) -> str | None:
        """Where relative paths start, for rows that came in no file."""
        return self._folder

    def starting_at(self, folder: str) -> Self:
        copy = self.model_copy()
        copy._folder = folder
        return copy

    @model_validator(mode="before")
    @classmethod
    def _bare_size(cls, given: Any) -> Any:
        if not isinstance(given, dict) or isinstance(size := given.get("resize"), dict | None):
            return given
        # "Resize 256, crop 224" means the shorter side wherever it is said.
        key = "shortest" if isinstance(size, int) and given.get("crop") else "size"
        return {**given, "resize": {key: size}}


class ValueFeed(Section):
    value: JsonValue
    to: str | None = None


class PythonStep(Section):
    python: PythonName
    args: dict[str, JsonValue] = Field(default_factory=dict)
    files: Names = ()


class PythonFeed(PythonStep):
    columns: Names | None = None
    to: Names | None = None
    pad: dict[str, Number] = Field(default_factory=dict)


# `python` comes first, because its entries have `columns` too.
_KINDS = ("python", "text", "image", "column", "columns", "value")


def _kind(entry: Any) -> str | None:
    keys = entry if isinstance(entry, dict) else getattr(type(entry), "model_fields", ())
    return next((f"<{kind}>" for kind in _KINDS if kind in keys), None)


def _needs_kind(entry: Any) -> Any:
    if _kind(entry) is None:
        unknown = [str(key) for key in entry if key != "to"] if isinstance(entry, dict) else []
        if unknown:
            raise problem(f"unknown kind of feed '{unknown[0]}'; {suggest(unknown[0], _KINDS)}", unknown[0])
        raise problem(f"each feed is a mapping with one of {listing(_KINDS)}")
    return entry


FeedEntry = Annotated[
    Annotated[ColumnFeed, Tag("<column>")]
    | Annotated[ColumnsFeed, Tag("<columns>")]
    | Annotated[TextFeed, Tag("<text>")]
    | Annotated[ImageFeed, Tag("<image>")]
    | Annotated[ValueFeed, Tag("<value>")]
    | Annotated[PythonFeed, Tag("<python>")],
    Discriminator(_kind),
    BeforeValidator(_needs_kind),
]
