"""The jobs that scripts/bench runs, with the fastest settings that we found for each peer."""

import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from benchmarks import materials
from tests.support import data, models
from tests.support.jobs import FEATURES

RAY_DATA, DAFT = "Ray Data", "Daft"
MODULES = {RAY_DATA: "benchmarks.peers.ray_data", DAFT: "benchmarks.peers.daft_frames"}
BARE = "benchmarks.peers.bare"


@dataclass(frozen=True)
class Workload:
    kind: str
    rows: int
    files: int
    table: Callable[[int], pa.Table]
    model: Callable[[Path], Path]
    keys: dict  # of the job file
    ours: dict[str, tuple[str, ...]]  # overrides, by title
    task: dict  # what all peers share
    peers: dict[str, dict]  # and what each sets besides
    tolerance: float = 1e-3  # a row's relative error, or the share of classes that may differ


def on_cpus(cores: int) -> dict[str, Workload]:
    whole_files = {"rows_a_call": None, "settings": {"override_num_blocks": max(8, cores)}}
    return {
        "tabular": Workload(
            "tabular",
            8_000_000,
            8,
            data.features,
            lambda folder: Path(models.mlp(folder / "model.onnx")).parent,
            {"feed": FEATURES, "device": "cpu"},
            {"distinfer": (), "distinfer on Ray": ("cluster=local",)},
            {"columns": FEATURES[0]["columns"], "rows_a_call": 65_536, "batch": 4096, "workers": cores},
            {
                RAY_DATA: whole_files,
                DAFT: {"settings": {"scantask_max_parallel": cores, "default_morsel_size": 65_536}},
            },
        ),
        "text": Workload(
            "text",
            16_000,
            8,
            materials.texts,
            lambda folder: materials.minilm(),
            materials.EMBED | {"device": "cpu"},
            {"distinfer": (), "distinfer, auto": ("precision=auto",)},
            {"columns": ["text"], "rows_a_call": 2000, "batch": 512, "workers": cores},
            {RAY_DATA: whole_files, DAFT: {}},
        ),
        "images": Workload(
            "images",
            2_000,
            8,
            materials.photos,
            materials.resnet50,
            materials.CLASSIFY | {"device": "cpu"},
            {"distinfer": ()},
            {"columns": ["image"], "rows_a_call": 16, "batch": 2, "workers": cores},
            {RAY_DATA: whole_files, DAFT: {}},
        ),
    }


def on_a_gpu(device: str, torch_python: str) -> dict[str, Workload]:
    """With random weights, which PyTorch runs for the peers. `device` is "cpu" for a rehearsal."""

    def exported(name: str, folder: Path) -> Path:
        folder.mkdir()
        shutil.copy(materials.minilm() / "tokenizer.json", folder)
        script = Path(__file__).with_name("torch_rival.py")
        subprocess.run([torch_python, "-W", "ignore", script, name, folder, device], check=True)
        return folder

    ours = {"distinfer": ("precision=fp16", f"device={'gpu' if device == 'cuda' else 'cpu'}")}
    image = {"image": "image", "resize": 256, "crop": 224}
    return {
        "gpu-text": Workload(
            "text",
            1_000_000,
            120,
            materials.texts,
            lambda folder: exported("MiniLM", folder),
            materials.EMBED,
            ours,
            {"columns": ["text"], "rows_a_call": 8192, "batch": 32_768, "workers": 6, "torch": device},
            {RAY_DATA: {"settings": {"override_num_blocks": 120}}, DAFT: {}},
            0.02,
        ),
        "gpu-images": Workload(
            "images",
            128_000,
            128,
            materials.photos,
            lambda folder: exported("ResNet-50", folder),
            materials.CLASSIFY | {"feed": [image]},
            ours,
            {"columns": ["image"], "rows_a_call": 256, "batch": 256, "workers": 2, "torch": device},
            {RAY_DATA: {"settings": {"override_num_blocks": 128}}, DAFT: {}},
            0.05,
        ),
    }
