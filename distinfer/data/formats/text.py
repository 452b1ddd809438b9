"""What CSV and JSON Lines share: one pass cuts the text into blocks of whole records, and workers return to those."""

import codecs
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass

import pyarrow as pa

import distinfer
from distinfer.cache import digest
from distinfer.data.ahead import ahead
from distinfer.data.formats.base import Unreadable, too_large
from distinfer.data.formats.findings import Findings, remembered
from distinfer.data.storage import Stamp
from distinfer.errors import one_line
from distinfer.job.storage import Input, ReaderOptions

BLOCK_BYTES = 2 << 20
_PACKED_BYTES = 64 << 10
_REMEMBERED_BLOCKS = 4  # a file that is stored in less is quickly read again
COMPRESSIONS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    ".lz4": "lz4",
    ".xz": "xz",
}
_ENCODING_ADVICE = "set 'input.encoding', for example to cp1252 or utf-16"
NOT_UTF8 = f"it is not UTF-8; {_ENCODING_ADVICE}"


class BadRecord(Exception):
    """A fault at a byte of a block."""

    def __init__(self, message: str, at: int) -> None:
        super().__init__(message)
        self.at = at


@dataclass(frozen=True)
class Block:
    data: bytes
    offset: int  # in the text, once that is decompressed and in UTF-8


