"""CSV, TSV and JSON Lines, as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import subprocess
import sys

import pyarrow as pa
import pytest

import distinfer
from distinfer.data.formats import text
from distinfer.data.reader import Reader
from distinfer.data.shards import Segment
from tests.support import inputs

CLEAN = 'id,note,x\n007,"a, ""b""",1.5\n8,größe,2\n'
ROWS = [{"id": "007", "note": 'a, "b"', "x": 1.5}, {"id": "8", "note": "größe", "x": 2.0}]
SEMICOLONS = 'id;note;x\n007;"a, ""b""";1.5\n8;größe;2\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
PACKERS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
PACKERS[".zst"] = lambda content: pa.compress(content, "zstd", asbytes=True)


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 128)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        ("a.csv", CLEAN.replace("\n", "\r"), {}),
        ("A.CSV", CLEAN.rstrip(), {}),
        ("a.csv", "\n,,\n" + CLEAN.replace("\n", "\n\n,,\n  \n"), {}),
        ("a.csv", CLEAN.replace("\n", ",,\n"), {}),
        ("a.csv", 'id, note, x\n007, "a, ""b""", 1.5\n8,   größe , 2\n', {}),
        ("a.csv", '"id","note","x"\n"007","a, ""b""","1.5"\n"8","größe"," 2 "\n', {}),
        ("a.csv", SEMICOLONS, {}),
        ("a.csv", SEMICOLONS.replace("1.5", "1,5"), {}),
        ("a.csv", "sep=:\n" + SEMICOLONS.replace(";", ":"), {}),
        ("a.tsv", SEMICOLONS.replace(";", "\t"), {}),
        ("a.tsv", CLEAN, {}),
        ("a.txt", SEMICOLONS.replace(";", "^"), {"format": "csv", "delimiter": "^"}),
        ("a.csv", "Sales,,\nof 2027\n" + CLEAN, {"skip_rows": 2}),
        ("a.csv", CLEAN.partition("\n")[2], {"names": ["id", "note", "x"]}),
        ("a.csv", CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        ("a.csv", CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        ("a.csv", CLEAN + "1,2\n", {"malformed": "skip"}),
        ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n"), {}),
        ("a.json", "".join(json.dumps(row, indent=2) for row in ROWS), {}),
        ("a.ndjson", LINES.encode("utf-16"), {"encoding": "utf-16"}),
        ("a.jsonl", LINES + '{"id": "9", "no', {"malformed": "skip"}),
    ],
)
def test_same_rows_as_from_a_clean_file(save, name, content, options):
    assert inputs.read(save(name, content), **options).to_pylist() == ROWS


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", CLEAN.encode("cp1252"), {}, "line 3: it is not UTF-8; set 'input.encoding'"),
        ("a.csv", "größe\n1\n".encode("cp1252"), {}, "line 1: it is not UTF-8"),
        ("a.jsonl", LINES.encode("utf-16"), {}, "set 'input.encoding'"),
        ("a.csv", b"a\n\x81\n", {"encoding": "cp1252"}, "it is not cp1252"),
        ("a.csv", CLEAN + "1,2\n", {}, "line 4: '1,2' has 2 values, and the header 3; .*input.malformed=skip"),
        ("a.csv", CLEAN.encode() + b"1,\xff\n", {"encoding": "utf-8-sig"}, "line 4: it is not UTF-8"),
        ("a.csv", "Sales\n" + SEMICOLONS, {}, "line 2: .*'input.skip_rows'"),
        ("a.csv", "Sales,,\n" + CLEAN, {}, "'input.skip_rows'"),
        ("a.csv", "1.5,2\n3,4\n", {}, "'input.names'"),
        ("a.csv", "a,b;c\n1,2;3\n", {}, "set 'input.delimiter'"),
        ("a.csv", "a;b\n3;x\n1.200;y\n", {}, "'1.200' may be a fraction or thousands; set 'input.decimal'"),
        ("a.csv", 'a,b\n1,"open\n2,x\n', {}, "line 2: a quote is never closed"),
        ("a.csv", 'a,b\n1,"open\n' + "2,x\n" * 999, {"max_row_size": 999}, "line 2: .*'input.max_row_size'"),
        ("a.tsv", 'a\tb\n1\t"Hi" he said\n', {}, "line 2: text follows a closing quote; .*input.quote=none"),
        ("a.csv", "a,a\n1,2\n", {}, "several columns named 'a'"),
        ("a.csv", "a\n" + "1\n" * 200 + "n/a\n", {"types": {"a": "int8"}}, "line 202: 'n/a' in the column 'a' is no"),
        ("a.csv", CLEAN, {"types": {"ID": "string"}}, "did you mean 'id'"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], {}, "cannot read"),
        ("a.csv.xz", lzma.compress(CLEAN.encode())[:-12], {}, "cannot read"),
        ("a.jsonl", LINES * 9 + '{"id": "9", "no', {}, "line 19: not a JSON object"),
        ("a.jsonl", LINES + '{"id": "9"\n', {}, "line 3: not a JSON object"),
        ("a.jsonl", LINES + "null\n", {}, "line 3: not a JSON object"),
        ("a.jsonl", '{"a": 1, "a": 2}', {}, "a key stands twice"),
        ("a.jsonl", '{"a": "\\ud800"}', {}, "line 1: .*surrogates"),
        ("a.jsonl", '{"a": ' + "[" * 40 + "]" * 40 + "}", {}, "nested more than 32 deep"),
        ("a.jsonl", '{"a": ' + "[" * 100_000 + "]" * 100_000 + "}", {}, "line 1"),
        ("a.jsonl", '{"a": 300}', {"types": {"a": "int8"}}, "'a' is no int8"),
        ("a.json", json.dumps(ROWS), {}, "holds a JSON array"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_refusal_names_the_cause(save, small_blocks, name, content, options, message):
    with pytest.raises(distinfer.Refused, match=message):
        inputs.read(save(name, content), **options)


@pytest.mark.parametrize(
    "odd",
    [
        "007",
        "+4930123",
        "12345678901234567890",
        "1234567890123456",
        "1234567890123456789.0",
        "12e3",
        "0x10",
        "NA",
        "2027-01-02",
        "1,5",
    ],
)
def test_one_odd_value_far_down_keeps_a_column_text(save, small_blocks, odd):
    found = inputs.dataset(path := save("a.tsv", "a\n" + "1.50\n" * 100 + odd))
    assert inputs.read(path)["a"].to_pylist() == ["1.50"] * 100 + [odd]
    assert f"has '{odd}' in it; 'input.nulls'" in found.type_advice("a")


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1", "", "-3"], {}, pa.array([1, None, -3])),
        (["1", "1e-05", "inf", "-.5"], {}, pa.array([1, 1e-5, float("inf"), -0.5])),
        (["True", "false"], {}, pa.array([True, False])),
        (["a", "", '""'], {}, pa.array(["a", None, ""])),
        (["1", "NA"], {"nulls": ["NA"]}, pa.array([1, None])),
        (["1.200", "2,5"], {"decimal": ",", "thousands": "."}, pa.array([1200, 2.5])),
        (["1\xa0200", "3"], {"thousands": "\xa0"}, pa.array([1200, 3])),
        (["1", "2"], {"types": {"a": "string"}}, pa.array(["1", "2"])),
        (['"Hi" he said', '5" nail'], {"quote": "none"}, pa.array(['"Hi" he said', '5" nail'])),
        (['5" nail', "1\x002"], {}, pa.array(['5" nail', "1\x002"])),
    ],
)
def test_values_of_cells(save, cells, options, expected):
    path = save("a.tsv", "a\tb\n" + "".join(f"{cell}\t0\n" for cell in cells))
    assert inputs.read(path, **options)["a"].combine_chunks() == expected


