"""distinfer.Predictor, and the settings that a job shares with it."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser
import psutil
import pyarrow as pa
import pytest

import distinfer
from distinfer import Predictor
from distinfer.analysis.passes import Analysis
from distinfer.analysis.shape_ranges import envelope_of
from distinfer.backends import onnxruntime as cpu
from distinfer.models.shape_ranges import given_ranges
from tests.paddle.running import assert_matches
from tests.support import data, models
from tests.support.errors import worst_row
from tests.support.jobs import EMBED
from tests.test_paddle_models import PUBLIC, SPLIT, WHOLE, arrays, model_folder

RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((5, 4), np.float32), RANDOM.standard_normal((4, 4), np.float32)
Y = np.tanh(np.maximum(X @ W, 0) * 2)
CUSTOM = "(float[N, 4] x) => (float[N, 4] y) { a = Neg(x)  b = com.microsoft.Shift<by = 2.0>(a, w)  y = Relu(b) }"


@pytest.fixture
def chain(work):
    graph = "(float[N, 4] x) => (float[N, 4] y) { h = MatMul(x, w)  r = Relu(h)  d = Add(r, r)  y = Tanh(d) }"
    return models.from_text(work / "m.onnx", graph, w=W)


def close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, tolerance, tolerance)


@pytest.mark.parametrize("name", WHOLE + SPLIT + PUBLIC)
def test_paddle_models(name):
    inputs, expected = arrays(folder := model_folder(name))
    outputs = Predictor(folder, device="cpu").run(inputs)
    assert outputs.keys() == expected.keys()
    for key in expected:
        assert_matches(outputs[key], expected[key])


def test_wrong_offsets_are_refused(work):
    graph = '(float[T] x, int64[N] "x.lod") => (float[N] y) { ends = Min("x.lod", last)  y = Gather(x, ends) }'
    predictor = Predictor(models.from_text(work / "m.onnx", graph, last=3))
    assert predictor.run({"x": [5, 6, 7, 8], "x.lod": [0, 1, 4]})["y"].tolist() == [5, 6, 8]
    for offsets in ([0, 3], [1, 4], [0, 3, 2, 4]):
        with pytest.raises(distinfer.Refused, match=r"'x\.lod' must rise from 0 to 4"):
            predictor.run({"x": [5, 6, 7, 8], "x.lod": offsets})


@pytest.fixture
def packed(work):
    graph = """(float[T] x, int64[N] "x.lod") => (float[T] y) {
        h = Neg(x)  starts = Slice("x.lod", zero, last)  ends = Slice("x.lod", one, most)
        lengths = Sub(ends, starts)  total = ReduceSum(lengths)  y = Reshape(h, total) }"""
    model = onnx.load(path := models.from_text(work / "m.onnx", graph, zero=[0], one=[1], last=[-1], most=[99]))
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: Predictor(model).run({"h": [1, 2], "x.lod": [0, 1]}), "to 2, the length of 'h'"),
        (lambda model: Predictor(model).run({"x.lod": [1, 0]}, ["total"]), "rises from 0"),
        (lambda model: Predictor(model).run({"x": 1, "x.lod": [0, 1]}), "'x' is a scalar"),
        (lambda model: Predictor(model, sample={"x": [1, 2], "x.lod": [0, 3]}), "from 0 to 2"),
        (lambda model: Predictor(model).collect_shapes({"x": [1, 2], "x.lod": [0, 3]}), "from 0 to 2"),
    ],
)
def test_offsets_are_checked_on_every_path(packed, use, message):
    with pytest.raises(distinfer.Refused, match=message):
        use(packed)


def test_shape_ranges_of_sequences(packed):
    shapes, batch = {"x": {"min": [1], "max": [64]}, "x.lod": {"min": [2], "max": [9]}}, {"x": [1, 2], "x.lod": [0, 2]}
    predictor = Predictor(packed, device="cpu", precision="auto", shapes=shapes)
    assert predictor.run(batch)["y"].tolist() == [-1, -2]
    with pytest.raises(distinfer.Refused, match="a job pads them"):
        envelope_of(given_ranges(predictor.settings.shapes), {"x": X})


def test_names_types_and_sources(chain):
    for predictor in (Predictor(chain), Predictor(Path(chain).read_bytes()), Predictor({"path": chain})):
        assert [(spec.name, spec.dtype, spec.shape) for spec in predictor.inputs.values()] == [
            ("x", "float32", (None, 4))
        ]
        assert list(predictor.outputs) == ["y"]
        for given in (X, X.astype(float), X.tolist(), X[::-1].copy()[::-1]):
            close(predictor.run({"x": given})["y"], Y)
        close(predictor.run([X])["y"], Y)


def test_arrays_reach_the_backend_without_a_copy(work, monkeypatch):
    seen, run = [], cpu.Session.run
    monkeypatch.setattr(cpu.Session, "run", lambda self, inputs: seen.extend(inputs) or run(self, inputs))
    predictor = Predictor(models.from_text(work / "m.onnx", "(float[N] x) => (float[N] y) { y = Neg(x) }"))
    arrow = pa.array(flat := X.ravel())
    for given in (flat, arrow):
        close(predictor.run({"x": given})["y"], -flat)
    assert [array.ctypes.data for array in seen] == [flat.ctypes.data, arrow.buffers()[1].address]


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ({"X": X}, None, "no tensor 'X'; did you mean 'x'"),
        ({}, None, "'y' cannot be computed without 'x'"),
        ({"x": X}, ["yy"], "no tensor 'yy'; did you mean 'y'"),
        ({"x": X[:, :3]}, None, r"'x' is float32\[\?, 4\], but got the shape \[5, 3\]"),
        ({"x": X.astype(float) * 1e300}, None, "'x' has a value that float32 cannot hold"),
        ({"x": [["a"] * 4]}, None, "but got <U1"),
        ({"x": [[1], [1, 2]]}, None, "'x' is no tensor"),
        ({"x": X + 1j}, None, "but got complex"),
        ({"x": np.zeros((1, 4), "datetime64[s]")}, None, "but got datetime64"),
        (X, None, "a batch is a mapping from names to tensors, or a list of 'x'"),
        ([X, X], None, "a batch is a mapping"),
    ],
)
def test_bad_input_is_named(chain, inputs, outputs, message):
    with pytest.raises(distinfer.Refused, match=message):
        Predictor(chain).run(inputs, outputs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precison": "fp16"}, "unknown key 'precison'; did you mean 'precision'"),
        ({"passes": {"drop": ["simplfy"]}}, r"passes\.drop\.0: unknown value 'simplfy'; did you mean 'simplify'"),
        ({"shapes": {"x": {"min": [2, 4], "max": [1, 4]}}}, "shapes.x: expected min <= opt <= max"),
        ({"onnxruntime": {"providers": ["CPUProvider"]}, "sample": {"x": X}}, "did you mean 'CPUExecutionProvider'"),
        ({"onnxruntime": {"providers": [{"CPUProvider": {}}]}, "sample": {"x": X}}, "did you mean 'CPUExec"),
        ({"onnxruntime": {"providers": [[]]}}, "expected a provider's name"),
        ({"shapes": "absent.pbtxt"}, "cannot read"),
        ({"shapes": {"zz": {"min": [1], "max": [1]}}}, "no input of the model has a range"),
        ({"operators": {"Relu": abs}}, "no custom operator 'Relu'"),
        ({"operators": [abs]}, "operators: expected a mapping"),
        ({"sample": X}, "sample: expected a mapping"),
        ({"sample": {"h": X}}, "sample: a batch lacks 'x'"),
        ({"params": b"0"}, "both as bytes, or both as paths"),
        ({"operators": {"a.B": "nowhere:f"}}, "neither a function nor 'module:function'"),
        ({"precision": "int8", "tolerance": 1e-6, "sample": {"x": X}}, "int8 on .* failed the check: y: error"),
    ],
)
def test_bad_setting_is_named(chain, settings, message):
    with pytest.raises(distinfer.Refused, match=message):
        Predictor(chain, **settings)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda path: Predictor(None), "model: expected a path"),
        (lambda path: Predictor(onnx.load(path)), "SerializeToString"),
        (lambda path: Predictor(b"0", path), "both as bytes"),
        (lambda path: Predictor(path).clone(stream="a"), "stream: expected a handle"),
        (lambda path: Predictor(path).collect_shapes([{}]), "a batch lacks 'x'"),
        (lambda path: Predictor(path, device="cpu").save(Path(path, "below")), "cannot write"),
    ],
)
def test_bad_call_is_named(chain, use, message):
    with pytest.raises(distinfer.Refused, match=message):
        use(chain)


def test_inner_tensors_and_hook(chain):
    predictor, seen = Predictor(chain), []
    found = predictor.run({"x": X}, ["h", "y", "x"])
    close(list(found.values()), [X @ W, Y, X])
    close(predictor.run({"r": X}, ["d"])["d"], 2 * X)
    close(Predictor(chain, inputs=["h"], outputs=["r"]).run({"h": X})["r"], np.maximum(X, 0))
    close(predictor.run({"x": X}, hook=lambda *given: seen.append(given))["y"], Y)
    assert [(operator, *outputs) for _, operator, outputs in seen] == [
        ("MatMul", "h"),
        ("Relu", "r"),
        ("Add", "d"),
        ("Tanh", "y"),
    ]
    close(seen[0][2]["h"], X @ W)


def test_clones_and_pools_share_weights_and_run_at_once(chain, monkeypatch):
    together, opened, run, load = threading.Barrier(4, timeout=20), [], cpu.Session.run, cpu._open
    monkeypatch.setattr(cpu, "_open", lambda *given: opened.append(1) or load(*given))
    monkeypatch.setattr(cpu.Session, "run", lambda *given: (together.wait(), run(*given))[1])
    first = Predictor(chain, threads=1)
    with ThreadPoolExecutor(4) as threads:
        for found in threads.map(lambda own: own.run({"x": X}), [first, first.clone(), *[first.pool(2)] * 2]):
            close(found["y"], Y)
    assert (len(opened), "1 threads" in first.summary()) == (1, True)


def test_shrink_memory(work):
    graph = "(float[N, 1] x) => (float[N, 1] y) { a = Mul(x, wide)  b = Sin(a)  y = ReduceMax(b, last) }"
    predictor = Predictor(models.from_text(work / "m.onnx", graph, wide=np.ones(4096, np.float32), last=[1]))
    predictor.run({"x": np.ones((3000, 1), np.float32)})
    before = psutil.Process().memory_info().rss
    predictor.shrink_memory()
    assert before - psutil.Process().memory_info().rss > 40e6
    close(predictor.run({"x": X[:, :1]})["y"], np.sin(X[:, :1]))


def test_shrinking_beside_a_running_pool(work):
    graph = "(float[N, 512] x) => (float[N, 512] y) { h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, w) }"
    batch = {"x": RANDOM.standard_normal((512, 512), np.float32)}
    first = Predictor(models.from_text(work / "m.onnx", graph, w=batch["x"]), backend="openvino", sample=batch)
    pool = first.pool(4)
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(lambda: [pool.run(batch) for _ in range(20)])
        while not running.done():
            first.shrink_memory()
    pool.shrink_memory()
    assert (len(running.result()), first._built().engine.lanes) == (20, 1)


def test_shrinking_after_the_cache_was_cleared(work, chain, monkeypatch):
    monkeypatch.setenv("DISTINFER_CACHE", str(work / "own cache"))
    predictor = Predictor(chain, device="cpu")
    shutil.rmtree(work / "own cache")
    with pytest.raises(distinfer.Refused, match="has left the cache"):
        predictor.shrink_memory()
    close(predictor.run({"x": X})["y"], Y)


@pytest.mark.parametrize("rival_seconds", [1.0, 2.0])
def test_branches_run_side_by_side_only_where_that_is_faster(chain, monkeypatch, rival_seconds):
    monkeypatch.setattr(cpu, "_RACE_AFTER", 0)
    monkeypatch.setattr(cpu.Session, "_seconds", lambda self, inputs, rival: rival_seconds if rival else 2.0)
    predictor = Predictor(chain, threads=2)
    for _ in range(2):
        close(predictor.run({"x": X})["y"], Y)
    (session,) = predictor._built().engine.loaded
    assert (
        session._session.get_session_options().execution_mode.name
        == ["ORT_SEQUENTIAL", "ORT_PARALLEL"][rival_seconds < 2]
    )


def test_passes_are_listed_dropped_added_and_drawn(work, chain):
    def rename(program):
        program.graph[0].name = 'a "quoted" \\ name'
        return 1

    def passes(**options):
        return Predictor(chain, backend="native", sample={"x": X}, passes=options).passes

    assert passes()["fuse linear"] == 1
    assert passes().keys() - passes(drop=["fuse linear"]).keys() == {"fuse linear"}
    assert list(passes(level=0)) == ["remove unused", "infer shapes", "place weights", "partition"]
    assert list(passes(level=1, add=[rename], dump=work / "dots"))[:3] == [
        f"{__name__}:rename",
        "remove unused",
        "simplify",
    ]
    drawings = sorted((work / "dots").iterdir())
    assert [path.name for path in drawings[:2]] == ["00-tests-test-predictor-rename.dot", "01-remove-unused.dot"]
    assert 'node0 -> node1 [label="h\\nfloat32[?, 4]"]' in drawings[-1].read_text()


def test_pass_that_changes_values_fails_the_check(chain):
    def spoil(program):
        program.graph[-1].op_type = "Sin"

    with pytest.raises(distinfer.Refused, match=r"the pass '.*:spoil' failed the check: y"):
        Predictor(chain, passes={"add": [lambda program: 0, spoil]}).run({"x": X})


def test_passes_of_one_name_all_run(chain):
    passes = Predictor(chain, sample={"x": X}, passes={"add": [lambda program: 7, lambda program: 8]}).passes
    assert list(passes.values())[:2] == [7, 8]


@pytest.mark.parametrize(
    ("kind", "last"),
    [
        ("seq(float[4])", "SplitToSequence<keepdims = 0>(h)"),
        ("seq(map(int64, float))", "ai.onnx.ml.ZipMap<classlabels_int64s = [1, 2, 3, 4]>(h)"),
    ],
)
def test_sequences_and_maps_are_checked(kind, last):
    def spoil(program):
        program.graph[0].op_type = "Sin"

    head = '<ir_version: 9, opset_import: ["": 19, "ai.onnx.ml": 3]>'
    model = onnx.parser.parse_model(f"{head} g (float[N, 4] x) => ({kind} y) {{ h = Tanh(x)  y = {last} }}")
    predictor = Predictor(model.SerializeToString(), sample={"x": X}, low_precision={"io": True})
    assert len(predictor.run({"x": X})["y"]) == len(X)
    with pytest.raises(distinfer.Refused, match="failed the check"):
        Predictor(model.SerializeToString(), sample={"x": X}, passes={"add": spoil})


def test_sequence_input(work):
    graph = "(seq(float[M]) s) => (float[K] y) { y = ConcatFromSequence<axis = 0>(s) }"
    predictor = Predictor(model := models.from_text(work / "m.onnx", graph), device="cpu")
    assert predictor.run({"s": [[1, 2], [3]]})["y"].tolist() == [1, 2, 3]
    with pytest.raises(distinfer.Refused, match="'s' is a sequence; give a list"):
        predictor.run({"s": X})
    with pytest.raises(distinfer.Refused, match="'s' is a sequence, which needs"):
        Predictor(model, backend="native").run({"s": [[1]]})


def test_strings(work):
    predictor = Predictor(models.from_text(work / "m.onnx", "(string[N] x) => (string[N] y) { y = Identity(x) }"))
    for given in (["é", "a"], ["é".encode(), "a"], np.array(["é".encode(), b"a"], object), np.array(["é", "a"])):
        assert predictor.run({"x": given})["y"].tolist() == ["é", "a"]
    for given, message in (([None], "got NoneType"), (["a", 1], "got int"), ([b"\xff"], "not UTF-8")):
        with pytest.raises(distinfer.Refused, match=message):
            predictor.run({"x": np.array(given, object)})


@pytest.mark.parametrize("warm_up", [X * 0, X * 0 + 1, X[:0]], ids=["zeros", "ones", "empty"])
def test_warm_up_is_not_the_sample(chain, warm_up):
    predictor = Predictor(chain, device="cpu", precision="int8", tolerance=0.5)
    with pytest.warns(UserWarning, match="cannot be the sample"):
        close(predictor.run({"x": warm_up})["y"], np.tanh(np.maximum(warm_up @ W, 0) * 2))
    predictor.run({"x": X * 10})
    assert "fallbacks" not in predictor.summary()
    with pytest.raises(distinfer.Refused, match="empty or constant"):
        Predictor(chain, precision="int8", sample={"x": warm_up})


def test_low_precision_hands_odd_batches_to_the_plain_model(chain):
    predictor = Predictor(chain, backend="native", precision="fp16", outputs=["d"])
    assert 1e-5 < worst_row(predictor.run({"x": X})["d"], 2 * np.maximum(X @ W, 0)) < 3e-3
    with pytest.warns(UserWarning, match="the plain model ran a batch") as warned:
        found = [own.run({"x": X * 1e6})["d"] for own in (predictor, predictor.clone())]
    assert worst_row(found[1], 2e6 * np.maximum(X @ W, 0)) < 1e-5
    assert (len(warned), "the plain model ran 2 of" in predictor.summary()) == (1, True)
    assert Predictor(chain, low_precision={"io": True}).run({"x": X.astype(np.float16)})["y"].dtype == np.float16


def test_auto_times_each_candidate(chain):
    summary = Predictor(chain, precision="auto", sample=[{"x": X}, {"x": -X}]).summary()
    assert (summary.count("chosen"), "int8 on ONNX Runtime" in summary) == (1, True)


@pytest.mark.parametrize("settings", [{}, {"backend": "native", "precision": "fp16"}])
def test_saved_predictor_loads_without_analysis(work, chain, monkeypatch, settings):
    (first := Predictor(chain, sample={"x": X}, **settings)).save(work / "saved")
    with pytest.raises(distinfer.Refused, match="not an empty folder"):
        first.save(work / "saved")
    Path(chain).unlink()
    (work / "saved/optimised/.DS_Store").touch()
    with monkeypatch.context() as patch:
        patch.setenv("DISTINFER_CACHE", str(work / "other cache"))
        patch.setattr(Analysis, "plan", None)
        for same in ({}, {"device": "cpu", "threads": 1, "outputs": ["y"], **settings}):
            assert (Predictor(work / "saved", **same).run({"x": X})["y"] == first.run({"x": X})["y"]).all()
    analysed, plan = [], Analysis.plan
    monkeypatch.setattr(Analysis, "plan", lambda *given: analysed.append(1) or plan(*given))
    for release, other in ((distinfer.__version__, {"passes": {"level": 1}}), ("a later one", {})):
        analysed.clear()
        monkeypatch.setattr(distinfer, "__version__", release)
        close(Predictor(work / "saved", **other).run({"x": X})["y"], Y, 1e-2)
        assert analysed


def test_damaged_folder_is_refused(work, chain, monkeypatch):
    Predictor(chain, device="cpu").save(work / "saved")
    monkeypatch.setenv("DISTINFER_CACHE", str(work / "other cache"))
    shutil.rmtree(work / "saved/optimised")
    with pytest.raises(distinfer.Refused, match="is missing"):
        Predictor(work / "saved")
    index = work / "saved/predictor.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"outcome": {}}))
    with pytest.raises(distinfer.Refused, match=r"predictor\.json is damaged"):
        Predictor(work / "saved")


def test_custom_operator_is_saved_and_timed(work, monkeypatch):
    options = {"device": "cpu", "operators": {"com.microsoft.Shift": lambda x, w, by: x @ w + by}}
    Predictor(models.from_text(work / "m.onnx", CUSTOM, w=W), **options).save(work / "saved")
    monkeypatch.setattr(Analysis, "plan", None)
    (loaded,) = Predictor(work / "saved", **options)._built().engine.loaded
    assert [own.operator for own in loaded.time_operators([X], None)] == ["Neg", "Shift", "Relu"]


def test_shape_ranges_are_collected_and_given(work, chain, tensorrt, monkeypatch):
    seen, plan = [], Analysis.plan
    monkeypatch.setattr(Analysis, "plan", lambda self, *given: seen.append(self.workload) or plan(self, *given))
    batches = [{"x": X[:rows]} for rows in (1, 3, 3, 5)]
    ranges = Predictor(chain).collect_shapes(batches, work / "ranges.pbtxt")
    assert ranges["x"] == ranges["d"] == {"min": [1, 4], "opt": [3, 4], "max": [5, 4]}
    for shapes in ("ranges.pbtxt", {"x": ranges["x"]}):
        Predictor(chain, device="cpu", shapes=work / shapes if isinstance(shapes, str) else shapes, sample={"x": X[:2]})
        assert [corner.shapes["x"] for corner in seen[-1].envelopes[0].corners] == [(1, 4), (3, 4), (5, 4)]
        work.define(chain, {"x": list(X)}, shapes=shapes, device="gpu")
        ((profile,),) = [partition.profiles for partition in distinfer.plan(work.file).plan.partitions]
        assert list(vars(profile["x"].shape).values()) == [(1, 4), (3, 4), (5, 4)]


@pytest.mark.parametrize("parallel", [{}, {"pipeline": 2}], ids=["one rank", "two stages"])
def test_custom_operator(work, threads, parallel):
    model, expected = models.from_text(work / "m.onnx", CUSTOM, w=W), np.maximum(-X @ W + 2, 0)
    close(Predictor(model, operators={"com.microsoft.Shift": lambda x, w, by: x @ w + by}).run({"x": X})["y"], expected)
    (work / "own.py").write_text("def shift(x, w, by):\n    return x @ w + by\n")
    result = work.score(model, {"x": list(X)}, operators={"com.microsoft.Shift": "own:shift"}, parallel=parallel)
    close(result["y"].to_pylist(), expected)
    (work / "own.py").write_text("def shift(x, w, by):\n    return x @ w - by\n")
    with pytest.raises(distinfer.Refused, match="the code of the operators or passes changed"):
        work.submit()


def test_job_reaches_the_passes_and_providers(work, chain):
    (work / "own.py").write_text("def count(program):\n    return len(program.graph)\n")
    passes = {"add": ["own:count"], "drop": ["simplify"], "dump": "dots"}
    result = work.score(
        chain, {"x": list(X)}, passes=passes, threads=1, onnxruntime={"providers": "CPUExecutionProvider"}
    )
    close(result["y"].to_pylist(), Y)
    ran = {report.name: report.changes for report in distinfer.plan(work.file).plan.passes}
    assert (ran["own:count"], "simplify" in ran, work.summary.backends) == (5, False, ["providers"])
    assert (work / "dots/01-own-count.dot").exists()


PLUGIN = """
import numpy as np
from distinfer.backends.base import Loaded

