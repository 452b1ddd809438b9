"""Times whole MiniLM jobs on the CPU in fp32 and with `precision: auto`, in turns, in one run."""

import argparse
import os
import tempfile

from benchmarks.materials import EMBED, minilm, texts
from benchmarks.submitting import timed
from distinfer.backends import devices
from tests.support.errors import worst_row
from tests.support.jobs import Workspace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8000)
    options = parser.parse_args()
    print(f"{devices.cpu_kind()}, {devices.count_cores()} cores, {'with' if devices.cpu_has_bf16() else 'no'} bf16")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DISTINFER_CACHE"] = f"{folder}/cache"
        work = Workspace(folder).define(str(minilm()), texts(options.rows), **EMBED)
        expected = None
        for title, overrides, cold in [
            ("fp32 on ONNX Runtime", ["backend=onnxruntime"], True),
            ("auto, choosing", ["precision=auto"], True),
            ("auto, cached", ["precision=auto"], False),
        ]:
            ended, summary = timed(work, *overrides, cold=cold)
            seconds = ended.seconds
            expected = expected or work.read()["embedding"].to_pylist()
            print(
                f"{title}: {seconds:.1f} s, {seconds - summary['scoring_seconds']:.1f} s of it starting; "
                f"{options.rows / summary['scoring_seconds']:.1f} rows/s once running in {summary['precision']}, "
                f"batch {summary['batch']}; worst row {worst_row(work.read()['embedding'], expected):.1e}"
            )
            for candidate in summary["candidates"] if cold else ():
                print("   ", ", ".join(f"{v:.3g}" if isinstance(v, float) else v for v in candidate.values() if v))


if __name__ == "__main__":
    main()
