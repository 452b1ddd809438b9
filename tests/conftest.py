import os
from contextlib import nullcontext
from pathlib import Path

import pytest

from distinfer.backends import devices  # importing distinfer first switches telemetry off
from tests.support import faulty_proxy, models, object_store, ray_cluster, thread_ranks
from tests.support import stand_in as stand_in_gpu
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
def threads(monkeypatch):
    """Ranks run as threads of this process, which is quick enough for many cases. Other tests use Ray."""
    return thread_ranks.install(monkeypatch)


@pytest.fixture(scope="session")
def running_cluster(tmp_path_factory):
    """Its workers have a cache of their own, so artefacts must be carried."""
    with ray_cluster.running(tmp_path_factory.mktemp("cluster_cache")) as address_and_token:
        yield address_and_token


@pytest.fixture
def address(running_cluster, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", running_cluster[1])
    return running_cluster[0]


@pytest.fixture(scope="session", autouse=True)
def starting_s3_server(request, tmp_path_factory):
    """SeaweedFS holds writes back for its first 15 s, so it starts while earlier tests run."""
    is_needed = any("s3_server" in item.fixturenames for item in request.session.items)
    with object_store.running(tmp_path_factory.mktemp("s3")) if is_needed else nullcontext() as bucket:
        yield bucket


@pytest.fixture(scope="session")
def s3_server(starting_s3_server):
    return starting_s3_server.create()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An empty bucket, with the server and its credentials in the usual variables."""
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
        monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3_server.clear()
    return s3_server


@pytest.fixture
def proxy(s3, monkeypatch):
    """Stands between distinfer and the bucket `s3`."""
    with faulty_proxy.running(s3.endpoint) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        yield running


@pytest.fixture
def double(work):
    return models.from_text(work / "m.onnx", "(float[N] x) => (float[N] y) { y = Add(x, x) }")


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
