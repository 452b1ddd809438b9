"""CSV and TSV."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from distinfer.data.formats.base import Contents, Format, ReadBlocks, Unreadable
from distinfer.data.formats.cells import converted, inferred, is_convertible, points_in
from distinfer.data.formats.dialect import Dialect, doubtful_point, find_dialect
from distinfer.data.formats.findings import Findings
from distinfer.data.formats.text import NOT_UTF8, BadRecord, Block, Text
from distinfer.data.input_file import InputFile
from distinfer.data.storage import Stamp, Store
from distinfer.errors import one_line
from distinfer.job.storage import Input

_TITLE_ADVICE = "set 'input.skip_rows' if lines stand above the header"
_NAMES_ADVICE = "give 'input.names' if there is no header"


@dataclass(frozen=True, slots=True)
class _Layout:
    dialect: Dialect
    names: tuple[str, ...]
    offsets: tuple[int, ...]


@dataclass(frozen=True)
class Delimited(Format):
    is_text = True

    delimiter: str = ","  # unless the file plainly has another

    def inspect(self, store: Store, listed: Stamp, options: Input) -> Contents:
        with store.open(listed.path) as source:
            text = Text(source, stamp := store.stamp(listed.path, source), options)
            head, delimiter = text.head(), self.delimiter
            if hint := re.match(rb'"?sep=([ -~\t])"?[,;]*(\r\n?|\n)', head.data):  # as Excel reads and writes it
                head, delimiter = _after(head, hint.end()), hint[1].decode()
            if not options.names and (blank := re.match(rb"(?:[ \t,;]*+[\r\n])++", head.data)):
                head = _after(head, blank.end())
            if not head.data.strip():
                return Contents(stamp, pa.schema([]), (), 0)
            dialect = find_dialect(head.data, delimiter, options)
            try:
                length = 0 if options.names else dialect.first_record(head.data)
                header = options.names or _header(head.data[:length], dialect)
            except BadRecord as fault:
                raise text.located(BadRecord(str(fault), head.offset + fault.at)) from None
            names = tuple(name or f"column_{number}" for number, name in enumerate(header, 1))
            found = text.scan(_after(head, length), dialect.whole, partial(_examine, dialect, names, options))
        kinds = [found.types.get(name, pa.null()) for name in names]
        if (number := found.doubts.get("decimal")) and pa.float64() in kinds:
            raise doubtful_point(number)
        if (line := found.doubts.get("quote")) and "quote" not in options.model_fields_set:
            raise Unreadable(
                f"the quoted value that opens in '{line}' spans lines that each look like a row; "
                "set input.quote=none if quotes are plain text here, or 'input.quote' to the quote if not"
            )
        # Spreadsheets add columns with neither name nor values.
        used = [place for place, kind in enumerate(kinds) if header[place] or not pa.types.is_null(kind)]
        if sum(not header[place] for place in used if place) >= max(1, len(used) / 2):
            raise Unreadable(f"most columns have no name in the header; {_TITLE_ADVICE}")
        schema = pa.schema([(names[place], kinds[place]) for place in used])
        layout = _Layout(dialect, names, tuple(found.offsets))
        notes = found.notes(stamp.path)
        return Contents(stamp, schema, tuple(found.blocks), found.offsets[-1], layout, notes, why_text=found.why_text)

    def open(self, file: InputFile, source: pa.NativeFile, wanted: pa.Schema) -> ReadBlocks:
        layout, options, text = file.layout, file.options, Text(source, file.stamp, file.options)
        fields = [field for field in wanted if field.name in layout.names]
        places = [layout.names.index(field.name) for field in fields]

        def table_of(number: int, data: bytes) -> pa.Table:
            parse = partial(_Rows, data, layout.dialect, len(layout.names), options)
            if len(table := parse(places or [0]).table) != file.blocks[number]:
                table = parse().filled().select(places or [0])  # only all columns tell which rows are empty
            columns = {
                field.name: converted(cells, field.type, layout.dialect)
                for field, cells in zip(fields, table.columns, strict=False)
            }
            return pa.table(columns) if columns else table.select([])

        return partial(text.parsed, layout.offsets, table_of)


class _Rows:
    """A block's cells as text. Columns go by their place, since names may repeat."""

    def __init__(self, data: bytes, dialect: Dialect, width: int, options: Input, places: Sequence[int] = ()) -> None:
        self._data, self._dialect, self._options = dialect.trimmed(data), dialect, options
        if self._data.startswith(codecs.BOM_UTF8):  # part of a value here, and pyarrow drops one
            self._data = codecs.BOM_UTF8 + self._data
        self._misfit: pa.csv.InvalidRow | None = None
        self.malformed = 0
        names = [str(place) for place in range(width)]
        try:
            self.table = pa.csv.read_csv(
                pa.BufferReader(self._data),
                pa.csv.ReadOptions(use_threads=False, block_size=len(self._data) + 1, column_names=names),
                # A blank line is how some writers put a null in a file of one column.
                _parse_options(dialect, ignore_empty_lines=width > 1, invalid_row_handler=self._on_misfit),
                pa.csv.ConvertOptions(
                    check_utf8=False,  # the scan has done so
                    column_types=dict.fromkeys(names, pa.string()),
                    include_columns=[names[place] for place in places],
                    null_values=list(options.nulls),
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=False,
                ),
            )
        except pa.ArrowInvalid:
            if (row := self._misfit) is None:
                raise
            found = re.search(rb"(?<![^\r\n])%s(?![^\r\n])" % re.escape(row.text.encode()), data)
            raise BadRecord(
                f"'{one_line(row.text, 60)}' has {row.actual_columns} values, and the header {width}; {_TITLE_ADVICE}, "
                f"'input.delimiter' if that is not {dialect.delimiter!r}, or input.malformed=skip to drop such rows",
                found.start() if found else 0,
            ) from None

    def _on_misfit(self, row: pa.csv.InvalidRow) -> str:
        if not row.text.strip(f" \t\x1a{self._dialect.delimiter}"):
            return "skip"
        self.malformed += 1
        self._misfit = row
        return "skip" if self._options.malformed == "skip" else "error"

    def filled(self) -> pa.Table:
        """Less the rows that have nothing in any column."""
        if self._options.empty_rows == "keep" or not all(column.null_count for column in self.table.columns):
            return self.table
        return self.table.filter(reduce(pc.or_, map(pc.is_valid, self.table.columns)))