def test_empty_rows_are_counted_or_kept(save):
    path = save("a.csv", "a,b\n1,\n,\n,2\n")
    assert inputs.read(path, ["b"])["b"].to_pylist() == [None, 2]
    assert inputs.dataset(path).notes == [f"1 rows of {path} are left out, as 'input.empty_rows' is 'skip'"]
    assert inputs.read(path, empty_rows="keep")["b"].to_pylist() == [None, None, 2]


@pytest.mark.parametrize("far_apart", [False, True])
@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        ('"2027-01-02"', '"2027-01-02T03:04:05"', ["2027-01-02", "2027-01-02T03:04:05"]),
        ("1", "2.5", [1.0, 2.5]),
        ("1", "Infinity", [1.0, float("inf")]),
        ("1", "9007199254740993", [1, 9007199254740993]),
        ("0.5", "9007199254740993", ["0.5", "9007199254740993"]),
        ("1", "18446744073709551616", ["1", "18446744073709551616"]),
        ("1.50", '"a"', ["1.50", "a"]),
        ("true", '{"k": [1, "é"]}', ["true", '{"k":[1,"é"]}']),
        ("null", "[1]", [None, [1]]),
        ("[]", '[{"k": 1}, null]', [[], [{"k": 1}, None]]),
        ('{"k": 1}', '{"k": "a", "l": [2]}', [{"k": "1", "l": None}, {"k": "a", "l": [2]}]),
        ("{}", "{}", ["{}", "{}"]),
    ],
)
def test_json_values_that_differ_in_type(save, small_blocks, far_apart, first, last, expected):
    path = save("a.jsonl", f'{{"a": {first}}}\n' + "{}\n" * 200 * far_apart + f'{{"a": {last}}}\n')
    values = inputs.read(path)["a"].to_pylist()
    assert repr([values[0], values[-1]]) == repr(expected)


