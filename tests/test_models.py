import contextlib
import os
import pkgutil
import shutil
from unittest import mock

import numpy as np
import onnx
import pytest

import distinfer
from distinfer.job.model import Model
from distinfer.models.locate import locate_model
from tests.support import data, models, reference
from tests.support.jobs import EMBED, FEATURES, assert_close

EXTERNAL = {"save_as_external_data": True, "size_threshold": 0}


@pytest.mark.parametrize("options", [{"location": "weights.bin"}, {"all_tensors_to_one_file": False}])
def test_external_data(work, mlp, options):
    table = data.features(20)
    result = work.score(models.mlp(work / "model/m.onnx", **EXTERNAL, **options), table, feed=FEATURES)
    assert_close(result["score"], reference.tabular(mlp, table))


def test_external_data_linked_as_in_the_hubs_cache(work, mlp):
    models.mlp(work / "blobs/graph", **EXTERNAL, location="model.onnx_data")
    (work / "blobs/model.onnx_data").rename(work / "blobs/weights")
    (work / "snapshot").mkdir()
    (work / "snapshot/model.onnx").symlink_to(work / "blobs/graph")
    (work / "snapshot/model.onnx_data").symlink_to(work / "blobs/weights")
    table = data.features(20)
    assert_close(work.score("snapshot", table, feed=FEATURES)["score"], reference.tabular(mlp, table))


@pytest.mark.parametrize("options", [{}, {**EXTERNAL, "location": "weights.bin"}])
def test_model_that_is_saved_again_with_its_size_and_time_is_read_again(work, monkeypatch, options):
    monkeypatch.setattr("distinfer.cache._CLOCK_SECONDS", 0)
    table, folder = data.features(20), work / "model"
    for seed in (0, 1):
        fresh = models.mlp(work / f"{seed}/m.onnx", seed=seed, **options)
        shutil.copytree(work / str(seed), folder, dirs_exist_ok=True)
        for path in folder.iterdir():
            os.utime(path, (0, 0))
        assert_close(work.score("model", table, feed=FEATURES)["score"], reference.tabular(fresh, table))


@pytest.mark.parametrize("link", [os.link, os.symlink, shutil.copy])
def test_weights_inside_the_file_that_start_alike(work, link):
    a, b = np.zeros((2, 32, 32), np.float32)
    a[-1], b[-1] = 1, 2
    graph = "(float[N, 32] x) => (float[N, 32] y) { h = MatMul(x, a)  y = MatMul(h, b) }"
    model = onnx.load(models.from_text(work / "blobs/graph", graph, a=a, b=b))
    # In a node, so that it comes first in the file, and no weight's place.
    model.graph.node[0].doc_string = "\0" * 2000
    onnx.save(model, work / "blobs/graph")
    link(work / "blobs/graph", work / "m.onnx")
    rows = np.random.default_rng(0).standard_normal((9, 32), np.float32)
    assert_close(work.score("m.onnx", {"x": list(rows)})["y"], rows @ a @ b)


@contextlib.contextmanager
def replacing_after(function, path, new):
    read = pkgutil.resolve_name(function)
    with mock.patch(function, lambda *given, **more: (read(*given, **more), shutil.copy(new, path))[0]):
        yield


def test_model_that_is_replaced_while_it_is_studied_spoils_nothing(work, mlp):
    table, path, new = data.features(20), shutil.copy(mlp, work / "m.onnx"), models.mlp(work / "new.onnx", seed=1)
    with (
        replacing_after("distinfer.fleet.study.load_programs", path, new),
        pytest.raises(distinfer.JobFailed, match="changed while the job ran"),
    ):
        work.score("m.onnx", table, feed=FEATURES)
    shutil.copy(mlp, path)
    assert_close(work.score("m.onnx", feed=FEATURES)["score"], reference.tabular(mlp, table))


def test_model_that_is_replaced_while_it_is_parsed_keeps_no_old_signature(work, mlp):
    model = Model(path=shutil.copy(mlp, work / "m.onnx"))
    with replacing_after("distinfer.models.loading.load", model.path, models.mlp(work / "new.onnx", (16, 1))):
        locate_model(model, None)
    assert locate_model(model, None).signature.inputs["x"].shape == (None, 16)


