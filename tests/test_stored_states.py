"""Outputs that earlier releases wrote. Never change a sample: add one for each new format."""

import json
import os
import shutil
from pathlib import Path

import pytest

from distinfer.data.output.state import FORMAT
from tests.support import data
from tests.support.jobs import Workspace, assert_close

SAMPLES = Path(__file__).parent / "samples"
MODIFIED = 1_700_000_000  # the inputs' time, which git does not keep


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("format-*/*")), ids=lambda path: "/".join(path.parts[-2:]))
def test_sample_resumes(sample, tmp_path):
    """Each has 8 rows in parts of 2, and its second row has failed."""
    work = Workspace(shutil.copytree(sample, tmp_path / "job"))
    for path in work.input.iterdir():
        os.utime(path, (MODIFIED, MODIFIED))
    written = work.read()
    summary = work.submit()
    assert (summary.rows, summary.scored_rows, summary.failed_rows) == (8, 0, 1)
    shutil.copy(sample / "out/_distinfer/job.json", work.output / "_distinfer")
    for path in (work.parts()[2], work.output / "_SUCCESS"):
        path.unlink()
    summary = work.submit(retry_failed=True)
    assert (summary.rows, summary.scored_rows, summary.failed_rows) == (8, 3, 1)
    assert work.read().drop_columns("result") == written.drop_columns("result")
    assert_close(work.read()["result"].drop_null(), written["result"].drop_null().to_pylist())


def test_this_format_has_a_sample_and_each_field_is_documented(work, double):
    assert list(SAMPLES.glob(f"format-{FORMAT}/*"))
    work.score(double, {"x": [1]})
    page = (SAMPLES.parents[1] / "docs/output.md").read_text().partition("## The state")[2]
    assert [
        key for key in json.loads((work.output / "_distinfer/job.json").read_text()) if f"`{key}`" not in page
    ] == []


def test_state_grows_with_shards_and_not_with_rows(work, double):
    sizes = []
    for rows in (10, 100_000):
        data.write(work.input, {"x": range(rows)})
        work.score(double, shard={"rows": rows // 2})
        sizes.append(sum(path.stat().st_size for path in work.output.glob("_distinfer/**/*") if path.is_file()))
    assert sizes[1] < sizes[0] + 50
