"""The `input` and `output` sections."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from distinfer.job.section import AsList, Location, Section, one_of, problem

_COMPRESSIONS = {
    "parquet": ("snappy", "zstd", "gzip", "brotli", "lz4", "none"),
    "arrow": ("none", "zstd", "lz4"),
    "jsonl": ("none", "gzip", "zstd"),
}


class Input(Section):
    shorthand = "path"

    path: Annotated[tuple[Location, ...], AsList, Field(min_length=1)]
    format: Annotated[str, one_of("parquet", "arrow", later=("csv", "tsv", "jsonl", "images"))] | None = None
    missing: Annotated[str, one_of("refuse", "keep", "prune")] = "refuse"

    @model_validator(mode="after")
    def _not_on_the_hub(self) -> Self:
        if any(path.startswith("hf://") for path in self.path):
            raise problem("'hf://' names models only; download the dataset and give its folder")
        return self


class Output(Section):
    shorthand = "path"

    path: Location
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