def test_file_whose_name_is_not_text(work, mlp):
    (work / "model").mkdir()
    shutil.copy(mlp, work / os.fsdecode(b"model/mod\xe8le.onnx"))
    table = data.features(20)
    assert_close(work.score("model", table, feed=FEATURES)["score"], reference.tabular(mlp, table))


def test_model_over_two_gigabytes(work, cache_folder):
    rows, width = 2_200_000, 256
    graph = "(int64[N] id) => (float[N, 256] y) { found = Gather(table, id)  y = Neg(found) }"
    model = onnx.load(models.from_text(work / "m.onnx", graph))
    table = model.graph.initializer.add(
        name="table", data_type=onnx.TensorProto.FLOAT, dims=[rows, width], data_location=1
    )
    table.external_data.add(key="location", value="table.bin")
    onnx.save(model, work / "m.onnx")
    weights = np.memmap(work / "table.bin", np.float32, "w+", shape=(rows, width))
    weights[-1] = np.arange(width)
    weights.flush()
    try:
        assert_close(work.score("m.onnx", {"id": [rows - 1, 0]})["y"], [-np.arange(width), np.zeros(width)])
    finally:
        shutil.rmtree(cache_folder)


def test_weights_that_are_missing_short_or_outside(work):
    path = models.mlp(work / "model/m.onnx", **EXTERNAL, location="weights.bin")
    work.define(path, data.features(3), feed=FEATURES)
    os.truncate(work / "model/weights.bin", 100)
    with pytest.raises(distinfer.Refused, match=r"weights\.bin is cut short"):
        work.submit()
    (work / "model/weights.bin").rename(work / "private.bin")
    with pytest.raises(distinfer.Refused, match=r"weights\.bin is missing"):
        work.submit()
    (work / "model/weights.bin").symlink_to(work / "private.bin")
    with pytest.raises(distinfer.Refused, match="leads outside the model's folder"):
        work.submit()
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../private.bin"
    (work / "model/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(distinfer.Refused, match="lies outside the model's folder"):
        work.submit()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", b"", "not an ONNX model"),
        ("m.onnx", b"<html>Not found</html>", "not an ONNX model"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "run 'git lfs pull'"),
        ("model.safetensors", b"", "no config.json with a 'model_type'"),
        ("m.pdmodel", b"", "it is not a Paddle program"),
        ("m.pdparams", b"", "Paddle weights but no program"),
        ("notes.txt", b"", r"holds no \.onnx file"),
    ],
)
def test_files_that_are_no_model(work, name, content, message):
    (work / "model").mkdir()
    (work / "model" / name).write_bytes(content)
    with pytest.raises(distinfer.Refused, match=message):
        work.score("model", data.features(3))


def test_operator_that_no_backend_knows(work):
    model = models.from_text(work / "m.onnx", "(float[N] x) => (float[N] y) { y = com.microsoft.Imagined(x) }")
    with pytest.raises(distinfer.Refused, match=r"cannot load the graph: .*Imagined"):
        work.score(model, {"x": [1.0]})


def test_folder_with_several_graphs(work):
    for name, op_type in (("a", "Neg"), ("b", "Abs")):
        models.from_text(work / f"model/{name}.onnx", f"(float[N] x) => (float[N] y) {{ y = {op_type}(x) }}")
    with pytest.raises(distinfer.Refused, match=r"set model\.file to one of 'a\.onnx', 'b\.onnx'"):
        work.score("model", {"x": [2.0]})
    assert work.score({"path": "model", "file": "a.onnx"})["y"].to_pylist() == [-2]


def test_hub_revision_is_kept_on_resume(work, minilm_folder, monkeypatch):
    import huggingface_hub

    work.score("hf://Xenova/all-MiniLM-L6-v2@main", {"text": ["a river"]}, **EMBED)
    asked, download = [], huggingface_hub.snapshot_download
    monkeypatch.setattr(
        huggingface_hub,
        "snapshot_download",
        lambda name, **named: asked.append(named["revision"]) or download(name, **named),
    )
    assert work.submit().scored_rows == 0
    assert asked == [minilm_folder.name]


def test_hub_repository_without_onnx(work, monkeypatch):
    monkeypatch.setattr("distinfer.models.hugging_face.export.missing_export_libraries", lambda: ["torch"])
    with pytest.raises(distinfer.Refused, match="needs torch; install distinfer with its 'export' extra"):
        work.score("hf://sentence-transformers/all-MiniLM-L6-v2", {"text": ["a river"]}, **EMBED)
