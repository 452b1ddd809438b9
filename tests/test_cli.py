import json
import os
import pty
import subprocess
import sys
import termios

import pytest

from distinfer.backends import devices
from tests.support import data
from tests.support.jobs import EMBED, FEATURES


@pytest.fixture
def job(work, mlp):
    return work.define(mlp, data.features(100), feed=FEATURES, keep=["id"])


def test_summary(job):
    result = job.run()
    assert (result.returncode, result.stderr) == (0, "")
    assert "scored     100 rows in" in result.stdout
    assert "24 rows against the plain fp32 model" in result.stdout


def test_json_with_overrides_on_either_side(job):
    summary = json.loads(job.run("shard.rows=50", "--json", "precision=fp16").stdout)
    wanted = {"rows": 100, "scored_rows": 100, "failed_rows": 0, "precision": "fp16", "ranks": 1}
    assert summary.items() >= wanted.items()
    assert (summary["seconds"] > 0, len(job.parts())) == (True, 2)


def test_mistake_gives_one_line_and_status_2(job):
    result = job.run("keep=[idd]")
    assert (result.returncode, result.stdout) == (2, "")
    assert (
        result.stderr == "distinfer: override 'keep=[idd]': keep: the input has no column 'idd'; did you mean 'id'?\n"
    )


@pytest.mark.skipif(devices.count_gpus() > 0, reason="needs a machine without a GPU")
def test_gpu_that_is_not_there(job):
    result = job.run("device=gpu")
    assert (result.returncode, "no NVIDIA GPU" in result.stderr) == (2, True)


def test_terminal_gets_a_bar_with_rate_and_time_left(job):
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    job.run(stderr=terminal)
    shown = os.read(reader, 1 << 16).decode()
    os.close(terminal)
    os.close(reader)
    assert all(part in shown for part in ("100%", "100/100 rows", " rows/s", "00:00 left"))


def test_plan_shows_the_work_and_writes_nothing(work, encoder):
    work.define(
        encoder, {"text": data.texts(100)}, shard={"rows": 30}, parallel={"replicas": 2}, precision="fp16", **EMBED
    )
    shown = work.run(command="plan").stdout
    for part in (
        "4 of up to 30 rows",
        "2 of 1 rank",
        "simplify",
        "fp16 (",
        "input_ids [1..",
        "kB of weights",
        "run on onnxruntime",
    ):
        assert part in shown
    assert json.loads(work.run("--json", command="plan").stdout)["shards"] == 4
    assert not work.output.exists()


def test_small_job_loads_only_the_libraries_that_it_needs(job):
    code = "import sys, distinfer; distinfer.submit(sys.argv[1], overwrite=True); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code, job.file], capture_output=True, text=True, check=True
    ).stdout.split()
    unneeded = {"ray", "cupy", "tensorrt_rtx_bindings", "pandas", "PIL", "tokenizers", "huggingface_hub", "onnxscript"}
    assert unneeded.intersection(loaded) == set()
    again = subprocess.check_output([sys.executable, "-c", code, job.file], text=True).split()
    assert {"onnx", "onnx_ir", "onnxruntime"}.intersection(again) == {"onnxruntime"}
