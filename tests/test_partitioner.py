import random
from pathlib import Path

import numpy as np
import pytest

from distinfer.analysis.observer import Example
from distinfer.analysis.passes import Analysis
from distinfer.analysis.shape_ranges import Envelope, Workload
from distinfer.backends.onnxruntime import OnnxRuntime, Setup
from distinfer.cache import Cache
from distinfer.job.settings import Partitioning
from distinfer.models.onnx_file import load_onnx
from distinfer.program.edits import Edits, Tail
from distinfer.program.schedule import schedule
from distinfer.runtime.executor import Executor
from tests.support import models, reference
from tests.support.random_graphs import random_graph, random_inputs

CHAIN = "(float[N, 4] x, float[N, 4] z) => (float[N, 4] y) { %s }"


class OnDevice:
    """Marks an array, so that reading it on the wrong side fails."""

    def __init__(self, array):
        self.array = array


class Device:
    """Accepts the nodes that `rule` says, and stands in for its stream too."""

    name, on_gpu, needs_shapes = "device", True, True

    def __init__(self, rule):
        self.accepts = rule

    def passes(self, lowering):
        return {}

    def refusals(self, partition):
        return {}

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass

    def upload(self, arrays):
        assert all(isinstance(array, np.ndarray) for array in arrays)
        return [OnDevice(array) for array in arrays]

    def mark(self):
        return lambda: None

    def download(self, arrays, wait=True):
        return [marked.array for marked in arrays]


def analyse(path, outputs, device, **options):
    cache = Cache()
    cpu, row = OnnxRuntime(cache, Setup()), {name: array[0] for name, array in random_inputs(1).items()}
    envelope = Envelope(Example(row, 1), Example(row, 4), Example(row, 16))
    edits = Edits(tuple(Tail(name, name) for name in outputs))
    analysis = Analysis(
        edits,
        [device, cpu],
        Workload([envelope], envelope.typical, envelope.high),
        cpu.evaluate,
        cache,
        partitioning=Partitioning(**options),
    )
    return analysis.plan([load_onnx(Path(path))[0]]).ranks[0]


def execute(plan, device, inputs):
    def kernel(partition):
        run = OnnxRuntime(Cache(), Setup()).load(partition).run

        def on_device(arrays):
            for name, array in zip(partition.inputs, device.download(arrays), strict=True):
                assert partition.profiles[0][name].shape.holds(array.shape)
            return device.upload(run(device.download(arrays)))

        return on_device if partition.on_gpu else run

    return Executor([kernel(p) for p in plan.partitions], device).start(schedule(plan, plan.outputs), inputs)()


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_partition_without_cycles_and_keep_their_values(tmp_path, seed):
    outputs = random_graph(tmp_path / "m.onnx", seed)
    chance, accepted, min_nodes = random.Random(seed), {}, seed % 4 + 1
    share = chance.choice([0.3, 0.6, 0.9])
    device = Device(lambda node: accepted.setdefault(node.name, chance.random() < share))
    plan = analyse(tmp_path / "m.onnx", outputs, device, min_nodes=min_nodes)

    available = set(plan.inputs)
    for partition in plan.partitions:
        assert available >= set(partition.inputs)
        available |= set(partition.outputs)
        if partition.on_gpu:
            nodes = load_onnx(Cache().require(partition.graph) / "model.onnx")[0].graph
            assert all(accepted[node.name] for node in nodes)
            assert len(nodes) >= min_nodes or len(plan.partitions) == 1
    sides = [partition.on_gpu for partition in plan.partitions]
    assert sides[1:] == [not side for side in sides[:-1]]
    assert sum(sum(partition.operators.values()) for partition in plan.partitions) == len(accepted)

    inputs = random_inputs(16, seed)
    actual = execute(plan, device, inputs)
    for name, expected in zip(outputs, reference.session(tmp_path / "m.onnx").run(outputs, inputs), strict=True):
        np.testing.assert_allclose(actual[f"fetch/{name}/value"], expected, rtol=1e-5, atol=1e-5)


def operators(tmp_path, body, rule=lambda node: node.op_type != "Sin", **options):
    plan = analyse(models.from_text(tmp_path / "m.onnx", CHAIN % body), ["y"], Device(rule), **options)
    return [(partition.backend, sorted(partition.operators)) for partition in plan.partitions]


def test_merging_round_a_refused_node_would_be_a_cycle(tmp_path):
    assert operators(tmp_path, "a = Relu(x)  b = Sin(a)  c = Neg(a)  y = Add(b, c)", min_nodes=1) == [
        ("device", ["Neg", "Relu"]),
        ("onnxruntime", ["Sin"]),
        ("device", ["Add"]),
    ]


def test_starting_on_the_cpu_saves_a_partition(tmp_path):
    assert operators(tmp_path, "a = Relu(x)  b = Sin(z)  y = Add(a, b)", min_nodes=1) == [
        ("onnxruntime", ["Sin"]),
        ("device", ["Add", "Relu"]),
    ]


def test_small_groups_go_to_the_next_backend(tmp_path):
    body = "a = Relu(x)  b = Sin(a)  c = Neg(b)  d = Abs(c)  y = Tanh(d)"
    assert operators(tmp_path, body) == [("onnxruntime", ["Relu", "Sin"]), ("device", ["Abs", "Neg", "Tanh"])]
    assert operators(tmp_path, "y = Relu(x)") == [("device", ["Relu"])]


def test_excluded_operators_and_tensors(tmp_path):
    body = "a = Relu(x)  b = Neg(a)  c = Abs(b)  y = Tanh(c)"
    assert operators(tmp_path, body, min_nodes=1, exclude_ops=["Neg"])[1] == ("onnxruntime", ["Neg"])
    assert operators(tmp_path, body, min_nodes=1, exclude_tensors=["b"])[1] == ("onnxruntime", ["Abs", "Neg"])
    assert operators(tmp_path, body, min_nodes=1, exclude_tensors=["y"])[1] == ("onnxruntime", ["Tanh"])


def test_each_tensor_is_copied_once_and_freed_after_its_last_reader(tmp_path):
    body = "a = Relu(x)  b = Sin(a)  c = Add(b, x)  d = Sin(c)  e = Add(d, x)  y = Add(e, a)"
    plan = analyse(
        models.from_text(tmp_path / "m.onnx", CHAIN % body), ["y"], Device(lambda n: n.op_type != "Sin"), min_nodes=1
    )
    steps = schedule(plan, plan.outputs)
    copied = [steps.slots[slot] for step in steps.instructions if step.action != "run" for slot in step.reads]
    assert copied == ["x", "a", "b", "c", "d", "fetch/y/value"]
    live = set(steps.inputs.values())
    for step in steps.instructions:
        assert live >= set(step.reads)
        live = (live | set(step.writes)) - set(step.frees)
    assert live == set(steps.outputs.values())
