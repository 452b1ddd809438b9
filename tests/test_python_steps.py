import textwrap

import numpy as np
import pytest

import distinfer
from tests.support import models

STEPS = """
import numpy as np
import pyarrow as pa
from helpers import digits

built = []

def spell(batch):
    return {"x": [digits(text) for text in batch["word"].to_pylist()]}

class Describe:
    def __init__(self, joiner):
        built.append(self)
        self.joiner = joiner

    def __call__(self, tensors, batch):
        assert len(built) == 1
        print("a step may print")
        rows = zip(batch["word"].to_pylist(), tensors["y"])
        return pa.array([f"{word}{self.joiner}{10 // int(row.sum())}" for word, row in rows])

def misnamed(batch):
    return {"wrong": np.ones((len(batch), 2))}

def slow_service(batch):
    if "9" in batch["word"].to_pylist():
        raise TimeoutError("no answer")
    return spell(batch)

def drifting(tensors, batch):
    return pa.array(["text" if "9" in batch["word"].to_pylist() else 1] * len(batch))
"""


@pytest.fixture
def model(work):
    (work / "steps.py").write_text(textwrap.dedent(STEPS))
    (work / "helpers.py").write_text("def digits(text):\n    return [int(digit) for digit in text]\n")
    return models.from_text(work / "m.onnx", "(float[N, L] x) => (float[N, L] y) { y = Add(x, x) }")


@pytest.mark.parametrize("cluster", ["auto", "local"])
def test_steps_on_both_ends_and_rows_that_make_them_raise(work, model, cluster):
    feed = [{"python": "steps:spell", "columns": ["word"], "pad": {"x": 7}}]
    describe = {"python": "steps:Describe", "tensors": ["y"], "columns": ["word"], "args": {"joiner": "="}}
    table = {"word": ["12", "x", "1", "00", "101"]}
    result = work.score(model, table, feed=feed, fetch={"y": "y", "text": describe}, max_failed=0.5, cluster=cluster)
    assert result["y"].to_pylist() == [[2, 4], None, [2], None, [2, 0, 2]]
    assert result["text"].to_pylist() == ["12=1", None, "1=5", None, "101=2"]
    errors = result["_error"].to_pylist()
    assert errors[1].startswith("steps:spell raised ValueError: invalid literal")
    assert errors[3].startswith("steps:Describe raised ZeroDivisionError")


def test_editing_a_module_that_a_step_imports_changes_the_job(work, model):
    work.score(model, {"word": ["12"]}, feed=[{"python": "steps:spell"}])
    (work / "helpers.py").write_text("def digits(text):\n    return [5]\n")
    with pytest.raises(distinfer.Refused, match="the Python steps changed"):
        work.submit()
    work.submit(overwrite=True)
    assert work.read()["y"].to_pylist() == [[10]]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("step:spell", "no module 'step' in .*; did you mean 'steps'"),
        ("steps:spel", "has no function or callable class 'spel'; did you mean 'spell'"),
        ("steps:Describe", "loading steps:Describe raised TypeError"),
        ("steps:misnamed", "returned the keys 'wrong', but must return a dict of 'x'"),
        ("steps:spell", "none of the first 1 rows can be scored: steps:spell raised ValueError"),
    ],
)
def test_broken_step_is_refused(work, model, name, message):
    with pytest.raises(distinfer.Refused, match=message):
        work.score(model, {"word": ["x"]}, feed=[{"python": name}])
    assert not work.output.exists()


def test_time_out_stops_the_job_and_blames_no_row(work, model):
    with pytest.raises(distinfer.JobFailed, match="raised TimeoutError: no answer"):
        work.score(
            model,
            {"word": ["1", "2"] * 2000 + ["9"]},
            feed=[{"python": "steps:slow_service"}],
            max_failed=1,
            shard={"rows": 4000},
        )
    assert work.read()["_error"].null_count == 4000


def test_type_that_changes_stops_the_job(work, model):
    options = {"feed": [{"python": "steps:spell"}], "fetch": {"out": {"python": "steps:drifting", "columns": "word"}}}
    with pytest.raises(distinfer.JobFailed, match="its type differs between rows"):
        work.score(model, {"word": np.array(["1", "2"] * 200 + ["9"])}, **options)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return {'p': tensors['y']}", "returned a dict, not one array"),
        ("raise SystemExit(0)", "raised SystemExit"),
        ("raise OSError(5, 'Input/output error')", "raised OSError"),
        ("import urllib.error; raise urllib.error.URLError(TimeoutError())", "raised URLError"),
    ],
)
def test_fault_of_the_step_itself_blames_no_row(work, model, body, message):
    (work / "odd.py").write_text(f"def step(tensors, batch):\n    {body}\n")
    with pytest.raises(distinfer.Refused, match=rf"fetch\.out\.python: odd:step {message}"):
        work.score(model, {"x": [[1.0], [2.0]]}, fetch={"out": {"python": "odd:step"}}, max_failed=1)


def test_shard_whose_every_row_fails_a_padded_feed(work, model):
    feed = [{"python": "steps:spell", "pad": {"x": 0}}]
    result = work.score(model, {"word": ["1", "23", "x"]}, feed=feed, shard={"rows": 2}, max_failed=1)
    assert result["y"].to_pylist() == [[2], [4, 6], None]


def test_mean_pool_leaves_out_a_steps_padding(work, model):
    graph = "(float[N, 4] x) => (float[N, 4, 1] y) { y = Unsqueeze(x, axes) }"
    options = {"feed": [{"python": "steps:spell", "pad": {"x": 0}}], "fetch": {"mean": {"apply": "mean_pool"}}}
    result = work.score(models.from_text(work / "fixed.onnx", graph, axes=[2]), {"word": ["6", "66"]}, **options)
    assert result["mean"].to_pylist() == [6, 6]
