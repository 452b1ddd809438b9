import os
from pathlib import Path

import pytest

from distinfer.backends import devices  # importing distinfer first switches telemetry off
from tests.support import models, stand_in_gpu
from tests.support.jobs import Workspace

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("RAY_ADDRESS", None)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="use the large inputs, which take several minutes more")


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTINFER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return Workspace(tmp_path / "work")


@pytest.fixture(scope="session")
def mlp(tmp_path_factory):
    return models.mlp(tmp_path_factory.mktemp("mlp") / "mlp.onnx")


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return models.encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    return models.resnet(tmp_path_factory.mktemp("resnet"))


@pytest.fixture(scope="session")
def minilm_folder():
    import huggingface_hub

    return Path(
        huggingface_hub.snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "onnx/model.onnx"])
    )


@pytest.fixture
def tensorrt():
    if not devices.tensorrt_module():
        assert not os.environ.get("CI"), "CI must test against TensorRT's real builder"
        pytest.skip("TensorRT is not installed")


@pytest.fixture
def stand_in(tensorrt, monkeypatch):
    return stand_in_gpu.install(monkeypatch)


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """Each GPU test runs on the real one, and is rehearsed everywhere on a stand-in."""
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    elif not devices.count_gpus() or devices.missing_gpu_libraries():
        pytest.skip("needs an NVIDIA GPU, CuPy and TensorRT")
    return request.param
