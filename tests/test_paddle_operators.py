"""Each lowering against what real Paddle computed, or against NumPy where no Paddle that installs has the operator."""

import re
from pathlib import Path

import numpy as np
import pytest

import distinfer
from distinfer.analysis.tensor_parallel.embeddings import find_tables
from distinfer.models.loading import load_program
from distinfer.models.paddle.operators import LOWERINGS
from distinfer.program.rings import format_rings
from tests.paddle import writing
from tests.paddle.recorded import recorded
from tests.paddle.running import assert_matches, run
from tests.paddle.writing import op

RANDOM = np.random.default_rng(0)
X, IMAGE = RANDOM.standard_normal((4, 1, 6), np.float32), RANDOM.standard_normal((2, 2, 3, 4), np.float32)
MANUAL = (Path(__file__).parents[1] / "docs/paddle.md").read_text()


def families(release):
    return sorted({name.partition(",")[0] for name in recorded(release)})


@pytest.mark.parametrize(("release", "family"), [(release, name) for release in (2, 3) for name in families(release)])
def test_as_in_paddle(release, family):
    for name, case in recorded(release).items():
        if name.partition(",")[0] == family:
            outputs = run(load_program(case.program, case.params), case.arrays("in"))
            for output, expected in case.arrays("out").items():
                assert outputs[output].dtype == expected.dtype, name
                assert_matches(outputs[output], expected, 1e-5, name)


def lowered(*operations, **inputs):
    return run(load_program(writing.program(operations, inputs)), inputs)["y"]


PADS = [(0, 0), (0, 0), (1, 2), (0, 3)]
NO_LONGER_IN_PADDLE = [
    (op("squeeze", "x", axes=[1]), X[:, 0]),
    (op("unsqueeze", "x", axes=[0, 2]), X[np.newaxis, :, np.newaxis]),
    (op("flatten", "image", axis=2), IMAGE.reshape(4, 12)),
    (op("one_hot", "ids", depth=3), np.eye(3)[[2, 0]]),
    (op("expand_as", {"X": "ids", "target_tensor": "wide"}), np.tile([[2], [0]], (2, 6))),
    (op("cos_sim", {"X": "x", "Y": "wide"}), X.sum(2) / np.linalg.norm(X, axis=2) / np.sqrt(6)),
    (op("pad2d", "image", paddings=[1, 2, 0, 3], mode="edge"), np.pad(IMAGE, PADS, "edge")),
    (op("pad2d", "image", paddings=[1, 2, 0, 3], pad_value=2.0), np.pad(IMAGE, PADS, constant_values=2)),
    (op("pad2d", "image", paddings=[0, 0, 1, 2], data_format="NHWC"), np.pad(IMAGE, [*PADS[:3], (0, 0)])),
    (op("relu6", "x", threshold=0.5), X.clip(0, 0.5)),
    (op("swish", "x", beta=2.0), X / (1 + np.exp(-2 * X))),
    (op("hard_swish", "x", threshold=1.0, scale=4.0, offset=0.5), X * (X + 0.5).clip(0, 1) / 4),
]


@pytest.mark.parametrize(
    ("operation", "expected"), NO_LONGER_IN_PADDLE, ids=lambda x: x["type"] if isinstance(x, dict) else ""
)
def test_as_in_numpy(operation, expected):
    inputs = {"x": X, "image": IMAGE, "ids": np.array([[2], [0]]), "wide": np.ones((4, 6), np.float32)}
    assert_matches(lowered(operation, **inputs), expected, 1e-5)


@pytest.mark.parametrize("window", ["(2,2,1)", "(2,3,1)", "(1,2,0)"])
def test_empty_windows_outlast_optimisation(window):
    case = recorded(2)[f"poolswithanemptywindow,{window}"]
    outputs = distinfer.Predictor(case.program, case.params, device="cpu").run(case.arrays("in"))
    for name, expected in case.arrays("out").items():
        np.testing.assert_allclose(outputs[name], expected, 1e-5, 1e-6)


def test_negative_id_fails(work):
    lookup, table = op("lookup_table_v2", {"Ids": "ids", "W": "w"}, padding_idx=0), np.tile(X[:, 0], (4, 2))
    model = writing.save(work / "model", [lookup], {"ids": np.array([0])}, {"w": table})
    assert len(find_tables(load_program(model), 2)[0]) == 1  # it can still be shared among ranks
    predictor = distinfer.Predictor(model, device="cpu")
    assert_matches(predictor.run({"ids": [0, 3]})["y"], table[[0, 3]] * [[0], [1]])
    with pytest.raises(distinfer.JobFailed, match="out of data bounds"):
        predictor.run({"ids": [-1]})
    with pytest.raises(distinfer.errors.DistinferError, match="out of data bounds"):
        work.score(model, {"ids": [1, -1, 2]})


def test_all_unsupported_operators_are_named_at_once():
    names = [f"imagined_{number:02}" for number in range(12)]
    with pytest.raises(distinfer.Refused, match=", ".join(f"'{name}'" for name in names)):
        lowered(*(op(name, "x") for name in names), op("relu", "x"), x=X)


