"""The input formats, by the names that `input.format` takes."""

from distinfer.data.formats.arrow import Arrow
from distinfer.data.formats.base import Format
from distinfer.data.formats.delimited import Delimited
from distinfer.data.formats.images import Images
from distinfer.data.formats.json_lines import JsonLines
from distinfer.data.formats.parquet import Parquet

FORMATS: dict[str, Format] = {
    "parquet": Parquet((".parquet", ".pq", ".parq"), (b"PAR1",)),
    "arrow": Arrow((".arrow", ".arrows", ".feather", ".ipc"), (b"ARROW1", b"\xff\xff\xff\xff", b"FEA1")),
    "csv": Delimited((".csv",)),
    "tsv": Delimited((".tsv",), delimiter="\t"),
    "jsonl": JsonLines((".jsonl", ".ndjson", ".json")),
    # Also kinds that cannot be decoded, so that each gives a failed row and is not left out.
    "images": Images(
        (
            *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"),
            *(".jp2", ".j2k", ".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".jxl"),
        ),
        (b"\xff\xd8\xff", b"\x89PNG"),
    ),
}
