"""TensorRT's real parser and builder, which need no GPU."""

import shutil

import numpy as np
import onnx
import pytest

import distinfer
from distinfer.cache import Cache
from distinfer.job.settings import TensorRT
from tests.support import data, models
from tests.support.jobs import EMBED
from tests.test_gpu import DET_IN_THE_MIDDLE, lists_of

pytestmark = pytest.mark.usefixtures("tensorrt")
WEIGHT = np.eye(4, dtype=np.float32)
ROWS = {"x": [row.tolist() for row in lists_of([3, 9, 1, 5], 4)]}


@pytest.fixture
def builds(monkeypatch):
    """The graphs that TensorRT has been asked to build."""
    from distinfer.backends.tensorrt.builder import EngineBuilder

    asked, build = [], EngineBuilder._build
    monkeypatch.setattr(EngineBuilder, "_build", lambda self, *given: asked.append(given[0]) or build(self, *given))
    return asked


def partitions(work, *overrides):
    return distinfer.plan(work.file, ["device=gpu", *overrides]).plan.partitions


def engines(work, *overrides, gpu=None, **options):
    from distinfer.backends.tensorrt.builder import EngineBuilder

    builder = EngineBuilder(Cache(), TensorRT(**options), gpu)
    return [builder.engine(p.form, p.profiles) for p in partitions(work, *overrides) if p.backend == "tensorrt"]


def test_partitions_round_an_unsupported_operator(work):
    work.define(models.from_text(work / "m.onnx", DET_IN_THE_MIDDLE, w=WEIGHT), ROWS)
    first, middle, last = partitions(work)
    assert [first.backend, middle.backend, last.backend] == ["tensorrt", "onnxruntime", "tensorrt"]
    assert middle.operators == {"Det": 1}
    inner = last.profiles[0]["d"].shape
    assert (inner.low, inner.high[1]) == ((1, 1), 9)
    assert inner.high[0] == first.profiles[0]["x"].shape.high[0] > 2


def test_engines_are_found_by_content_and_rebuilt_when_a_weight_changes(work, builds, cache_folder):
    work.define(models.from_text(work / "m.onnx", DET_IN_THE_MIDDLE, w=WEIGHT), ROWS)
    built = engines(work)
    assert len(built) == len(builds) == 2
    assert all((cache_folder / key / "engine").stat().st_size > 1000 for key in built)

    shutil.copy(work / "m.onnx", work / "elsewhere.onnx")
    assert engines(work, "model=elsewhere.onnx") == built
    assert len(builds) == 2

    changed = WEIGHT.copy()
    changed[3, 2] = 1e-3
    models.from_text(work / "m.onnx", DET_IN_THE_MIDDLE, w=changed)
    rebuilt = engines(work)
    assert (rebuilt[0] != built[0], rebuilt[1] == built[1], len(builds)) == (True, True, 3)


def test_weight_that_changes_in_an_external_file_gives_a_new_engine(work):
    external = {"save_as_external_data": True, "location": "weights.bin"}
    work.define(models.mlp(work / "m.onnx", **external), {"x": np.eye(32).tolist()})
    before = engines(work)
    with open(work / "weights.bin", "r+b") as file:
        file.write(b"\x01")
    assert engines(work) != before


def test_damaged_engine_is_rebuilt(work, mlp, builds, cache_folder):
    work.define(mlp, {"x": np.eye(32).tolist()})
    (key,) = engines(work)
    whole = (cache_folder / key / "engine").stat().st_size
    (cache_folder / key / "engine").write_bytes((cache_folder / key / "engine").read_bytes()[:100])
    assert engines(work) == [key]
    assert (len(builds), (cache_folder / key / "engine").stat().st_size) == (2, whole)


def test_settings_shapes_and_gpu_each_get_their_own_engine(work, mlp, monkeypatch):
    from distinfer.backends.tensorrt import builder

    configs = []
    monkeypatch.setattr(builder, "target_this_gpu", configs.append)
    work.define(mlp, {"x": np.eye(32).tolist()})
    keys = [
        engines(work),
        engines(work, "batch.rows=7"),
        engines(work, "precision=fp16"),
        engines(work, gpu="one kind"),
        engines(work, gpu="one kind", workspace="64MiB", optimization_level=1, tf32=True),
    ]
    assert len({key for (key,) in keys}) == len(keys)
    plain, tuned = configs
    assert (plain.get_flag(builder.trt.BuilderFlag.TF32), tuned.get_flag(builder.trt.BuilderFlag.TF32)) == (False, True)
    assert (plain.builder_optimization_level, tuned.builder_optimization_level) == (3, 1)
    assert tuned.get_memory_pool_limit(builder.trt.MemoryPoolType.WORKSPACE) == 64 << 20


def test_attribute_that_only_the_parser_refuses(work):
    graph = """(float[N, 1, 4, 4] x) => (float[N, 1, 2, 2] y) {
        a = Relu(x)  b = Tanh(a)  c = Neg(b)  d = Resize<mode = "cubic", antialias = 1>(c, , scales)
        e = Abs(d)  f = Sigmoid(e)  y = Neg(f)
    }"""
    work.define(
        models.from_text(work / "m.onnx", graph, scales=np.float32([1, 1, 0.5, 0.5])), {"x": np.eye(16).tolist()}
    )
    found = distinfer.plan(work.file, ["device=gpu"])
    assert [p.operators for p in found.plan.partitions if p.backend == "onnxruntime"] == [{"Resize": 1}]
    assert any("Antialiasing" in note for note in found.notes)
    assert len(engines(work)) == 2


def test_operator_of_unknown_type_between_engines(work):
    graph = """(float[N, 4] x) => (float[N, 4] y) {
        a = Relu(x)  b = Tanh(a)  c = Neg(b)  d = com.microsoft.QuickGelu(c)  e = Abs(d)  f = Sigmoid(e)  y = Neg(f)
    }"""
    work.define(models.from_text(work / "m.onnx", graph), {"x": np.eye(4).tolist()})
    assert [p.backend for p in partitions(work)] == ["tensorrt", "onnxruntime", "tensorrt"]
    assert len(engines(work)) == 2


def test_float64_stays_on_the_cpu(work):
    graph = "(double[N, 4] x) => (double[N, 4] y) { a = Neg(x)  b = Abs(a)  c = Neg(b)  y = Add(a, c) }"
    work.define(models.from_text(work / "m.onnx", graph), {"x": np.eye(4).tolist()})
    assert [p.backend for p in partitions(work)] == ["onnxruntime"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_minilm_is_one_engine_with_a_profile_for_each_band_of_lengths(work, minilm_folder, cache_folder, precision):
    work.define(str(minilm_folder), {"text": data.texts(50)}, precision=precision, **EMBED)
    (only,) = partitions(work)
    assert [profile["input_ids"].shape.high for profile in only.profiles] == [(2048, 32), (496, 128), (127, 512)]
    assert len(engines(work)) == 1
    weights = onnx.load(cache_folder / only.form / "model.onnx", load_external_data=False).graph.initializer
    assert any(weight.data_type == onnx.TensorProto.FLOAT16 for weight in weights) == (precision == "fp16")
