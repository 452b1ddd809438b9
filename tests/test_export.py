import json
import shutil

import pytest

import distinfer
from distinfer.api.init import init
from distinfer.models.hugging_face import export
from tests.support import data, models
from tests.support.jobs import assert_close
from tests.support.task_models import write_json

BERT = {"model_type": "bert", "architectures": ["BertModel"]}
DENSE = {"activation_function": "torch.nn.modules.activation.Tanh"}
needs_pytorch = pytest.mark.skipif(bool(export.missing_export_libraries()), reason="needs the 'export' extra")


def listed(*kinds):
    names = [kind if "." in kind else f"sentence_transformers.models.{kind}" for kind in ("Transformer", *kinds)]
    return [{"type": name, "path": str(number or "")} for number, name in enumerate(names)]


@pytest.fixture
def checkpoint(work):
    write_json(work / "model", "config.json", BERT)
    (work / "model/model.safetensors").write_bytes(b"weights")
    return work / "model"


@pytest.fixture
def exports(monkeypatch):
    """In place of PyTorch: each export has other bytes. Holds the files that each was shown."""
    shown = []

    def run(source, target):
        shown.append(sorted(path.name for path in source.iterdir()))
        models.from_text(
            target / "model.onnx", f"(float[N] x) => (float[N] y) {{ v{len(shown)} = Neg(x)  y = Abs(x) }}"
        )

    monkeypatch.setattr(export, "missing_export_libraries", list)
    monkeypatch.setattr(export, "_run_exporter", run)
    return shown


def test_export_is_made_once_and_a_job_outlives_it(work, checkpoint, exports, cache_folder):
    for name in ("modeling_own.py", "pytorch_model.bin", "adapter_config.json"):
        (checkpoint / name).touch()
    work.score("model", {"x": [-1.0, 2.0]})
    work.submit()
    assert exports == [["config.json", "model.safetensors"]]
    shutil.rmtree(cache_folder)
    assert (work.submit().scored_rows, len(exports)) == (0, 2)
    (checkpoint / "model.safetensors").write_bytes(b"tuned")
    with pytest.raises(distinfer.Refused, match="the model's graph or weights changed"):
        work.submit()


def test_an_onnx_file_is_preferred_unless_the_job_names_the_checkpoint(work, checkpoint, exports):
    models.from_text(checkpoint / "onnx/model.onnx", "(float[N] x) => (float[N] y) { y = Neg(x) }")
    assert work.score("model", {"x": [2.0]})["y"].to_pylist() == [-2]
    assert work.score({"path": "model", "file": "model.safetensors"})["y"].to_pylist() == [2]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": {"architecture": "resnet18"}}, "no config.json with a 'model_type'"),
        ({"config.json": {**BERT, "auto_map": {"AutoModel": "own.BertModel"}}}, "code of its own"),
        ({"config.json": {**BERT, "architectures": ["T5ForConditionalGeneration"]}}, "generates in a loop"),
        ({"modules.json": listed("own.Pooling")}, "has the module 'own.Pooling'"),
        ({"modules.json": [*listed(), {"type": "x", "path": "../up"}]}, "outside the model's folder"),
        (
            {"modules.json": listed("Pooling", "Dense"), "1/config.json": {"a": 1}, "2/config.json": DENSE},
            "lacks 2/model",
        ),
        ({"modules.json": listed("Dense"), "1/config.json": {"activation_function": "os.system"}}, "activation of '1'"),
    ],
)
def test_what_is_refused_before_pytorch_starts(work, checkpoint, exports, files, message):
    for name, content in files.items():
        write_json(checkpoint, name, content)
    with pytest.raises(distinfer.Refused, match=message):
        work.score("model", {"x": [1.0]})
    assert not exports


def test_shards_must_be_safetensors(work, checkpoint, exports):
    (checkpoint / "model.safetensors").rename(checkpoint / "a.safetensors")
    write_json(checkpoint, "model.safetensors.index.json", {"weight_map": {"w": "a.safetensors"}})
    work.score("model", {"x": [1.0]})
    assert "a.safetensors" in exports[0]
    write_json(checkpoint, "model.safetensors.index.json", {"weight_map": {"w": "a.bin"}})
    with pytest.raises(distinfer.Refused, match=r"must list \.safetensors files"):
        work.submit()


@needs_pytorch
def test_sentence_model_with_a_dense_layer_and_no_tokenizer_file(work):
    import safetensors.torch
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=100, max_position_embeddings=32, **sizes)
    (bert := transformers.BertModel(config).eval()).save_pretrained(model := work / "model")
    (model / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *data.WORDS, "[MASK]"]))
    write_json(model, "tokenizer_config.json", {"do_lower_case": False})
    write_json(model, "sentence_bert_config.json", {"max_seq_length": 12, "do_lower_case": True})
    write_json(model, "modules.json", listed("Pooling", "Dense", "Normalize"))
    write_json(model, "1/config.json", {"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": True})
    write_json(model, "2/config.json", DENSE)
    dense = {"linear.weight": torch.randn(5, 32) / 6, "linear.bias": torch.randn(5)}
    safetensors.torch.save_file(dense, model / "2/model.safetensors")

    texts = data.texts(20, 8, 20)
    data.write(work.input, {"text": [text.upper() for text in texts]})
    work.file.write_text(init(model, work.input, output=work.output).text)
    work.submit("precision=fp32", "device=cpu")
    with torch.no_grad():
        hidden = [bert(torch.tensor(models.token_inputs(text, max_length=12)["input_ids"]))[0][0] for text in texts]
        pooled = torch.stack([torch.cat([tokens.amax(0), tokens[-1]]) for tokens in hidden])
        expected = torch.nn.functional.normalize(torch.tanh(pooled @ dense["linear.weight"].T + dense["linear.bias"]))
    assert_close(work.read()["embedding"], expected.numpy())

    from distinfer.models.hugging_face import exporter, network

    example = {name: torch.tensor(ids) for name, ids in models.token_inputs("the river").items()}
    graph = export.export(model / "model.safetensors", None).graph
    off = {name: tensor.detach() * 1.01 for name, tensor in network.Network(model)(example).items()}
    with pytest.raises(distinfer.Refused, match="differs from the PyTorch model"):
        exporter.require_agreement(graph, [example], [off])

    settings = json.loads((model / "config.json").read_text())
    write_json(model, "config.json", {**settings, "architectures": ["BertForSequenceClassification"]})
    (model / "modules.json").unlink()
    with pytest.raises(distinfer.Refused, match=r"lack 'classifier\.bias', 'classifier\.weight'"):
        network.Network(model)