class Text:
    """A file's text as UTF-8. Where it is compressed or recoded, going back means starting again."""

    def __init__(self, source: pa.NativeFile, stamp: Stamp, options: Input) -> None:
        self._source, self._stamp, self._options = source, stamp, options
        self._compression = COMPRESSIONS.get(os.path.splitext(stamp.path)[1].lower())
        self._stream: pa.NativeFile | None = None
        self._position = 0

    def read(self, offset: int, count: int) -> bytes:
        """Fewer bytes than `count` only at the end."""
        if not self._compression and self._options.encoding == "utf-8":
            count = min(count, self._source.size() - offset)
            return bytes(self._source.read_at(count, offset)) if count > 0 else b""
        if self._stream is None or offset < self._position:
            self._stream, self._position = self._decoded(), 0
        try:
            while self._position < offset and (skipped := self._stream.read(min(offset - self._position, BLOCK_BYTES))):
                self._position += len(skipped)
            data = bytes(self._stream.read(count))
        except UnicodeError as error:
            raise Unreadable(f"it is not {self._options.encoding}: {one_line(error)}; {_ENCODING_ADVICE}") from None
        self._position += len(data)
        return data

    def parsed(
        self, offsets: Sequence[int], parse: Callable[[int, bytes], pa.Table], numbers: Sequence[int]
    ) -> Iterator[pa.RecordBatch]:
        """Blocks are read in turn, and parsed side by side."""
        blocks = ((number, self.read(offsets[number], offsets[number + 1] - offsets[number])) for number in numbers)
        for table in ahead(lambda block: parse(*block), blocks):
            yield from table.to_batches()

    def _decoded(self) -> pa.NativeFile:
        stream = pa.BufferedInputStream(self._source.get_stream(0, self._source.size()), BLOCK_BYTES)
        if self._compression == "xz":
            stream = pa.PythonFile(_Xz(stream), "r")
        elif self._compression:
            stream = pa.CompressedInputStream(stream, self._compression)
        return pa.transcoding_input_stream(stream, self._options.encoding, "utf-8")

    def head(self) -> Block:
        """The text's first stretch, less its byte-order mark and `skip_rows` lines."""
        data, offset, lines = self.read(0, BLOCK_BYTES), 0, self._options.skip_rows
        if data.startswith(codecs.BOM_UTF8):
            data, offset = data[len(codecs.BOM_UTF8) :], len(codecs.BOM_UTF8)
        if b"\0" in data[:64].partition(b"\n")[0] or data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise Unreadable(f"it is not {self._options.encoding} text; if it is text at all, {_ENCODING_ADVICE}")
        skipped = sum(map(len, data.splitlines(keepends=True)[:lines])) if lines else 0
        if skipped and skipped == len(data) and offset + skipped >= BLOCK_BYTES:
            raise Unreadable(f"'input.skip_rows' reaches beyond its first {BLOCK_BYTES:,} bytes")
        return Block(data[skipped:], offset + skipped)

    def scan(self, head: Block, whole: Callable[[bytes, bool], int], look: Callable[[bytes], Findings]) -> Findings:
        """`whole` gives the length of the whole records in some text, and is told whether the file ends there."""
        if self._stamp.size < _REMEMBERED_BLOCKS * BLOCK_BYTES:
            return self._scan(head, whole, look)
        options = self._options.model_dump(mode="json", include={*ReaderOptions.model_fields, "format", "max_row_size"})
        key = digest("scan", distinfer.__version__, astuple(self._stamp), zlib.crc32(head.data), options)
        return remembered(key, lambda: self._scan(head, whole, look))

    def _scan(self, head: Block, whole: Callable[[bytes, bool], int], look: Callable[[bytes], Findings]) -> Findings:
        def examine(block: Block) -> tuple[Block, Findings]:
            try:
                block.data.isascii() or block.data.decode()
                return block, look(block.data)
            except UnicodeDecodeError as error:
                raise BadRecord(NOT_UTF8, block.offset + error.start) from None
            except BadRecord as fault:
                raise BadRecord(str(fault), block.offset + fault.at) from None

        found = Findings([], {}, offsets=[head.offset])
        try:
            for block, findings in ahead(examine, self._blocks(head, whole)):
                found.add(findings)
                found.offsets.append(block.offset + len(block.data))
        except BadRecord as fault:
            raise self.located(fault) from None
        return found

    def _blocks(self, head: Block, whole: Callable[[bytes, bool], int]) -> Iterable[Block]:
        data, offset, ended = head.data, head.offset, False
        while data or not ended:
            if not ended and len(data) < BLOCK_BYTES:
                data += (more := self.read(offset + len(data), BLOCK_BYTES - len(data)))
                ended = not more
                continue
            try:
                length = whole(data, ended)
            except BadRecord as fault:
                raise BadRecord(str(fault), offset + fault.at) from None
            if length:
                yield Block(data[:length], offset)
                data, offset = data[length:], offset + length
            elif len(data) > (most := self._options.max_row_size):
                raise BadRecord(f"{too_large('the row', self._options)}; is a quote left open?", offset)
            else:  # doubling, so that a long row is searched only a few times
                data += (more := self.read(offset + len(data), min(len(data), most + 1 - len(data))))
                ended = not more

    def located(self, fault: BadRecord) -> Unreadable:
        """Lines are counted only now, which spares sound files the work."""

        def pieces() -> Iterator[bytes]:
            return (self.read(at, min(BLOCK_BYTES, fault.at - at)) for at in range(0, fault.at, BLOCK_BYTES))

        breaks = sum(piece.count(b"\n") for piece in pieces()) or sum(piece.count(b"\r") for piece in pieces())
        return Unreadable(f"line {breaks + 1}: {fault}")


class _Xz:
    """pyarrow lacks this compression, and `LZMAFile` stops without a word at padding or a damaged later stream."""

    closed = False

    def __init__(self, stream: pa.NativeFile) -> None:
        import lzma

        self._stream, self._begin, self._fault = stream, lzma.LZMADecompressor, lzma.LZMAError
        self._unpacker = self._begin()

    def read(self, count: int) -> bytes:
        found = bytearray()
        while len(found) < count and (packed := self._packed()) is not None:
            try:
                found += self._unpacker.decompress(packed, count - len(found))
            except self._fault as error:
                raise Unreadable(one_line(error)) from None
        return bytes(found)

    def _packed(self) -> bytes | None:
        """What to unpack next. None at the end."""
        if self._unpacker.eof:
            packed = self._unpacker.unused_data
            while not (packed := packed.lstrip(b"\0")):
                if not (packed := self._stream.read(_PACKED_BYTES)):
                    return None
            self._unpacker = self._begin()
            return packed
        if not self._unpacker.needs_input:
            return b""
        if not (packed := self._stream.read(_PACKED_BYTES)):
            raise Unreadable("its compressed stream is cut short")
        return bytes(packed)

    def close(self) -> None:
        self._stream = None
