"""Failures that users of other runners have reported, and that no test of one feature covers."""

import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distinfer
from distinfer.api.resolve import Resolved
from distinfer.data.output.folder import OutputFolder
from distinfer.fleet.scorer import Scorer
from distinfer.fleet.worker import Worker
from tests.support import data, models, reference
from tests.support.jobs import FEATURES, assert_close


def test_weight_that_changes_in_an_external_file(work):
    model = models.mlp(work / "model/m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    table = data.features(3)
    before = work.score(model, table, feed=FEATURES)["score"]
    weights = np.fromfile(work / "model/weights", np.float32)
    weights[-1] += 1
    weights.tofile(work / "model/weights")
    with pytest.raises(distinfer.Refused, match="the model's graph or weights changed"):
        work.submit()
    work.submit(overwrite=True)
    assert not work.read()["score"].equals(before)
    assert_close(work.read()["score"], reference.tabular(model, table))


def test_models_of_one_name_and_other_shapes_share_a_cache(work):
    for width in (2, 3):
        model = models.from_text(work / "m.onnx", f"(float[N, {width}] x) => (float[N, {width}] y) {{ y = Neg(x) }}")
        assert work.score(model, {"x": [[1.0] * width]})["y"].to_pylist() == [[-1.0] * width]


@pytest.mark.parametrize("rows", [1, 4])
def test_five_identical_rows_in_batches_of_any_size(work, mlp, rows):
    table = pa.concat_tables([data.features(1)] * 5)
    assert_close(work.score(mlp, table, feed=FEATURES, batch={"rows": rows})["score"], reference.tabular(mlp, table))


def test_one_row_files_cost_one_load_of_the_model(work, double, monkeypatch):
    loads, load = [], Worker.load
    monkeypatch.setattr(Worker, "load", lambda *arguments: loads.append(1) or load(*arguments))
    work.score(double, {"x": range(50)}, files=50, shard={"rows": 5})
    assert (len(loads), len(work.parts())) == (1, 10)


def test_order_is_kept_when_the_first_shard_is_the_slowest(work, double, threads, monkeypatch):
    published, others_are_in, write, publish = [], threading.Event(), Scorer._write, OutputFolder.publish

    def write_first_last(self, shard, channel):
        assert shard.segments[0].start or others_are_in.wait(60)
        return write(self, shard, channel)

    def note(self, part):
        published.append(part.key)
        if len(published) == 2:
            others_are_in.set()
        return publish(self, part)

    monkeypatch.setattr(Scorer, "_write", write_first_last)
    monkeypatch.setattr(OutputFolder, "publish", note)
    result = work.score(double, {"x": range(6)}, shard={"rows": 2}, parallel={"replicas": 3})
    assert (published[-1], result["y"].to_pylist()) == (min(published), [0, 2, 4, 6, 8, 10])


def test_kept_strings_beyond_two_gigabytes(work, double, request):
    if not request.config.getoption("--full"):
        pytest.skip("needs --full")
    work.input.mkdir()
    table = pa.table({"x": range(100), "text": ["a" * (1 << 20)] * 100})
    with pq.ParquetWriter(work.input / "a.parquet", table.schema) as writer:
        for _ in range(22):
            writer.write_table(table)
    assert work.define(double).submit().rows == 2200
    batches = (batch for part in work.parts() for batch in pq.ParquetFile(part).iter_batches(50))
    assert (
        sum(batch["text"].equals(table["text"][: len(batch)].combine_chunks()) * len(batch) for batch in batches)
        == 2200
    )


def test_node_that_lacks_the_images_of_a_column_is_refused(work, resnet, monkeypatch):
    storages, storage = [], Resolved.storage
    monkeypatch.setattr("distinfer.api.resolve.uses_a_cluster", lambda job: True)
    monkeypatch.setattr(Resolved, "storage", lambda *given: storages.append(storage(*given)) or storages[-1])
    (work / "1.png").write_bytes(data.encoded(data.picture(40, 40), "PNG"))
    work.define(resnet, {"image": ["../missing.png", "../1.png"]}, feed=[{"image": "image"}], max_failed=1)
    distinfer.plan(work.file)
    assert storages[0].refusal() is None  # an image that no one has fails only its row
    (work / "1.png").unlink()
    assert "1.png: No such file or directory; use storage that all nodes have" in str(storages[0].refusal())
