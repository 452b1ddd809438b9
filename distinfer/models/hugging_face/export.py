"""Has a checkpoint exported to ONNX, once. PyTorch is loaded only in another process."""

import importlib.util
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from distinfer.cache import Cache, FileSet, digest
from distinfer.errors import Refused, one_line
from distinfer.models.hugging_face.checkpoint import Download, checkpoint_files
from distinfer.program.plan import GRAPH_FILE

EXPORT_EXTRA = "install distinfer with its 'export' extra"
REFUSAL_FILE = "refusal.txt"
_RECIPE = 1  # goes up when the same checkpoint would give another export
_AT = ("model",)


@dataclass(frozen=True)
class Export:
    graph: Path  # beside it are the settings that only transformers could work out
    origin: str  # a digest of the checkpoint, which outlasts the cache and any upgrade of PyTorch


def missing_export_libraries() -> list[str]:
    return [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]


def export(checkpoint: Path, download: Download | None) -> Export:
    files, cache = FileSet.of(checkpoint_files(checkpoint, download)), Cache()
    key = digest("export", _RECIPE, files.key)
    if cache.get(key) is None:
        if missing := missing_export_libraries():
            raise Refused(f"exporting this model to ONNX needs {' and '.join(missing)}; {EXPORT_EXTRA}", _AT)
        with cache.scratch() as source:
            # transformers then sees no file that is not in the key, and so no code and no pickle.
            for name, path in files.paths.items():
                (source / name).parent.mkdir(parents=True, exist_ok=True)
                (source / name).symlink_to(Path(path).resolve())
            cache.add(lambda target: _run_exporter(source, target), key)
    return Export(cache.require(key) / GRAPH_FILE, files.key)


def _run_exporter(source: Path, target: Path) -> None:
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-m", f"{__package__}.exporter", str(source), str(target)]
    ended = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if (target / REFUSAL_FILE).exists():
        raise Refused((target / REFUSAL_FILE).read_text("utf-8").replace(str(source), "the model"), _AT)
    if ended.returncode < 0:
        raise Refused(f"the export to ONNX was ended by signal {-ended.returncode}; it may lack memory", _AT)
    if ended.returncode:
        cause = one_line(ended.stderr.decode(errors="replace").strip().rpartition("\n")[2])
        raise Refused(f"the export to ONNX did not start: {cause}; {EXPORT_EXTRA}", _AT)
