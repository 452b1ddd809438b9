"""Whole Paddle models, loaded and in jobs. DISTINFER_PADDLE_MODELS may name a folder with the public ones."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import distinfer
from distinfer.fleet import ray_jobs
from distinfer.job.source import JobSource
from distinfer.models.loading import load_program
from tests.paddle import writing
from tests.paddle.running import assert_matches, run

OURS = Path(__file__).parent / "paddle/models"
SPLIT = ["tiny_tp2", "tiny_pp2", "tiny_tp2_pp2"]
WHOLE = [folder.name for folder in sorted(OURS.iterdir()) if folder.name not in SPLIT]
PUBLIC = ["ppocr_v2_cls", "ppocr_v4_rec", "slanet_plus", "lac_seg"]


def model_folder(name):
    if name not in PUBLIC:
        return OURS / name
    if not os.environ.get("DISTINFER_PADDLE_MODELS"):
        pytest.skip("DISTINFER_PADDLE_MODELS names no folder of public models")
    return Path(os.environ["DISTINFER_PADDLE_MODELS"]) / name


def arrays(folder):
    return (dict(np.load(folder / f"{kind}.npz")) for kind in ("input", "expected"))


def assert_gives_expected(program, folder):
    inputs, expected = arrays(folder)
    outputs = run(program, inputs)
    assert outputs.keys() == expected.keys()
    for name in expected:
        assert_matches(outputs[name], expected[name])


def assert_job_gives_expected(work, folder, **keys):
    inputs, expected = arrays(folder)
    columns = {
        name: [part.ravel().tolist() for part in np.split(array, inputs[f"{name}.lod"][1:-1])]
        if f"{name}.lod" in inputs
        else array.tolist()
        for name, array in inputs.items()
        if not name.endswith(".lod")
    }
    result = work.score(**{"model": str(folder), "table": columns, "keep": [], **keys})
    for name in (name for name in expected if not name.endswith(".lod")):
        rows = result[name].to_pylist()
        if f"{name}.lod" in expected:
            assert list(map(len, rows)) == np.diff(expected[f"{name}.lod"]).tolist()
            rows = np.concatenate(rows)[:, np.newaxis]
        assert_matches(rows, expected[name])


@pytest.mark.parametrize("name", [*WHOLE, *SPLIT, *PUBLIC])
def test_loaded_model(name):
    assert_gives_expected(load_program(model_folder(name)), model_folder(name))


@pytest.mark.parametrize("name", [name for name in (*WHOLE, *PUBLIC) if name != "tiny_control_flow_pir"])
def test_job(work, name):
    assert_job_gives_expected(work, model_folder(name))


def test_job_keeps_rows_apart_where_a_branch_looks_at_the_whole_batch(work):
    inputs, expected = arrays(folder := OURS / "tiny_control_flow_pir")
    result = work.score(str(folder), {"x": inputs["x"].tolist()}, feed=[{"value": inputs["n"].tolist(), "to": "n"}])
    alone = [run(load_program(folder), inputs | {"x": row[np.newaxis]})["fetch_name_0"][0] for row in inputs["x"]]
    assert not np.allclose(alone, expected["fetch_name_0"])
    assert_matches(result["fetch_name_0"].to_pylist(), np.array(alone))


@pytest.mark.parametrize("name", SPLIT)
def test_ranks_as_threads(work, threads, name):
    assert_job_gives_expected(work, OURS / name)
    assert work.summary.ranks == len(list((OURS / name).glob("rank_*")))


def test_ranks_on_ray(work, address, request):
    for name in SPLIT if request.config.getoption("--full") else SPLIT[-1:]:
        assert_job_gives_expected(work, OURS / name, cluster=address)


@pytest.mark.parametrize(
    ("name", "program", "parameters"),
    [
        ("tiny_transformer", "inference.pdmodel", "inference.pdiparams"),
        ("tiny_transformer_pir", "inference.json", "inference.pdiparams"),
        ("tiny_cnn_uint8_combined", "model", "params"),
    ],
)
def test_bytes_and_files_of_any_name(tmp_path, name, program, parameters):
    folder = OURS / name
    assert_gives_expected(load_program((folder / program).read_bytes(), (folder / parameters).read_bytes()), folder)
    copies = [
        shutil.copy(folder / file, tmp_path / f"{number}.bin") for number, file in enumerate((program, parameters))
    ]
    assert_gives_expected(load_program(copies[0], params=copies[1]), folder)
    with pytest.raises(distinfer.Refused, match=r"has no 0\.pdiparams beside it; name .* with model\.params"):
        load_program(copies[0])
    with pytest.raises(distinfer.Refused, match="their bytes were not given"):
        load_program((folder / program).read_bytes())


@pytest.mark.parametrize("file", ["inference", "inference.pdmodel", "inference.pdiparams"])
def test_model_named_by_its_prefix_or_either_file(file):
    assert_gives_expected(load_program(OURS / "tiny_transformer" / file), OURS / "tiny_transformer")


def test_onnx_from_bytes_takes_no_paddle_option(mlp):
    inputs = {"x": np.ones((2, 32), np.float32)}
    assert_matches(run(load_program(Path(mlp).read_bytes()), inputs)["score"], run(load_program(mlp), inputs)["score"])
    with pytest.raises(distinfer.Refused, match="'uint8_folds' is for Paddle models"):
        load_program(mlp, uint8_folds=2)


def test_inner_tensor_is_fetched_by_its_paddle_name(work):
    inputs, expected = arrays(OURS / "tiny_cnn_perfile")
    fetch = {"shares": {"tensor": "fc_0.tmp_1", "apply": "softmax"}}
    result = work.score(str(OURS / "tiny_cnn_perfile"), {"image": inputs["image"].tolist()}, fetch=fetch)
    assert_matches(result["shares"].to_pylist(), *expected.values())


def test_shapes_reach_the_workers_and_the_fingerprint(work, threads):
    """The programs declare a batch of 4."""
    model = {"path": str(OURS / "tiny_pp2"), "shapes": {"ids": [-1, 8]}}
    assert_job_gives_expected(work, OURS / "tiny_pp2", model=model, batch={"rows": 3})
    with pytest.raises(distinfer.Refused, match="graph or weights changed"):
        work.submit("model.shapes.ids=[4, 8]")
    with pytest.raises(distinfer.Refused, match="no input 'id'; did you mean 'ids'"):
        work.submit("model.shapes.id=[4, 8]")
    with pytest.raises(distinfer.Refused, match="'ids' has 2 axes, not 1"):
        work.submit("model.shapes.ids=[4]")


def test_detached_job_takes_its_options_and_code_along(work, monkeypatch):
    rows = {"x": np.ones((1, 3), np.float32)}
    path = writing.save(work / "source/m", [writing.op("flip_sign", "x")], rows)
    (work / "source/ops.py").write_text(
        "from distinfer.models.paddle.lowering import lowering\n"
        '@lowering("flip_sign", "X -> Out")\ndef flip(g, op):\n    return g("Neg", op.input("X"))\n'
    )
    (work / "own.py").write_text("def nothing(program):\n    return 0\n")
    model = {"path": path, "operators": "source/ops.py", "shapes": {"x": [-1, 3]}}
    work.define(model, {"x": list(rows["x"])}, passes={"add": "own:nothing"})
    monkeypatch.setattr(ray_jobs, "start_job", lambda _, line, folder: shutil.copytree(folder, work / "head"))
    distinfer.detach(work.file, ["cluster=127.0.0.1:1"])
    shutil.rmtree(work / "source")
    (work / "own.py").unlink()
    assert JobSource(work / "head/job.yaml").job.model.shapes == {"x": (-1, 3)}
    assert distinfer.submit(work / "head/job.yaml").read()["y"].to_pylist() == [[-1, -1, -1]]
