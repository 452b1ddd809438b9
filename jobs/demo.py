"""The two ends of scripts/demo: makes the input of embed.yaml, and shows its result."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

HERE = Path(__file__).parent


def prepare() -> None:
    source, target = HERE / "data/reviews.txt", HERE / "data/reviews.parquet"
    if not target.exists() or target.stat().st_mtime < source.stat().st_mtime:
        reviews = source.read_text(encoding="utf-8").splitlines()
        pq.write_table(pa.table({"id": range(len(reviews)), "review": reviews}), target)


def show() -> None:
    table = pq.read_table(HERE / "output/embeddings")
    vectors, reviews = np.array(table["embedding"].to_pylist()), table["review"].to_pylist()
    cosines = np.triu(vectors @ vectors.T, 1)
    print("\nThe most alike, by cosine:")
    for first, second in zip(*np.unravel_index(np.argsort(-cosines, axis=None)[:3], cosines.shape), strict=True):
        print(f"{cosines[first, second]:.2f}  {reviews[first]}\n      {reviews[second]}")


if __name__ == "__main__":
    {"prepare": prepare, "show": show}[sys.argv[1]]()
