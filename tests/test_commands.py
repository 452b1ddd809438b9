"""status, doctor, schema and completion."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import distinfer
from distinfer.backends import devices
from distinfer.job import yaml_file
from distinfer.job.source import JobSource
from tests.support.command import command

START = {"model": "m", "input": "i", "output": "o"}


@pytest.mark.parametrize("format", ["parquet", "arrow", "jsonl"])
def test_status_of_a_job_that_is_done_and_of_one_that_is_not(work, double, format):
    table, output = {"x": [None, 1, 1e300, None, 2, 3]}, {"path": "out", "format": format}
    work.define(double, table, shard={"rows": 2}, max_failed=1, output=output).submit()
    found = json.loads(command("status", work.output, "--json").stdout)
    assert found.items() >= {"is_done": True, "written_rows": 6, "failed_rows": 3, "precision": "fp32"}.items()
    assert list(found["reasons"].values()) == [2, 1]
    (work.output / "_SUCCESS").unlink()
    work.parts()[0].unlink()
    shown = command("status", work.output).stdout
    for part in ("unfinished", "4 of 6 rows (66%), 2 of 3 shards", "failed     2 rows", "1: the column 'x' is null"):
        assert part in shown


def test_doctor_says_what_a_gpu_lacks(monkeypatch):
    monkeypatch.setattr(devices, "count_gpus", lambda: 2)
    monkeypatch.setattr(devices, "missing_gpu_libraries", lambda: ["CuPy"])
    shown = command("doctor").stdout
    for part in ("2 x NVIDIA", "the GPU needs CuPy; install distinfer with its 'gpu' extra", "onnxruntime 1."):
        assert part in shown


def test_doctor_asks_each_node_of_a_cluster(address):
    found = json.loads(command("doctor", "--cluster", address, "--json").stdout)
    assert ([node["libraries"] for node in found["nodes"]], found["silent"]) == ([found["here"]["libraries"]], {})


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft202012Validator.check_schema(schema := json.loads(command("schema").stdout))
    return jsonschema.Draft202012Validator(schema)


def test_schema_takes_the_example_jobs(validator):
    for job in (Path(__file__).parents[1] / "jobs").glob("*.yaml"):
        validator.validate(yaml_file.parse(job.read_text())[0])


@pytest.mark.parametrize(
    "keys",
    [
        "{model: {path: m, file: f}, input: [a, b], output: {path: o, format: jsonl}, keep: all, max_failed: 0.5}",
        "{feed: {image: a, resize: 256, crop: [2, 3], channels: 1, mean: 0.5}, max_failed: {rows: 3}}",
        "{feed: [{image: 7, resize: {longest: 9, pad: true}}, {text: a, to: ids, overflow: chunk}]}",
        "{fetch: {a: b, c: {apply: label}, d: {apply: [{top_k: 2}, {cast: int8}]}}, parallel: {memory: 2GB}}",
        "{precison: fp16}",
        "{precision: float16}",
        "{feed: [{txt: a}]}",
        "{feed: [{text: [a, b, c]}]}",
        "{fetch: {a: {apply: [softmx]}}}",
        "{fetch: {a: {apply: [{cast: half}]}}}",
        "{batch: {rows: 0}}",
    ],
)
def test_schema_and_distinfer_agree(validator, keys):
    job = START | yaml_file.parse(keys)[0]
    try:
        is_valid = bool(JobSource(job))
    except distinfer.Refused:
        is_valid = False
    assert validator.is_valid(job) == is_valid


@pytest.mark.parametrize(
    ("typed", "offered"), [("s", "submit status schema"), ("submit j --re", "--retry-failed"), ("plan j", "")]
)
def test_completion_in_bash(typed, offered):
    asking = f"COMP_WORDS=(distinfer {typed}); COMP_CWORD={len(typed.split())}; _distinfer; echo ${{COMPREPLY[@]}}"
    script = f"{command('completion', 'bash').stdout}\n{asking}"
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout.strip() == offered


@pytest.mark.parametrize("function", ["submit", "detach"])
def test_retry_failed_is_passed_on(function, monkeypatch):
    def refuse(job, overrides, overwrite, observer, **rest):
        raise distinfer.Refused(str(rest))

    monkeypatch.setattr(distinfer, function, refuse)
    arguments = ["submit", "job.yaml", *["--detach"] * (function == "detach")]
    assert command(*arguments).stderr == "distinfer: {'retry_failed': False}\n"
    assert command(*arguments, "--retry-failed").stderr == "distinfer: {'retry_failed': True}\n"


def test_help_loads_no_library():
    asked = [sys.executable, "-X", "importtime", "-m", "distinfer", "--help"]
    loaded = subprocess.run(asked, capture_output=True, text=True, check=True).stderr
    assert [name for name in ("numpy", "pyarrow", "pydantic", "yaml") if f" {name}\n" in loaded] == []
