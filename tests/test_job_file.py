"""The job file and its overrides: what they accept, and how they refuse."""

import pytest

import distinfer
from distinfer.job import yaml_file
from distinfer.job.source import JobSource
from tests.support import data

START = "model: m.onnx\ninput: in\noutput: out\n"


def load(work, text, *overrides):
    work.file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return JobSource(work.file, overrides).job


def test_defaults_and_paths_start_at_the_files_folder(work, monkeypatch):
    monkeypatch.chdir("/")
    job = load(work, START)
    assert (job.model.path, job.input.path, job.output.path) == (
        str(work / "m.onnx"),
        (str(work / "in"),),
        str(work / "out"),
    )
    assert (job.precision, job.output.format, job.max_failed.allowed(2500)) == ("fp32", "parquet", 2)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("precison: fp16", "line 4: precison: unknown key 'precison'; did you mean 'precision'?"),
        ("precision: fp61", "line 4: precision: unknown value 'fp61'; did you mean 'fp16'?"),
        (
            "feed:\n  - text: a\n    max_lenght: 3",
            "line 6: feed.0.max_lenght: unknown key 'max_lenght'; did you mean 'max_length'?",
        ),
        ("feed:\n  - txt: a", "line 5: feed.0.txt: unknown kind of feed 'txt'; did you mean 'text'?"),
        (
            "fetch:\n  e:\n    apply:\n      - normalise",
            "line 7: fetch.e.apply.0: unknown step 'normalise'; did you mean 'normalize'?",
        ),
        ("fetch:\n  e: {apply: [argmax, softmax]}", "line 5: fetch.e.apply: 'softmax' cannot come after 'argmax'"),
        ("fetch:\n  e: {apply: [top_k]}", "'top_k' needs a value"),
        ("fetch:\n  e: {python: steps.py}", "line 5: fetch.e.python: expected 'module:function'"),
        ("batch:\n  rows: 0", "line 5: batch.rows: expected greater than 0"),
        ("batch: 64", "line 4: batch: expected a mapping with keys such as 'rows'"),
        ("max_failed: 5", "line 4: max_failed: expected less than or equal to 1"),
        ("device: cpu\nbackend: tensorrt", "line 5: backend: 'tensorrt' does not run on 'device: cpu'"),
        ("keep: [a]\nkeep: [b]", "line 5: not valid YAML: the key 'keep' stands twice"),
        ("keep: [a\nfeed: []", "line 5: not valid YAML"),
        ("keep: " + "[" * 50 + "]" * 50, "nested more than 32 deep"),
        ("batch:\n\trows: 3", "line 5: not valid YAML: a tab indents this line"),
        ("device:\xa0cpu\nkeep: []", "line 4: not valid YAML: this line has a no-break space"),
        ("device:cpu\nkeep: []", "line 4: not valid YAML: a space must follow the colon"),
        ("```\n", "line 4: not valid YAML: remove the ``` lines"),
        ("device:", "line 4: device: the value is missing"),
        ("keep: &a [*a]", "nested more than 32 deep"),
        ("keep: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_mistakes_are_refused_with_their_line(work, rest, message):
    with pytest.raises(distinfer.Refused) as refusal:
        load(work, START + rest)
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"), [("", "is a mapping"), ("model: m\ninput: i", "output: this key is required")]
)
def test_incomplete_file(work, text, message):
    with pytest.raises(distinfer.Refused, match=message):
        load(work, text)


