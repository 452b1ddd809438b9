"""Writes small legacy programs and parameter records, for what real Paddle does not export."""

import struct

import numpy as np

from distinfer.models.paddle.schema import ProgramMessage, TensorMessage

_DTYPES = {"bool": 0, "int32": 2, "int64": 3, "float32": 5}
_KINDS = {int: (0, "int"), float: (1, "float"), str: (2, "string"), list: (3, "ints"), bool: (6, "bool")}


def op(kind, inputs, outputs="y", **attributes):
    """A bare name stands for the slot X, or Out."""
    inputs, outputs = ({s: n} if isinstance(n, str) else n for s, n in (("X", inputs), ("Out", outputs)))
    return {
        "type": kind,
        "inputs": [{"name": slot, "variables": names.split()} for slot, names in inputs.items()],
        "outputs": [{"name": slot, "variables": names.split()} for slot, names in outputs.items()],
        "attributes": [
            {"name": name, "kind": _KINDS[type(value)][0], _KINDS[type(value)][1]: value}
            for name, value in attributes.items()
        ],
    }


def _variable(name, array, stored):
    dims = list(array.shape) if stored else [-1, *array.shape[1:]]
    element = {"dtype": _DTYPES[array.dtype.name], "dims": dims}
    return {"name": name, "persistable": stored, "type": {"kind": 7, "tensor": {"element": element}}}


def program(operations, inputs, weights=None, outputs=("y",)):
    """`inputs` are examples, whose first axis is declared as free."""
    feeds = [op("feed", "feed", name, col=number) for number, name in enumerate(inputs)]
    fetches = [op("fetch", {"X": name}, "fetch", col=number) for number, name in enumerate(outputs)]
    variables = [_variable(name, array, name not in inputs) for name, array in {**inputs, **(weights or {})}.items()]
    block = {"variables": variables, "operations": [*feeds, *operations, *fetches]}
    return ProgramMessage(blocks=[block]).SerializeToString()


def record(array, data=None, lod=b""):
    header = TensorMessage(dtype=_DTYPES[array.dtype.name], dims=array.shape).SerializeToString()
    levels = struct.pack("<QQ", 1, len(lod)) + lod if lod else struct.pack("<Q", 0)
    return bytes(4) + levels + struct.pack("<Ii", 0, len(header)) + header + (data or np.asarray(array).tobytes())


def save(folder, operations, inputs, weights=None, outputs=("y",)):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "m.pdmodel").write_bytes(program(operations, inputs, weights, outputs))
    (folder / "m.pdiparams").write_bytes(b"".join(record(weights[name]) for name in sorted(weights or {})))
    return str(folder)
