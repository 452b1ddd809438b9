"""Moves between LoD's packed form, [steps of all sequences, ...], and the padded one, [sequences, steps, ...]."""

from onnx_ir import DataType, Value

from distinfer.models.paddle.emitter import Operand
from distinfer.models.paddle.source import Unusable
from distinfer.models.paddle.writer import END, Writer


def offsets_from(g: Writer, lengths: Value) -> Value:
    return g.vector(0, g("CumSum", g.vector(lengths), 0))


def count_as_sequences(g: Writer, packed: Value, lengths: Value, is_lod: bool) -> None:
    """Newer operators give the lengths in a tensor, and no LoD. A job needs them all the same, to part its rows."""
    g.offsets[packed] = offsets_from(g, lengths)
    if not is_lod:
        g.hidden_offsets.add(g.offsets[packed])


class Sequences:
    """`steps` is the padded length. By default that is the longest sequence's, and at least 1."""

    def __init__(self, g: Writer, offsets: Value, steps: Operand = None) -> None:
        self._g, self.offsets = g, offsets
        self._starts = g.slice(offsets, 0, 0, -1)
        self.lengths = g("Sub", g.slice(offsets, 0, 1, END), self._starts)
        self.longest = g.reduce("ReduceMax", self.lengths, 0)
        self.steps = g.arange(g("Max", self.longest, 1) if steps is None else steps)
        self.real = g("Less", self.steps, g.unsqueeze(self.lengths, 1))

    @classmethod
    def of(cls, g: Writer, packed: Value, steps: Operand = None) -> "Sequences":
        if packed not in g.offsets:
            raise Unusable(f"it needs sequences, but '{packed.name}' has no LoD")
        return cls(g, g.offsets[packed], steps)

    @classmethod
    def counted(cls, g: Writer, packed: Value, lengths: Value | None) -> "Sequences":
        """Operators for detection take either the lengths or LoD."""
        return cls(g, offsets_from(g, lengths)) if lengths else cls.of(g, packed)

    def pad(self, packed: Value, filler: Operand = 0) -> Value:
        g = self._g
        last = g.expand(g.cast(filler, g.dtype(packed)), 1, g.shape(packed, 1))
        places = g("Where", self.real, g("Add", g.unsqueeze(self._starts, 1), self.steps), g.size(packed, 0))
        return g("Gather", g("Concat", packed, last, axis=0), places)

    def pack(self, padded: Value, like: Value | None = None) -> Value:
        """`like` is a packed tensor of the same sequences."""
        g = self._g
        packed = g("GatherND", padded, g.nonzero(self.real))
        g.offsets[packed] = self.offsets
        return g.shaped(packed, [g.sizes(like)[0] if like else None, *g.sizes(padded)[2:]])

    def owners(self) -> Value:
        """The number of the sequence that each packed step is in."""
        return self._g("Gather", self._g.nonzero(self.real), 0, axis=1)

    @property
    def lengths_int32(self) -> Value:
        return self._g.cast(self.lengths, DataType.INT32)
