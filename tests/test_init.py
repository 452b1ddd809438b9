import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
import yaml

import distinfer
from distinfer.api.init import init
from tests.support import data, models, reference, task_models
from tests.support.command import command
from tests.support.jobs import assert_close
from tests.support.task_models import TABLE, write_json

TEXTS = data.texts(12, 8, 20)
FIRST_IDS = [models.token_inputs(text)["input_ids"][0, 1] for text in TEXTS]


def proposed(work, model, table, **options):
    """Saves the job in another folder than that of the paths, and runs it."""
    data.write(work.input, table)
    work.proposal = init(model, work.input, output=work.output, **options)
    work.job = yaml.safe_load(work.proposal.text)
    (file := work.folder.parent / "saved.yaml").write_text(work.proposal.text)
    distinfer.submit(file, ["device=cpu", "precision=fp32"], overwrite=True)
    return pq.read_table(work.output)


def sentence_files(folder, pooling, *others):
    kinds = ["Transformer", "Pooling", *others]
    listed = [
        {"type": f"sentence_transformers.models.{kind}", "path": kind if n else ""} for n, kind in enumerate(kinds)
    ]
    write_json(folder, "modules.json", listed)
    write_json(folder, "Pooling/config.json", pooling)


def test_command_prints_a_job_that_runs_as_it_is(work, encoder, monkeypatch):
    monkeypatch.chdir(work.folder)
    data.write(work.input, {"id": [f"row {n}" for n in range(12)], "text": TEXTS})
    work.file.write_text(printed := (result := command("init", encoder, "in")).stdout)
    assert ("precision: auto" in printed, result.stderr, len(printed.splitlines()) < 16) == (True, "", True)
    result = pq.read_table(work.submit("device=cpu").output)
    assert_close(result["embedding"], reference.embeddings(encoder, map(models.token_inputs, TEXTS)), 0.02)


def test_pooling_and_prompt_come_from_the_models_files(work):
    sentence_files(model := models.encoder(work / "model"), {"pooling_mode_cls_token": True})
    prompts = {"prompts": {"query": "letter: #", "other": "x"}, "default_prompt_name": "query"}
    write_json(model, "config_sentence_transformers.json", prompts)
    result = proposed(work, model, {"text": TEXTS})
    rows = [models.token_inputs(f"letter : # {text}") for text in TEXTS]
    assert_close(result["embedding"], [tokens[0] for tokens in reference.one_at_a_time(model, rows)])


def test_onnx_file_without_the_models_last_layers_is_not_taken_for_it(work):
    sentence_files(model := models.encoder(work / "model"), {"pooling_mode": "max"})
    with pytest.raises(distinfer.Refused, match=r"lacks the layers in modules\.json.* no file 'model\.safetensors'"):
        proposed(work, model, {"text": TEXTS})


def test_classifier_on_ambiguous_columns_that_include_a_label(work):
    model, table = task_models.text_classifier(work / "model"), {"title": ["a"] * 12, "1e3": TEXTS, "label": range(12)}
    result = proposed(work, model, table)
    assert result["label"].to_pylist() == np.array(["bad", "good"])[TABLE[FIRST_IDS, :2].argmax(1)].tolist()
    assert result.column_names == ["title", "1e3", "label", "scores", "_error"]
    assert "# CHECK: the column is ambiguous: took '1e3', but 'title'" in work.proposal.text
    assert len(work.proposal.notes) == 2
    proposed(work, model, table, columns=["title"])
    assert (work.job["feed"], "is ambiguous" in work.proposal.text) == ([{"text": "title"}], False)


@pytest.mark.parametrize(
    ("config", "scale"),
    [({}, lambda x: 1 / (1 + np.exp(-x))), ({"sbert_ce_default_activation_function": "torch.nn.Identity"}, np.array)],
)
def test_cross_encoder_takes_the_query_first(work, config, scale):
    model = task_models.text_classifier(work / "model", ["LABEL_0"], **config)
    result = proposed(work, model, {"passage": data.texts(12, 30, 40, seed=1), "query": TEXTS})
    assert_close(result["score"], scale(TABLE[FIRST_IDS, 0]))


@pytest.mark.parametrize(
    ("make", "column", "new"),
    [
        (task_models.token_scorer, TEXTS, ["data", "label", "token_ids"]),
        (task_models.language_model, TEXTS, ["data", "perplexity", "log_likelihood"]),
        (lambda folder: models.resnet(folder, classes=30), data.jpegs(12), ["label", "top5"]),
        (task_models.image_encoder, data.jpegs(12), ["embedding"]),
    ],
)
def test_each_kind_of_model_gets_its_columns(work, make, column, new):
    result = proposed(work, make(work / "model"), {"id": range(12), "data": column})
    assert result.column_names == ["id", *new, "_error"]


def test_detectors_spare_class_has_a_name(work):
    result = proposed(work, task_models.detector(work / "model"), {"photo": data.jpegs(2)})
    assert result["label"].to_pylist() == [["dog", "no object"]] * 2


def test_features_less_the_key_and_the_target(work, mlp):
    table = data.features(20).append_column("target", [range(20)])
    assert_close(proposed(work, mlp, table)["score"], reference.tabular(mlp, table))
    with pytest.raises(distinfer.Refused, match=r"cannot tell what feeds .*'x'.*--column"):
        proposed(work, mlp, data.features(20, width=5))


def test_columns_that_cannot_fit_are_passed_over(work, mlp):
    table = data.features(20).append_column("tags", [[[1, 2, 3]] * 20])
    assert_close(proposed(work, mlp, table)["score"], reference.tabular(mlp, table))
    proposed(work, task_models.image_encoder(work / "model"), {"sha": [b"\x01" * 32] * 2, "photo": data.jpegs(2)})
    assert (work.job["feed"], work.proposal.notes) == ([{"image": "photo"}], [])


def test_key_that_stands_in_for_a_feature_is_marked(work, mlp):
    proposed(work, mlp, data.features(20, width=31))
    assert "# CHECK: took 'id'" in work.proposal.text


def test_rows_without_a_text_do_not_fail_the_job(work, encoder):
    assert proposed(work, encoder, {"text": [*TEXTS, None]})["_error"].null_count == 12
    assert "lack a value" in work.proposal.notes[0]


def test_missing_values_go_to_a_model_that_fills_them_in(work):
    graph = """<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 1]> g (float[N, 1] fare_paid) => (float[N, 1] y) {
        y = ai.onnx.ml.Imputer<imputed_value_floats = [7.0], replaced_value_float = nan>(fare_paid) }"""
    onnx.save(onnx.parser.parse_model(graph), work / "m.onnx")
    assert proposed(work, work / "m.onnx", {"Fare paid": [1.0, None]})["y"].to_pylist() == [1, 7]
