"""ONNX's own node tests, for every node that the native backend accepts."""

import collections
import functools
import pkgutil
import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.backend.test.case import node as node_cases

from distinfer.backends.native.operators import registry
from tests.support import native

CLAIMED = sorted(name for domain, name in registry.OPERATORS if not domain)
# These compute the expected halves step by step in halves, where we sum in fp32 and round once.
LOOSE = {"float16": 4e-3, "bfloat16": 3e-2}


@functools.cache
def cases():
    """By operator. Only the modules of claimed operators are imported, since importing one computes its cases."""
    modules = {name.lower() for name in CLAIMED} | {"greater_equal", "less_equal", "batchnorm", "rangeop"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _, module, _ in pkgutil.iter_modules(node_cases.__path__):
            if module.replace("_", "") in modules or module in modules:
                __import__(f"{node_cases.__name__}.{module}")
    found = collections.defaultdict(list)
    for case in node_cases._NodeTestCases:
        if len(case.model.graph.node) == 1 and registry.accepts(node := ir.from_proto(case.model).graph[0]):
            found[node.op_type].append(case)
    return found


def as_arrays(values):
    return [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values]


def check(case, on_gpu):
    run, _ = native.opened(ir.from_proto(case.model), on_gpu)
    for inputs, outputs in case.data_sets:
        for _ in range(3):  # traced, then captured, then replayed
            for actual, expected in zip(run(as_arrays(inputs)), as_arrays(outputs), strict=True):
                assert (case.name, actual.dtype, actual.shape) == (case.name, expected.dtype, expected.shape)
                if expected.dtype.kind in "biu":
                    np.testing.assert_array_equal(actual, expected, case.name)
                else:
                    rtol = LOOSE.get(expected.dtype.name, case.rtol)
                    atol = LOOSE.get(expected.dtype.name, max(case.atol, 1e-6))
                    np.testing.assert_allclose(
                        actual.astype(float), expected.astype(float), rtol, atol, True, case.name
                    )


@pytest.mark.parametrize("operator", CLAIMED)
def test_on_numpy(operator):
    assert cases()[operator]
    for case in cases()[operator]:
        check(case, on_gpu=False)


def test_on_cupy(gpu, request, record_property):
    """The stand-in compiles each kernel for the CPU, so it takes one case of each operator unless asked for all."""
    every = gpu == "real" or request.config.getoption("--full")
    chosen = [case for operator in CLAIMED for case in cases()[operator][: None if every else 1]]
    record_property("cases", len(chosen))
    for case in chosen:
        check(case, on_gpu=True)
