"""Makes the inputs of the jobs in this folder, and trains the model of churn.yaml. Needs scikit-learn and skl2onnx."""

import csv
import io
from pathlib import Path

import demo
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import skl2onnx
from PIL import Image, ImageDraw
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import compose, datasets, impute, linear_model, pipeline, preprocessing

HERE = Path(__file__).parent


def write_documents() -> None:
    reviews = (HERE / "data/reviews.txt").read_text("utf-8").splitlines()
    documents = [" ".join(reviews[start:stop]) for start, stop in ((0, 30), (3, 4), (10, 22))]
    pq.write_table(pa.table({"id": range(len(documents)), "document": documents}), HERE / "data/documents.parquet")


def write_photos() -> None:
    """The two that come with scikit-learn."""
    files = [Path(name) for name in datasets.load_sample_images().filenames]
    photos = {"id": [file.stem for file in files], "photo": [file.read_bytes() for file in files]}
    pq.write_table(pa.table(photos), HERE / "data/photos.parquet")


def write_lines() -> None:
    pictures = []
    for text in ("Invoice 20417", "Total due 85.60"):
        picture, png = Image.new("RGB", (320, 48), "white"), io.BytesIO()
        ImageDraw.Draw(picture).text((6, 4), text, "black", font_size=34)
        picture.save(png, "PNG")
        pictures.append(png.getvalue())
    pq.write_table(pa.table({"id": range(len(pictures)), "line": pictures}), HERE / "data/lines.parquet")


def customers() -> tuple[np.ndarray, list[str]]:
    with open(HERE / "data/customers.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    features = [[row["plan"], float(row["months"] or "nan"), float(row["monthly_fee"] or "nan")] for row in rows]
    return np.array(features, object), [row["outcome"] for row in rows]


def churn_model() -> pipeline.Pipeline:
    numbers = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    plans = preprocessing.OneHotEncoder(handle_unknown="ignore")
    columns = compose.make_column_transformer((plans, [0]), (numbers, [1, 2]))
    return pipeline.make_pipeline(columns, linear_model.LogisticRegression()).fit(*customers())


def write_churn_model() -> None:
    inputs = [
        ("plan", StringTensorType([None, 1])),
        *((name, FloatTensorType([None, 1])) for name in ("months", "monthly_fee")),
    ]
    (HERE / "output").mkdir(exist_ok=True)
    (HERE / "output/churn.onnx").write_bytes(
        skl2onnx.convert_sklearn(churn_model(), "churn", inputs).SerializeToString()
    )


if __name__ == "__main__":
    for make in (demo.prepare, write_documents, write_photos, write_lines, write_churn_model):
        make()
