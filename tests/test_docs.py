"""The README's commands and the manual's claims about names."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distinfer.backends.native.operators.registry import OPERATORS
from distinfer.job import feed, fetch, model, schema, settings, storage
from distinfer.job.section import Section

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_demo(tmp_path):
    """In a copy whose environment is this one, so that nothing is installed."""
    for folder in ("scripts", "jobs"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("output", "*.parquet"))
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").symlink_to(sys.executable)
    (tmp_path / ".venv/bin/activate").write_text(f'PATH="{Path(sys.executable).parent}:$PATH"')
    for name in ("pyproject.toml", ".venv/installed-plain"):
        shutil.copy(ROOT / "pyproject.toml", tmp_path / name)
    shown = subprocess.run([tmp_path / "scripts/demo"], capture_output=True, text=True, check=True).stdout
    assert re.search(r"These boots kept my feet dry.*\n +Waterproof and comfortable shoes", shown)
    assert pq.read_table(tmp_path / "jobs/output/embeddings").shape == (30, 4)


def test_readmes_commands(tmp_path):
    (tmp_path / "jobs/data").mkdir(parents=True)
    pq.write_table(pa.table({"review": ["Dry feet at last", "Too tight"]}), tmp_path / "jobs/data/reviews.parquet")
    commands = re.findall(r"^distinfer (?:init|submit) .*", PAGES[0].read_text(), re.MULTILINE)
    script = "\n".join([f'PATH="{Path(sys.executable).parent}:$PATH"', *commands])
    shown = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, text=True)
    assert re.search(r"row 2\n +review +Too tight", shown)
    assert pq.read_table(next(tmp_path.glob("scored-*"))).column_names == ["review", "embedding", "_error"]


def test_readme_shows_the_demos_job():
    assert (ROOT / "jobs/embed.yaml").read_text().partition("\n")[2] in PAGES[0].read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_key_is_in_the_manual():
    modules = (schema, settings, model, storage, feed, fetch)
    sections = {kind for module in modules for kind in vars(module).values() if isinstance(kind, type)}
    keys = {key for kind in sections if issubclass(kind, Section) for key in kind.model_fields}
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", "".join(page.read_text() for page in PAGES)))))
    assert keys - words == {"share"}  # which is written as a bare number


def test_native_page_lists_its_operators_and_every_optional_pass_is_in_the_manual():
    listed = (ROOT / "docs/native.md").read_text().partition("## Fusion")[0]
    assert set(re.findall(r"`([A-Z]\w+)`", listed)) == {name for domain, name in OPERATORS if not domain}
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in settings.OPTIONAL_PASSES if f"`{name}`" not in manual] == []
