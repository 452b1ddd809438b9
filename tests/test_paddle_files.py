"""Paddle's files when they are large, odd or damaged."""

import mmap
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import distinfer
from distinfer.cache import Cache, FileSet
from distinfer.job.model import Model
from distinfer.models.loading import load_program, load_programs
from distinfer.models.locate import locate_model
from distinfer.models.paddle.shape_ranges import read_shape_ranges, write_shape_ranges
from distinfer.program.plan import Range, TensorRange
from distinfer.program.topology import Topology
from tests.paddle import writing
from tests.paddle.running import assert_matches, run
from tests.paddle.writing import op
from tests.test_paddle_models import OURS, assert_gives_expected, model_folder

X, W = np.zeros((1, 10), np.float32), np.arange(10, dtype=np.float32)


def adding(name="w", weight=W):
    return writing.program([op("elementwise_add", {"X": "x", "Y": name})], {"x": X}, {name: weight})


def test_large_weights_are_mapped(tmp_path):
    weights = {"w": np.ones((1 << 15, 10), np.float32)}
    model = writing.save(tmp_path, [op("elementwise_add", {"X": "x", "Y": "w"})], {"x": X}, weights)
    holder = load_program(model).graph.initializers["w"].const_value.numpy()
    while isinstance(holder, np.ndarray):
        holder = holder.base
    assert isinstance(holder.obj, mmap.mmap)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (writing.record(W)[:-3], "the parameter 'w' is cut short by 3 bytes"),
        (writing.record(W) + bytes(5), "5 bytes follow the last parameter"),
        (writing.record(W.reshape(5, 2)), r"'w' is float32\[5, 2\], but the program declares float32\[10\]"),
        (writing.record(W.astype(np.int32)), r"'w' is int32\[10\], but"),
        (b"\x80\x04 a pickle, as paddle.save writes", "does not start as a record does"),
        (b"version https://git-lfs.github.com/spec/v1\n", "run 'git lfs pull'"),
    ],
)
def test_parameters_that_do_not_fit(data, message):
    with pytest.raises(distinfer.Refused, match=message):
        load_program(adding(), data)


def test_record_with_further_axes_of_one():
    """As Paddle's quantiser stores its scales."""
    assert_matches(run(load_program(adding(), writing.record(W[np.newaxis])), {"x": X})["y"][0], W)


def test_record_with_lod():
    assert_matches(run(load_program(adding(), writing.record(W, lod=bytes(16))), {"x": X})["y"][0], W)


def test_uint8_in_several_folds():
    """Three folds of ten elements are runs of three, and a fourth for the rest."""
    runs = [(0, 2, [0, 128, 255]), (-1, 0, [255, 0, 0]), (5, 5, [0, 0, 0]), (0, 510, [4])]
    stored = writing.record(W, b"".join(struct.pack("<ff", low, high) + bytes(steps) for low, high, steps in runs))
    expected = np.array([0, 256 / 255, 2, 0, -1, -1, 5, 5, 5, 8])
    assert_matches(run(load_program(adding(), stored, uint8_folds=3), {"x": X})["y"][0], expected)
    with pytest.raises(distinfer.Refused, match="does not fit the program"):
        load_program(adding(), stored)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../secret", "lies outside the model's folder"),
        ("sub/../../secret", "lies outside the model's folder"),
        ("{outside}", "lies outside the model's folder"),
        ("link", "is a link that leads outside"),
        ("absent", "absent is missing"),
        ("w" * 5000, "is missing"),
        ("distinfer-operators.py", "cannot be called"),
    ],
    ids=lambda text: text[:20],
)
def test_parameter_names_stay_inside_the_folder(tmp_path, name, message):
    (outside := tmp_path / "secret").write_bytes(writing.record(W))
    (tmp_path / "model/sub").mkdir(parents=True)
    (tmp_path / "model/link").symlink_to(outside)
    (tmp_path / "model/__model__").write_bytes(adding(name.format(outside=outside)))
    with pytest.raises(distinfer.Refused, match=message):
        load_program(tmp_path / "model")


