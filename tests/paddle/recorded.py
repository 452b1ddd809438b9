"""What real Paddle exported and computed for each case."""

import functools
import io
import tarfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Recorded:
    program: bytes
    params: bytes
    npz: bytes

    def arrays(self, side):
        stored = np.load(io.BytesIO(self.npz))
        return {name.partition("/")[2]: stored[name] for name in stored if name.startswith(f"{side}/")}

    def write(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "m.pdmodel").write_bytes(self.program)
        (folder / "m.pdiparams").write_bytes(self.params)
        return str(folder)


@functools.cache
def recorded(release):
    files = {}
    with tarfile.open(Path(__file__).with_name(f"paddle-{release}.tar.xz")) as archive:
        for member in archive:
            case, _, kind = member.name.rpartition("/")
            files.setdefault(case, {})[kind] = archive.extractfile(member).read()
    return {case: Recorded(**own) for case, own in files.items()}
