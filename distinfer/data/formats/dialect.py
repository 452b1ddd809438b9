"""How a CSV file separates and quotes its values."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from distinfer.data.formats.base import Unreadable
from distinfer.data.formats.text import BadRecord
from distinfer.errors import listing
from distinfer.job.storage import Input

_SAMPLE_BYTES, _SAMPLE_ROWS = 64 << 10, 30
_DELIMITERS = ",;\t|"
_QUOTE_ADVICE = "double each quote inside a quoted value, or set input.quote=none if quotes are plain text here"


@dataclass(frozen=True, slots=True)
class Dialect:
    delimiter: str
    quote: str | None
    trim: bool = False  # whether spaces around values are padding
    decimal: str = "."
    thousands: str | None = None

    def whole(self, data: bytes, ended: bool) -> int:
        """The length of the whole records. Refuses quoting that pyarrow would misread without a word."""
        end = len(data) if ended else _after_last_break(data, len(data))
        while self.quote and (quote := self.quote.encode()) in data:
            sound = self._sound_quotes().match(data, 0, end)
            if (opening := data.find(quote, sound.end() if sound else 0, end)) < 0:
                break
            if re.compile(self._quoted()).match(data, opening, end):
                raise BadRecord(f"text follows a closing quote; {_QUOTE_ADVICE}", opening)
            if ended:
                raise BadRecord(f"a quote is never closed; {_QUOTE_ADVICE}", opening)
            end = _after_last_break(data, opening)
        return end

    def first_record(self, data: bytes) -> int:
        """Its length, with its line break."""
        for found in re.finditer(rb"\r\n?|\n", data):
            if self.whole(data[: found.start()] + b"\n", False) > found.start():
                return found.end()
        return self.whole(data, True)

    def long_values(self, data: bytes, width: int) -> Iterator[str | None]:
        """For each quoted value that spans lines: its first line if each looks like a row, and else None."""
        quote, mark = (self.quote or "").encode(), self.delimiter.encode()
        for value in re.finditer(rb"(?=%s)(?<![^%s])%s" % (quote, self._edges(), self._quoted()), data):
            if b"\n" in value[0]:
                start, end = data.rfind(b"\n", 0, value.start()) + 1, data.find(b"\n", value.end()) + 1 or len(data)
                first, *later = filter(None, data[start:end].splitlines())
                are_rows = all(line.count(mark) == width - 1 for line in (first, *later))
                yield first.decode() if are_rows and not all(line.startswith(mark) for line in later) else None

    def trimmed(self, data: bytes) -> bytes:
        if not self.trim:
            return data
        edge, quoted = self._edges(), self._quoted() + b"|" if self.quote else b""
        value = rb"(?<![^%s]) *+(%s(?: *+[^ %s]++)*) *+" % (edge, quoted, edge)
        return re.sub(value, rb"\1", data)

    def _edges(self) -> bytes:
        return re.escape(self.delimiter.encode()) + rb"\r\n"

    def _quoted(self) -> bytes:
        return b'"[^"]*+(?>(?:""[^"]*+)*)"'.replace(b'"', (self.quote or "").encode())

    def _sound_quotes(self) -> re.Pattern[bytes]:
        """Leaps from quote to quote. One opens a value only at its start, and is plain text elsewhere."""
        edge, quote, padding = self._edges(), (self.quote or "").encode(), b" *+" if self.trim else b""
        start = rb"(?<![^%s])" % edge
        if self.trim:
            start = rb"(?:%s|(?<= )(?<![^%s] ))" % (start, edge)
        value = rb"%s%s%s(?![^%s])" % (start, self._quoted(), padding, edge)
        return re.compile(rb"(?:[^%s]*+(?>%s|(?!%s)%s))*" % (quote, value, start, quote))


def find_dialect(head: bytes, usual: str, options: Input) -> Dialect:
    """`usual` is the delimiter that the file's ending suggests."""
    sample = head[: max(_SAMPLE_BYTES, head.find(b"\n") + 1)].decode(errors="replace")
    plain = Dialect(usual, None if options.quote == "none" else options.quote, thousands=options.thousands)
    marks = options.delimiter or dict.fromkeys(usual + _DELIMITERS)
    rows = {mark: _first_rows(sample, replace(plain, delimiter=mark)) for mark in marks if mark in sample}
    delimiter = options.delimiter or _delimiter(
        {mark: list(map(len, found)) for mark, found in rows.items() if found}, usual
    )
    names = next(iter(rows.get(delimiter, ())), [])[1:]
    is_padded = bool(names) and all(name.startswith(" ") for name in names)
    return replace(
        plain,
        delimiter=delimiter,
        trim=is_padded if options.trim is None else options.trim,
        decimal=options.decimal or _decimal_mark(head, delimiter),
    )


def _delimiter(widths: dict[str, list[int]], usual: str) -> str:
    """From the number of values that each mark gives the first rows."""
    common = {mark: Counter(counts).most_common(1)[0][0] for mark, counts in widths.items()}
    in_header = [mark for mark, counts in widths.items() if counts[0] > 1]
    if usual != "," and usual in in_header:
        return usual
    fitting = [mark for mark in in_header if common[mark] == widths[mark][0]]
    if len(fitting) > 1 and len(widths[fitting[0]]) > 1:
        raise Unreadable(f"its values may be separated by any of {listing(fitting)}; set 'input.delimiter'")
    # Failing the header, the rows below it decide, so that a title is not taken for the only column's name.
    below = [mark for mark, counts in widths.items() if common[mark] > 1 and counts.count(common[mark]) > 1]
    return [*fitting, *in_header, *(below if usual == "," else ()), usual][0]


def _decimal_mark(head: bytes, delimiter: str) -> str:
    """Spreadsheets write semicolons where the comma is the decimal mark, and there `1.200` may be over a thousand."""
    if delimiter == ",":
        return "."
    edge = re.escape(delimiter.encode()) + rb'\r\n" '

    def first(number: bytes) -> re.Match[bytes] | None:
        return re.search(rb"[%s]-?(%s)(?![^%s])" % (edge, number, edge), head[:_SAMPLE_BYTES])

    grouped = rb"[1-9]\d{0,2}%s\d{3}(?!\d)"
    if first(rb"(?!%s)\d+\.\d+" % (grouped % rb"\.")):
        return "."
    has_comma = first(rb"(?!%s)\d[\d.]*,\d+" % (grouped % b","))
    if has_comma and delimiter == ";":
        return ","
    if (has_comma or delimiter == ";") and (doubtful := first(grouped % rb"\.")):
        raise doubtful_point(doubtful[1].decode())
    return "."


def doubtful_point(number: str) -> Unreadable:
    return Unreadable(
        f"'{number}' may be a fraction or thousands; set 'input.decimal' to '.', or to ',' with 'input.thousands'"
    )


def _first_rows(sample: str, dialect: Dialect) -> list[list[str]]:
    lines = io.StringIO(sample, newline="")
    reader = csv.reader(
        lines,
        delimiter=dialect.delimiter,
        quotechar=dialect.quote,
        quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
    )
    rows: list[list[str]] = []
    try:
        rows.extend(islice(filter(None, reader), _SAMPLE_ROWS))
    except csv.Error:  # a value too long for this parser; the rows before it will do
        return rows
    return rows


def _after_last_break(data: bytes, end: int) -> int:
    # A carriage return at the very end may be half of a break.
    return data.rfind(b"\n", 0, end) + 1 or data.rfind(b"\r", 0, min(end, len(data) - 1)) + 1