class Tanh(Loaded):
    identity, on_gpu, needs_shapes = "tanh 1", False, False
    def __init__(self, cache, cores): pass
    def accepts(self, node): return node.op_type == "Tanh"
    def passes(self, lowering): return {}
    def refusals(self, partition): return {}
    def load(self, partition): return self
    def open(self, stream): return lambda arrays: [np.tanh(arrays[0])]
"""


def test_backend_of_another_package(work, chain, monkeypatch):
    (info := work / "site/only_tanh-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: only_tanh\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[distinfer.backends]\ntanh = only_tanh:Tanh\n")
    (work / "site/only_tanh.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(work / "site")
    options = {"backend": "tanh", "partition": {"min_nodes": 1}}
    close(work.score(chain, {"x": list(X)}, **options)["y"].to_pylist(), Y)
    assert work.summary.backends == ["onnxruntime", "tanh"]
    close(Predictor(chain, **options).run({"x": X})["y"], Y)


@pytest.mark.parametrize("backend", ["onnxruntime", "native", "openvino"])
def test_profile(work, encoder, backend):
    work.define(encoder, {"text": data.texts(100, 8, 30)}, backend=backend, **EMBED)
    found = distinfer.profile(work.file, trace=work / "trace.json")
    assert (found.rows, list(found.steps)) == (100, ["read", "encode", "batch", "run", "decode", "write"])
    assert 0 < sum(found.partitions.values()) <= found.steps["run"]
    assert found.operators[f"0 on {backend}"].keys() & {"MatMul", "Linear", "FullyConnected"}
    events = json.loads((work / "trace.json").read_text())["traceEvents"]
    assert {event["cat"] for event in events if event["ph"] == "X"} == {"step", "partition", "operator"}
    assert not work.output.exists()
