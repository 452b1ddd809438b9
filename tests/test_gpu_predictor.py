"""distinfer.Predictor on a GPU."""

import numpy as np
import pytest

import distinfer
from tests.support import data, reference
from tests.support.jobs import FEATURES

X = np.random.default_rng(0).standard_normal((6, 32), np.float32)


@pytest.mark.parametrize("backend", ["tensorrt", "native"])
def test_cupy_arrays_stay_on_the_gpu_and_on_the_callers_stream(gpu, mlp, backend):
    import cupy

    stream, expected = cupy.cuda.Stream(non_blocking=True), reference.session(mlp).run(None, {"x": X})[0]
    ranges = {"x": {"min": [1, 32], "max": [8, 32]}}
    predictor = distinfer.Predictor(
        mlp, device="gpu", backend=backend, precision="fp16", shapes=ranges, stream=stream.ptr
    )
    for rows in (6, 6, 6, 2):
        found = predictor.run({"x": cupy.asarray(X[:rows])})["score"]
        assert isinstance(found, cupy.ndarray)
        np.testing.assert_allclose(found.get(), expected[:rows], atol=1e-2)
    far = predictor.run({"x": cupy.asarray(X * 1e6)})["score"]
    np.testing.assert_allclose(far.get(), reference.session(mlp).run(None, {"x": X * 1e6})[0], rtol=1e-4)
    predictor.shrink_memory()
    for own in (predictor, predictor.clone()):
        np.testing.assert_allclose(own.run({"x": X})["score"], expected, atol=1e-2)
    assert [bool(engine["Layers"]) for engine in predictor.layer_information()] == [True] * (backend == "tensorrt")
    assert gpu == "real" or (cupy.calls["stream 1"] and cupy.calls["free"])


@pytest.mark.parametrize("backend", ["tensorrt", "native"])
def test_profile_shows_the_copies(gpu, work, mlp, backend):
    found = distinfer.profile(work.define(mlp, data.features(100), feed=FEATURES, device="gpu", backend=backend).file)
    assert found.partitions.keys() == {"upload", f"0 on {backend}", "download"}
    assert sum(found.operators[f"0 on {backend}"].values()) > 0
