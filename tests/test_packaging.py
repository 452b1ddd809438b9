"""The package as users install it."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import data, models, reference
from tests.support.jobs import EMBED, assert_close

ROOT = Path(__file__).parents[1]


def test_wheel_runs_the_main_job_outside_the_checkout(work, encoder):
    site, texts = work / "site", data.texts(5, 6, 20)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, ROOT], check=True)
    assert (site / "distinfer/py.typed").exists()
    assert [path.name for path in site.glob("distinfer-*/licenses/*")] == ["LICENSE"]
    work.define(encoder, {"text": texts}, **EMBED)
    program = "import sys, distinfer; distinfer.submit(sys.argv[1]); print(distinfer.__file__)"
    options = {"cwd": work.folder, "env": {**os.environ, "PYTHONPATH": str(site)}, "text": True}
    assert subprocess.check_output([sys.executable, "-c", program, work.file], **options).startswith(str(site))
    assert_close(work.read()["embedding"], reference.embeddings(encoder, map(models.token_inputs, texts)))
