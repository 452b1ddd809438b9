"""Seeded inputs."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

WORDS = """the a of and to in is was for on with as by at from that this it not but they we you river engine garden
window market letter winter bridge doctor kitchen music train island battery coffee station teacher forest camera
slowly never always quite bright heavy quiet broken early cheap warm narrow arrived works failed opened carried
bought returned watched repaired forgot measured painted crossed""".split()  # noqa: SIM905


def texts(count, mean_words=20, most_words=250, seed=0):
    """Log-normal lengths, as real text has."""
    random = np.random.default_rng(seed)
    lengths = np.clip(random.lognormal(np.log(mean_words) - 0.32, 0.8, count).astype(int), 1, most_words)
    return [" ".join(random.choice(WORDS, length)) for length in lengths]


def features(count, width=32, seed=0, first_id=0):
    values = np.random.default_rng(seed).standard_normal((width, count), np.float32)
    return pa.table(
        {"id": np.arange(first_id, first_id + count), **{f"f{n}": column for n, column in enumerate(values)}}
    )


def picture(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, format="JPEG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def jpegs(count, seed=0):
    sizes = np.random.default_rng(seed).integers(40, 120, (count, 2)).tolist()
    return [encoded(picture(*size, seed + number)) for number, size in enumerate(sizes)]


def write(folder, table, files=1, row_group_size=None):
    """`table` may be a dict of columns."""
    table, folder = pa.table(table), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    bounds = np.linspace(0, len(table), files + 1).astype(int)
    for number in range(files):
        pq.write_table(table[bounds[number] : bounds[number + 1]], folder / f"{number:05}.parquet", row_group_size)
    return str(folder)
