"""Runs an imported program with plain ONNX Runtime, and compares with what Paddle gave."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime


def run(program, inputs):
    model = ir.to_proto(program)
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    results = session.run(None, {value.name: inputs[value.name] for value in session.get_inputs()})
    return {value.name: result for value, result in zip(session.get_outputs(), results, strict=True)}


def assert_matches(actual, expected, tolerance=1e-4, label=""):
    """Relative to the output's scale. Whole numbers must be equal."""
    actual = np.asarray(actual)
    assert actual.shape == expected.shape, label
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) if expected.dtype.kind == "f" else 0
    np.testing.assert_allclose(
        actual.astype(float), expected.astype(float), rtol=0, atol=tolerance * scale, err_msg=label
    )