def _examine(dialect: Dialect, names: tuple[str, ...], options: Input, data: bytes) -> Findings:
    rows = _Rows(data, dialect, len(names), options)
    table = rows.filled()
    found = Findings([len(table)], {}, rows.malformed, len(rows.table) - len(table))
    columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
    # Many TSV files quote nothing, and there two stray quotes would make one value of all rows between them.
    if dialect.delimiter == "\t" and dialect.quote and (rows.malformed or any(map(_holds_tab, columns))):
        for line in dialect.long_values(data, len(names)):
            found.doubt("quote", line and one_line(line, 60))
    is_point_guessed = dialect.delimiter == ";" and dialect.decimal == "." and not options.decimal
    for name, cells, (kind, value) in zip(names, columns, inferred(columns, dialect), strict=True):
        if is_point_guessed and kind == pa.float64() and options.types.get(name) != "string":
            for number in points_in(cells):
                found.doubt("decimal", number)
        if name in options.types:
            _require_convertible(cells, name, options.types[name], dialect, data)
            kind, value = pa.type_for_alias(options.types[name]), None
        found.types[name] = kind
        if value is not None:
            found.why_text[name] = value
    return found


def _holds_tab(cells: pa.Array) -> bool:
    return (text := cells.buffers()[2]) is not None and b"\t" in text.to_pybytes()


def _require_convertible(cells: pa.Array, name: str, kind: str, dialect: Dialect, data: bytes) -> None:
    if not is_convertible(cells, pa.type_for_alias(kind), dialect):
        if len(cells) > 1:
            for half in (cells[: len(cells) // 2], cells[len(cells) // 2 :]):
                _require_convertible(half, name, kind, dialect, data)
        value = cells[0].as_py()
        found = re.search(rb"(?<![\w.])%s(?![\w.])" % re.escape(value.encode()), data)
        raise BadRecord(
            f"'{one_line(value, 60)}' in the column '{name}' is no {kind}; "
            "list it in 'input.nulls' if it stands for a missing value",
            found.start() if found else 0,
        )


def _header(line: bytes, dialect: Dialect) -> tuple[str, ...]:
    try:
        line.decode()
    except UnicodeDecodeError as error:
        raise BadRecord(NOT_UTF8, error.start) from None
    source = pa.BufferReader(dialect.trimmed(line) + b"\n")
    read_options = pa.csv.ReadOptions(use_threads=False, block_size=len(line) + 2)
    names = tuple(name.strip() for name in pa.csv.read_csv(source, read_options, _parse_options(dialect)).column_names)
    is_numbered = list(filter(None, names)) == [str(number) for number in range(sum(map(bool, names)))]  # by pandas
    if not is_numbered and all(re.fullmatch(r"([-+]?\d[\d.,]*(e[-+]?\d+)?)?", name) for name in names):
        raise BadRecord(f"the header holds only numbers; {_NAMES_ADVICE}, or with input.skip_rows=1 if it is one", 0)
    return names


def _parse_options(dialect: Dialect, **more: object) -> pa.csv.ParseOptions:
    return pa.csv.ParseOptions(
        delimiter=dialect.delimiter, quote_char=dialect.quote or False, newlines_in_values=True, **more
    )


def _after(block: Block, length: int) -> Block:
    return Block(block.data[length:], block.offset + length)
