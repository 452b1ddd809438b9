"""The examples in jobs/. With --full they run on the models that they name."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import distinfer
from distinfer.models.hugging_face.export import missing_export_libraries
from tests.paddle import writing
from tests.support import models, task_models
from tests.support.jobs import assert_close, matrix

JOBS = Path(__file__).parents[1] / "jobs"
PREPARE = """
import runpy
made = runpy.run_path("prepare.py", run_name="__main__")
features, _ = made["customers"]()
model = made["churn_model"]()
now = model.predict_proba(features)
features[:, 2] *= 1.2
made["np"].save("churn.npy", [now, model.predict_proba(features)])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not importlib.util.find_spec("skl2onnx"):
        assert not os.environ.get("CI"), "CI must test the example jobs"
        pytest.skip("needs scikit-learn and skl2onnx")
    copy = tmp_path_factory.mktemp("examples") / "jobs"
    shutil.copytree(JOBS, copy, ignore=shutil.ignore_patterns("output", "*.parquet"))
    subprocess.run([sys.executable, "-c", PREPARE], cwd=copy, check=True)
    return copy


@pytest.fixture
def is_real(request):
    return request.config.getoption("--full") and not missing_export_libraries()


@pytest.fixture
def run(folder, tmp_path, is_real):
    def run(name, stand_in=None):
        overrides = [] if is_real or not stand_in else [f"model={stand_in(tmp_path / 'model')}"]
        summary = distinfer.submit(folder / f"{name}.yaml", ["device=cpu", *overrides], overwrite=True)
        assert summary.failed_rows == 0
        return pq.read_table(summary.output)

    return run


def test_each_job_is_listed():
    listed = (JOBS / "README.md").read_text()
    assert [job.name for job in JOBS.glob("*.yaml") if f"`{job.name}`" not in listed] == []


def test_sentiment(run, is_real):
    result = run("sentiment", lambda folder: task_models.text_classifier(folder, ("NEGATIVE", "POSITIVE")))
    assert (
        result["label"].to_pylist() == np.array(["NEGATIVE", "POSITIVE"])[matrix(result["scores"]).argmax(1)].tolist()
    )
    assert not is_real or result["label"].to_pylist()[2:4] == ["NEGATIVE", "POSITIVE"]


def test_long_documents(run):
    long, short, _ = run("long_documents", models.encoder).to_pylist()
    assert (len(long["chunks"]) > 5, len(short["chunks"])) == (True, 1)
    assert_close(short["embedding"], short["chunks"][0])


def test_rerank(run, is_real):
    scores = matrix(run("rerank", lambda folder: task_models.text_classifier(folder, ["LABEL_0"]))["score"])
    assert scores.shape == (4,)
    assert not is_real or (scores > 0).tolist() == [True, False, True, False]


def test_entities(run, is_real):
    rows = run("entities", task_models.token_scorer).to_pylist()
    assert [len(row["label"]) for row in rows] == [len(row["token_ids"]) for row in rows]
    assert not is_real or {"B-PER", "B-LOC"} <= set(rows[1]["label"])


def test_perplexity(run):
    result = run("perplexity", task_models.language_model)
    terms = -matrix(result["log_likelihood"]) / np.log(matrix(result["perplexity"]))
    assert_close(terms, np.maximum(terms.round(), 1), 1e-3)


def test_detect(run, is_real):
    if is_real and not importlib.util.find_spec("timm"):
        pytest.skip("needs timm")
    found = [thing for photo in run("detect", task_models.detector)["objects"].to_pylist() for thing in photo]
    assert found
    assert all(thing["score"] > 0.5 and 0 <= min(thing["box"]) < max(thing["box"]) <= 1 for thing in found)
    assert is_real or [thing["class"] for thing in found] == [1, 1]


def test_ocr(run, folder):
    """The model says "a", "a", blank, "a", space, "b" of any picture."""
    steps = [
        writing.op("pool2d", "x", "mean", pooling_type="avg", global_pooling=True, ksize=[1, 1]),
        writing.op("reshape2", "mean", "flat", shape=[0, 1, 3]),
        writing.op("matmul_v2", {"X": "flat", "Y": "nothing"}, "zeros"),
        writing.op("elementwise_add", {"X": "zeros", "Y": "scores"}, "y", axis=-1),
    ]
    weights = {"nothing": np.zeros((3, 4), np.float32), "scores": np.eye(4, dtype=np.float32)[[1, 1, 0, 1, 3, 2]]}
    writing.save(folder / "output/recogniser", steps, {"x": np.zeros((1, 3, 48, 320), np.float32)}, weights)
    (folder / "output/characters.txt").write_text("a\nb\n")
    assert run("ocr")["text"].to_pylist() == ["aa b"] * 2


def test_top5(run):
    for row in run("top5", models.resnet)["top5"].to_pylist():
        assert (len(set(row["labels"])), row["values"]) == (5, sorted(row["values"], reverse=True))


def test_image_embeddings(run):
    vectors = matrix(run("image_embeddings", task_models.image_encoder)["embedding"])
    assert_close(np.linalg.norm(vectors, axis=1), [1, 1], 1e-2)


def test_pipeline_gives_what_one_rank_does(run, threads):
    assert_close(run("pipeline", models.encoder)["embedding"], matrix(run("embed", models.encoder)["embedding"]))


def test_churn_agrees_with_scikit_learn(run, folder):
    result, expected = run("churn").flatten(), np.load(folder / "churn.npy")[0]
    assert_close(result["probabilities.leaves"], expected[:, 0])
    assert result["label"].to_pylist() == np.array(["leaves", "stays"])[expected.argmax(1)].tolist()


def test_own_steps(run, folder):
    offers, expected = run("own_steps")["offer"].to_pylist(), np.load(folder / "churn.npy")[1]
    assert [offer is not None for offer in offers] == (expected[:, 0] > 0.5).tolist()
    assert offers[2] == "discount on any plan"