def test_files_agree_on_one_type(save, tmp_path):
    save("a.csv", "id,x\n1,1\n")
    save("b.csv", "x,id,more\n2.5,007,m\n")
    save("c.jsonl", '{"id": 3}\n')
    save("d.csv", "")
    save("e.csv", "id,x")
    expected = {"id": ["1", "007", "3"], "x": [1, 2.5, None], "more": [None, "m", None]}
    assert inputs.read(tmp_path).to_pydict() == expected
    assert inputs.read(tmp_path, ["more"])["more"].to_pylist() == expected["more"]
    assert inputs.dataset(tmp_path).notes == [f"{tmp_path}/d.csv is empty"]


@pytest.mark.parametrize("seed", range(20))
def test_any_text_survives_blocks_shards_and_packing(save, small_blocks, seed):
    chance = random.Random(seed)
    cells = ("a" + "".join(chance.choices('aé ,;"\n\r\t{', k=chance.choice([0, 3, 9, 300]))) for _ in range(999))
    rows = [{"n": number, "a": next(cells)[::-1], "b": next(cells)} for number in range(80)]
    ending, pack = list(PACKERS.items())[seed % 5]
    quoting = chance.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    writer = csv.DictWriter(written := io.StringIO(), "nab", delimiter=chance.choice(",;\t"), quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    for suffix, content in {".csv": written.getvalue(), ".jsonl": "\n".join(map(json.dumps, rows))}.items():
        found = inputs.dataset(save(f"a{suffix}{ending}", pack(content.encode())))
        shards = [window.table.to_pylist() for window in inputs.windows(found, None, chance.randint(1, 30))]
        assert [row for shard in shards for row in shard] == rows
        assert len(found.files[0].blocks) > 10


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_every_other_shard_costs_one_pass_at_most(save, small_blocks, monkeypatch, ending):
    content = "x\n" + "".join(f"{number}\n" for number in range(5000))
    found, starts, decoded = (
        inputs.dataset(save(f"a.csv{ending}", PACKERS[ending](content.encode()))),
        [],
        text.Text._decoded,
    )
    monkeypatch.setattr(text.Text, "_decoded", lambda self: starts.append(1) or decoded(self))
    reader = Reader(found.schema(["x"]))
    for start in [*range(0, 5000, 200), 100]:
        (window,) = reader.windows([Segment(found.files[0], start, start + 100)], 100)
        assert window.column("x").to_pylist() == list(range(start, start + 100))
    assert len(starts) == (2 if ending else 0)  # the second is for going back


def test_large_file_is_scanned_again_only_if_it_or_its_options_change(save, small_blocks, monkeypatch):
    scans, scan = [], text.Text._scan
    monkeypatch.setattr(text.Text, "_scan", lambda *given: scans.append(1) or scan(*given))
    path = save("a.jsonl", '{"a": [{"k": 1}], "b": 1}\n' * 99)
    assert inputs.read(path).to_pylist() == inputs.read(path).to_pylist() == [{"a": [{"k": 1}], "b": 1}] * 99
    assert len(scans) == 1
    assert inputs.read(path, types={"b": "string"})["b"][0].as_py() == "1"
    save("a.jsonl", path.read_text() + '{"b": 0.5}')
    assert inputs.read(path)["b"].to_pylist() == [1] * 99 + [0.5]


def test_reader_options_count_in_the_fingerprint(work, double):
    work.input.mkdir()
    (work.input / "a.csv").write_text("id,x\nNA,1\n")
    assert work.score(double).to_pylist() == [{"id": "NA", "x": 1, "y": 2, "_error": None}]
    assert work.submit("input.timeout=5", "input.encoding=UTF8").scored_rows == 0
    with pytest.raises(distinfer.Refused, match="the reader options of 'input' changed"):
        work.submit("input.nulls=[NA]")


def test_no_format_loads_pandas(work, double):
    work.define(double, {"x": [1], "kept": ["a"]})
    (work.input / "day=1").mkdir()
    (work.input / "day=1/a.csv").write_text("x,kept\n2,\n,\n3,b\n")
    (work.input / "a.jsonl").write_text('{"x": 3}')
    program = f"import sys, distinfer; print(distinfer.submit({str(work.file)!r}).rows, 'pandas' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "4 False\n"


def test_stray_quotes_in_a_tsv_swallow_no_rows(save):
    path = save("a.tsv", 'id\ttext\n0\tfine\n1\t"open\n2\tbetween\n3\tof 5"\n')
    with pytest.raises(distinfer.Refused, match=r"opens in '1 \"open' spans lines .* input\.quote=none"):
        inputs.read(path)
    assert inputs.read(path, quote="none")["id"].to_pylist() == [0, 1, 2, 3]
    assert inputs.read(path, quote='"')["id"].to_pylist() == [0, 1]
    sound = save("b.tsv", 'id\ttext\n1\t"two\nlines"\n2\t"if x:\n\treturn"\n3\t"a\nb\tc"\n')
    assert inputs.read(sound)["id"].to_pylist() == [1, 2, 3]


def test_point_that_may_group_thousands_is_refused_far_down(save, small_blocks):
    rows = "id;x\n" + "1;20\n" * 100 + "2;1.200\n"
    with pytest.raises(distinfer.Refused, match=r"'1\.200' may be a fraction or thousands"):
        inputs.read(save("a.csv", rows))
    assert inputs.read(save("a.csv", rows), decimal=",", thousands=".")["x"][-1].as_py() == 1200
    assert inputs.read(save("a.csv", rows + "1;20\n" * 100 + "3;0.5\n"))["x"][100].as_py() == 1.2


@pytest.mark.parametrize(
    ("cell", "kind", "options", "expected"),
    [
        ("1.5", "float64", {"decimal": ",", "thousands": "."}, None),
        ("1,50", "int64", {"thousands": ","}, None),
        ("0,500", "float64", {"thousands": ","}, None),
        ("1.200", "float64", {"decimal": ","}, None),
        ("0xFF", "int8", {}, None),
        ("1e300", "float32", {}, None),
        ("-inf", "float32", {}, float("-inf")),
        ("1.234.567,5", "float64", {"decimal": ",", "thousands": "."}, 1234567.5),
        ("12,34,567", "int64", {"thousands": ","}, 1234567),
        (" 1 200 ", "int64", {"thousands": " "}, 1200),
        ("1\xa0200", "int64", {"thousands": "\xa0"}, 1200),
    ],
)
def test_stated_type_changes_no_value(save, cell, kind, options, expected):
    path = save("a.csv", f"id|x\n1|7\n2|\n3|{cell}\n")
    if expected is None:
        with pytest.raises(distinfer.Refused, match=f"line 4: '{cell}' in the column 'x' is no {kind}"):
            inputs.read(path, types={"x": kind}, **options)
    else:
        assert inputs.read(path, types={"x": kind}, **options)["x"].to_pylist() == [7, None, expected]


def test_every_stream_of_an_xz_file_is_read_or_refused(save):
    first, second = lzma.compress(b"x\n1\n"), lzma.compress(b"2\n")
    assert inputs.read(save("a.csv.xz", first + bytes(4) + second + bytes(8)))["x"].to_pylist() == [1, 2]
    for damaged in (b"?" + second[1:], second[:-8]):
        with pytest.raises(distinfer.Refused, match="cannot read"):
            inputs.read(save("a.csv.xz", first + damaged))


def test_json_number_never_overflows_its_stated_type(save):
    lines, types = '{"x": 1.5}\n{"x": Infinity}\n{}\n', {"x": "float32"}
    assert inputs.read(save("a.jsonl", lines), types=types)["x"].to_pylist() == [1.5, float("inf"), None]
    with pytest.raises(distinfer.Refused, match=r"'x' is no float32: 1e\+300 is too large"):
        inputs.read(save("a.jsonl", lines + '{"x": 1e300}\n'), types=types)


def test_piece_without_a_header_is_refused(save):
    save("xaa.csv", "id,note\n1,x\n")
    with pytest.raises(distinfer.Refused, match=r"xab\.csv has none of the columns of .*xaa\.csv, and starts with '2'"):
        inputs.read(save("xab.csv", "2,y\n3,z\n").parent)