@pytest.mark.parametrize("name", ["tiny_cnn_uint8", "tiny_cnn_uint8_combined", "tiny_transformer_pir"])
def test_copy_of_the_files_serves_a_worker_and_is_a_model_itself(tmp_path, name):
    files = locate_model(Model(path=str(OURS / name)), None).files
    copies = {own: Path(shutil.copy(path, tmp_path / own)) for own, path in files.paths.items()}
    assert_gives_expected(load_programs(copies, Topology())[0], OURS / name)
    assert locate_model(Model(path=str(tmp_path)), None).files.key == files.key


def test_key_of_an_onnx_model_covers_its_files_and_nothing_else(mlp):
    files = locate_model(Model(path=mlp), None).files
    assert files.key == FileSet.of({"model.onnx": Path(mlp)}).key
    assert files.find(Cache())


@pytest.mark.parametrize("name", ["tiny_transformer_pir", "tiny_cnn_perfile"])
def test_repository_on_the_hub(tmp_path, monkeypatch, name):
    import huggingface_hub

    def download(repository, revision, allow_patterns):
        for file in set(allow_patterns) & set(os.listdir(OURS / name)):
            shutil.copy(OURS / name / file, tmp_path)
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: os.listdir(OURS / name))
    assert_gives_expected(load_program("hf://owner/name"), OURS / name)


def test_folder_with_several_programs(tmp_path):
    for name in ("tiny_transformer", "tiny_cnn_perfile"):
        shutil.copytree(OURS / name, tmp_path / name)
    with pytest.raises(distinfer.Refused, match=r"several Paddle programs; set model\.file to one of"):
        load_program(tmp_path)
    assert_gives_expected(load_program(tmp_path, file="tiny_cnn_perfile/__model__"), OURS / "tiny_cnn_perfile")


def test_shape_ranges_go_there_and_back(tmp_path):
    profile = {
        "x": TensorRange(Range((1, 3), (2, 3), (4, 3))),
        'shape "0"': TensorRange(Range((2,), (2,), (2,)), Range((-1, 3), (2, 3), (4, 3))),
        "scalar": TensorRange(Range((), (), ())),
    }
    write_shape_ranges(profile, tmp_path / "ranges")
    assert read_shape_ranges(tmp_path / "ranges") == profile
    assert (
        (tmp_path / "ranges")
        .read_text()
        .startswith('shape_range_info {\n  name: "x"\n  min_shape: 1\n  min_shape: 3\n')
    )


def test_paddles_own_shape_ranges(tmp_path):
    path = model_folder("ppocr_v2_cls") / "shape_range_info.pbtxt"
    profile = read_shape_ranges(path)
    assert (len(profile), profile["x"].shape) == (395, Range((1, 3, 48, 96), (2, 3, 48, 192), (4, 3, 48, 192)))
    write_shape_ranges(profile, tmp_path / "again")
    assert (tmp_path / "again").read_text() == path.read_text()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('name: "x" min_shape: 3 opt_shape: 2 max_shape: 4', r"'x' needs min_shape <= opt_shape <= max_shape"),
        ('name: "x" min_shape: 1', r"of one length, but has \[1\], \[\], \[\]"),
        ('name: "x" min_shape: -1 opt_shape: 2 max_shape: 4', "has a negative size"),
        ('name: "x" } shape_range_info { name: "x"', "stands twice"),
        ("", "has no name"),
        ("least: 1", 'no field named "least"'),
    ],
)
def test_shape_ranges_that_make_no_sense(tmp_path, fields, message):
    (tmp_path / "ranges").write_text(f"shape_range_info {{ {fields} }}")
    with pytest.raises(distinfer.Refused, match=message):
        read_shape_ranges(tmp_path / "ranges")


def test_fuzzed_files(tmp_path, request):
    """In a process of its own, which has the memory cap and would show a crash."""
    rounds = 20_000 if request.config.getoption("--full") else 300
    command = [sys.executable, "-m", "tests.paddle.fuzzing", str(tmp_path), str(rounds)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, f"seed {(tmp_path / 'seed').read_text()}: {done.stderr}"
