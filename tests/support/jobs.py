"""Runs jobs as users do."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

import distinfer
from tests.support import data

FEATURES = [{"columns": [f"f{number}" for number in range(32)]}]
EMBED = {"feed": [{"text": "text"}], "fetch": {"embedding": {"apply": ["mean_pool", "normalize"]}}}


class Workspace:
    """A folder with `job.yaml`, `in/` and `out/`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.input, self.output, self.file = self.folder / "in", self.folder / "out", self.folder / "job.yaml"

    def __truediv__(self, name):
        return self.folder / name

    def define(self, model, table=None, files=1, **keys):
        if table is not None:
            data.write(self.input, table, files)
        self.file.write_text(
            yaml.safe_dump({"model": model, "input": "in", "output": "out", "device": "cpu", **keys}, sort_keys=False)
        )
        return self

    def submit(self, *overrides, **options):
        self.summary = distinfer.submit(self.file, overrides, **options)
        return self.summary

    def score(self, model, table=None, files=1, **keys):
        self.define(model, table, files, **keys).submit(overwrite=True)
        return self.read()

    def parts(self):
        return sorted(self.output.glob("part-*"))

    def read(self):
        return pa.concat_tables(pq.read_table(part) for part in self.parts())

    def start(self, *arguments, command="submit", **options):
        line = [sys.executable, "-m", "distinfer", command, str(self.file), *arguments]
        return subprocess.Popen(line, text=True, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options})

    def run(self, *arguments, **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate()
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def matrix(column):
    return np.array(column.to_pylist())


def assert_close(actual, expected, tolerance=1e-4):
    actual = matrix(actual) if isinstance(actual, pa.ChunkedArray) else np.asarray(actual)
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return found