def test_overrides_reach_into_sections_lists_and_shorthands(work):
    overrides = ["output.format=jsonl", "batch.rows=8", "feed.0.max_length=9", "fetch.e.apply=[softmax]", "keep=[a, b]"]
    job = load(work, START + "feed:\n  - text: a\nfetch:\n  e: logits", *overrides, "tolerance=1e-2")
    assert (job.output.path, job.output.format, job.batch.rows) == (str(work / "out"), "jsonl", 8)
    assert (job.feed[0].max_length, job.fetch["e"].tensor, job.keep, job.tolerance) == (9, "logits", ("a", "b"), 0.01)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("batch", "expected key=value"),
        ("input=https://host/a.csv", "'https://' is not supported"),
        ("input=s3://host:9000/bucket", "a server goes in 'endpoint'"),
        ("input=s3://bucket?regoin=a", "did you mean 'region'"),
        ("input.encoding=rot13", "unknown encoding"),
        ("input.delimiter=ab", "one ASCII character"),
        ("input.thousands=.", "set 'decimal' too"),
        ("feed.3.text=a", "not a position"),
        ("batch.row=3", "'batch.row=3': .* did you mean 'rows'"),
    ],
)
def test_bad_overrides(work, override, message):
    with pytest.raises(distinfer.Refused, match=message):
        load(work, START + "feed: [{text: a}]", override)


def test_names_that_yaml_would_take_for_something_else_stay_text(work):
    job = load(work, START + "keep: [no, on, 007, 2024-01-02, 2020, 12:30]")
    assert job.keep == ("no", "on", "007", "2024-01-02", "2020", "12:30")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_saved_on_windows(work, encoding):
    text = START + "keep: [größe]\n"
    assert load(work, text.replace("\n", "\r\n").encode(encoding)) == load(work, text)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("feed:\n  - text: reveiw", "line 5: feed.0.text: the input has no column 'reveiw'; did you mean 'review'?"),
        ("feed:\n  - text: id", "line 5: feed.0.text: the column 'id' is int64, but 'text' takes strings"),
        ("feed:\n  - {text: review, max_length: 2}", "leaves no room for text"),
        ("feed: [{text: review}]\nkeep: [ID]", "line 5: keep: the input has no column 'ID'; did you mean 'id'?"),
        (
            "feed: [{text: review}]\nfetch:\n  e: last_hiden_state",
            "line 6: fetch.e.tensor: the model has no tensor 'last_hiden_state'; did you mean 'last_hidden_state'?",
        ),
        ("feed: [{text: review}]\nfetch:\n  id: last_hidden_state", "line 6: fetch.id: 'id' is also a kept column"),
        (
            "feed: [{text: review}]\nfetch:\n  e: {apply: [mean_pool, cls_pool]}",
            "'cls_pool' needs [rows, tokens, features]",
        ),
        ("feed: [{text: review}]\nfetch:\n  e: {apply: [cls_pool, label]}", "list the class names in 'labels'"),
        ("feed: [{text: review}]\npartition: {exclude_ops: [Sofmax]}", "did you mean 'Softmax'?"),
        (
            "feed: [{column: review, to: input_id}]",
            "feed.0.to: the model has no input 'input_id'; did you mean 'input_ids'?",
        ),
        ("feed: [{column: review, to: input_ids}]", "to tokenise it, use 'text'"),
        (
            "",
            "'input_ids' (int64[?, ?]), and no column has that name; add a feed such as {text: COLUMN}",
        ),
    ],
)
def test_job_is_checked_against_model_and_data(work, encoder, rest, message):
    data.write(work.input, {"id": [1], "review": ["the river"]})
    work.file.write_text(f"model: {encoder}\ninput: in\noutput: out\n{rest}")
    with pytest.raises(distinfer.Refused) as refusal:
        work.submit()
    assert message in str(refusal.value)
    assert not work.output.exists()


def test_job_as_a_mapping(work, mlp):
    data.write(work.input, {"x": [[0.0] * 32]})
    assert distinfer.submit({"model": mlp, "input": work.input, "output": work.output}).rows == 1


def test_values_survive_being_written_for_another_machine():
    values = {"text": ["1e3", "007", "null", "größe 🙂\n"], "numbers": (1e-5, float("-inf"), 3, True, None)}
    assert yaml_file.parse(yaml_file.dump(values))[0] == {**values, "numbers": list(values["numbers"])}


def test_input_survives_being_written_for_another_machine(work):
    job = load(work, START, "input.max_row_size=1MB", "input.delimiter=tab", "input.types={id: string}")
    assert load(work, yaml_file.dump({"model": "m", "input": job.input.model_dump(), "output": "o"})).input == job.input