@pytest.mark.parametrize(
    ("operations", "message"),
    [
        ([op("relu", "x", sharpness=2)], "'relu' that gives 'y': its attribute sharpness = 2 is not supported"),
        ([op("relu", "x", fuse_activation="tanh")], "its attribute fuse_activation = 'tanh' is not supported"),
        ([op("relu", {"X": "x", "ResidualData": "x"})], "its input 'ResidualData' is not supported"),
        ([op("pad2d", "x", paddings=[0] * 4, mode="mirror")], "mode = 'mirror' is not supported"),
        ([op("dropout", "x", is_test=False)], "export the model in evaluation mode"),
        ([op("dropout", "x", {"Out": "z", "Mask": "y"})], "'y' is an output of 'dropout' that is not supported"),
        ([op("concat", {"X": "x x", "AxisTensor": "x"})], "its 'axis' is computed at run time"),
        ([op("transpose2", "x")], "it has no attribute 'perm'"),
        ([op("sequence_pool", "x")], "it needs sequences, but 'x' has no LoD"),
        ([op("mean", "x", "m"), op("assert", {"Cond": "m"}, {})], "is only known at run time"),
        ([op("relu", "z")], "'z' is no input, parameter or result"),
    ],
)
def test_what_is_not_honoured_is_refused(operations, message):
    with pytest.raises(distinfer.Refused, match=message):
        lowered(*operations, x=X)


def test_bookkeeping_changes_nothing():
    notes = {"op_role": 0, "use_mkldnn": True, "out_threshold": 3.0, "Input0_threshold": 1.0, "Scale_out": 1.0}
    assert_matches(lowered(op("relu", "x", **notes), x=X), X.clip(0))


def test_variable_that_is_written_again_is_named_by_its_last_tensor():
    operations = [op("abs", "x", "a"), op("scale", "a", "a", bias=1.0), op("sqrt", "a")]
    graph = load_program(writing.program(operations, {"x": X})).graph
    assert [(node.op_type, node.outputs[0].name) for node in graph][1:] == [("Add", "a"), ("Sqrt", "y")]


def test_shape_arithmetic_is_folded():
    case = recorded(2)["flatten,start_axis=2,stop_axis=-1"]
    assert {node.op_type for node in load_program(case.program, case.params).graph} == {"Reshape", "Identity"}


def test_quantised_weights_stay_int8():
    case = recorded(2)["dequantize_linear,axis=1,bits=8,stored=True"]
    (node,) = (node for node in load_program(case.program, case.params).graph if node.op_type == "DequantizeLinear")
    assert node.inputs[0].const_value.numpy().dtype == np.int8


def test_the_manuals_own_operator(work):
    (work / "my_operators.py").write_text(re.search(r"```python\n(from distinfer.*?)```", MANUAL, re.DOTALL)[1])
    model = writing.save(work / "model", [op("soft_clip", "x", limit=0.5)], {"x": X})
    result = work.score({"path": model, "operators": "my_operators.py"}, {"x": X.tolist()})
    assert_matches(result["y"].to_pylist(), 0.5 * np.tanh(X / 0.5))
    (work / "my_operators.py").write_text((work / "my_operators.py").read_text().replace("Tanh", "Softsign"))
    with pytest.raises(distinfer.Refused, match="graph or weights changed"):
        work.submit()
    (work / "my_operators.py").write_text("import math")
    with pytest.raises(distinfer.Refused, match="has no function that is marked with @lowering"):
        work.submit()


def test_the_manual_lists_every_operator():
    table = MANUAL.partition("## Operators")[2].partition("\n#")[0]
    assert set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\|.*", table, re.MULTILINE)))) == LOWERINGS.keys()


def collective(kind, **attributes):
    return lambda rank: [op(kind, "own", **attributes)]


def in_two_halves(rank):
    shared = {"num": 2, "ring_id": 0, "peer": 1 - rank}
    send = op("partial_send", "own", {}, id=1 - rank, **shared)
    receive = op("partial_recv", {}, "half", id=rank, out_shape=[4, 1, 6], dtype=5, **shared)
    return [*([send, receive] if rank else [receive, send]), op("partial_allgather", "half", rank=rank, nranks=2)]


@pytest.mark.parametrize(
    ("operations", "expected"),
    [
        (collective("c_allreduce_max"), np.maximum(X, -2 * X)),
        (collective("c_allreduce_min"), np.minimum(X, -2 * X)),
        (collective("c_allreduce_prod"), -2 * X * X),
        (collective("all_reduce", reduce_type=1), np.maximum(X, -2 * X)),
        (collective("c_allgather", nranks=2), np.concatenate([X, -2 * X])),
        (collective("c_reducescatter", nranks=2), -X[:2]),
        (collective("c_broadcast", root=1), -2 * X),
        (in_two_halves, np.concatenate([-2 * X[:2], X[2:]])),
    ],
)
def test_collectives(tmp_path, operations, expected):
    for rank, factor in enumerate((1.0, -2.0)):
        writing.save(tmp_path / f"rank_{rank}", [op("scale", "x", "own", scale=factor), *operations(rank)], {"x": X})
    (tmp_path / "rings.csv").write_text(format_rings({0: (0, 1)}))
    assert_matches(run(load_program(tmp_path), {"x": X})["y"], expected)
