"""The native backend on a GPU: its kernels against NumPy, its graphs and memory, and whole jobs against the CPU."""

import io

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

from distinfer.backends.native.device import HOST, Term
from distinfer.backends.native.numbers import ACTIVATIONS, gelu, in_fp32
from distinfer.backends.native.windows import Window
from distinfer.cache import Cache
from distinfer.models.onnx_file import load_onnx
from tests.support import data, exports, models, native, reference
from tests.support.errors import worst_row
from tests.support.jobs import EMBED, FEATURES
from tests.support.stand_in import cudnn, cupy, kernels, nvimgcodec
from tests.test_gpu import relative_error  # noqa: F401

RANDOM = np.random.default_rng(0)
NATIVE = {"device": "gpu", "backend": "native"}


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


@pytest.fixture
def agrees(gpu):
    """Runs work on the GPU's device and on the CPU's, and compares."""
    from distinfer.backends.cuda import Stream
    from distinfer.backends.native.gpu.device import Gpu

    def compare(work, *arrays, tolerance=1e-5):
        with stream:
            found = work(on, *map(on.upload, arrays))
            actual = [on.download(array) for array in (found if isinstance(found, list) else [found])]
        with np.errstate(all="ignore"):
            expected = work(HOST, *arrays)
        for got, wanted in zip(actual, expected if isinstance(expected, list) else [expected], strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), tolerance, tolerance)

    with (stream := Stream()):
        on = Gpu(stream, Cache(), "test")
    return compare


def test_element_wise_kernels_follow_any_layout(agrees):
    def work(on, a, b, c):
        turned = a.transpose(0, 3, 1, 2)[:, ::-1, 1:]
        return on.pointwise(lambda x, y, z: in_fp32(gelu)(in_fp32(np.add)(x, y)).astype(np.float32) * z, turned, b, c)

    agrees(work, normal(3, 9, 11, 5, dtype=np.float16), normal(5, 1, 1, dtype=np.float16), normal(), tolerance=2e-3)
    agrees(lambda on, x: on.pointwise(ACTIVATIONS["relu"], x), np.float32([np.nan, -np.inf, 2]))
    agrees(lambda on, x: on.cast(x, np.dtype(ml_dtypes.bfloat16)), normal(2000), tolerance=0)


@pytest.mark.parametrize(("width", "dtype"), [(384, np.float16), (50, np.float32), (7, ml_dtypes.bfloat16)])
def test_norm_kernel(agrees, width, dtype):
    def work(on, table, ids, places, x, scale):
        terms = [Term(table, ids), Term(places), Term(x)]
        return on.norm(terms, scale, scale, 1e-12, np.dtype(dtype), True)

    given = (
        300 + normal(20, width),
        RANDOM.integers(-20, 20, (3, 5)),
        normal(1, 5, width),
        normal(3, 5, width, dtype=dtype),
    )
    agrees(work, *given, normal(width), tolerance={4: 5e-4}.get(np.dtype(dtype).itemsize, 2e-2))


def test_pooling_and_choosing_kernels(agrees):
    window = Window.over((9, 8), (3, 2), (2, 3), (1, 2), (1, 0, 1, 1), ceil=True)
    for largest, counts_padding in ((True, False), (False, False), (False, True)):
        agrees(lambda on, x: on.pool(x, window, largest, counts_padding), normal(2, 3, 9, 8))  # noqa: B023
    agrees(lambda on, w, x: on.weighted_sum(w, x), normal(3, 1, 7), normal(3, 7, 50, dtype=np.float16))
    agrees(lambda on, x: on.least(x, 9), RANDOM.integers(0, 30, (5, 100)).astype(np.float32))


def test_library_calls_with_odd_operands(agrees):
    half = {"dtype": np.float16}
    agrees(lambda on, a, b: on.matmul(a.swapaxes(2, 3), b[1:]), normal(2, 1, 5, 3), normal(5, 5, 7))
    agrees(lambda on, x, w, b: on.linear(x, w, b, "gelu"), normal(2, 3, 8), normal(5, 8), normal(5))
    window = Window.over((9, 8), (3, 3), (2, 1), (1, 2), (1, 0, 2, 1))
    arrays = normal(2, 8, 9, 8, **half), normal(6, 4, 3, 3, **half), normal(6, **half), normal(2, 6, 1, 1, **half)
    agrees(lambda on, *given: on.conv(*given, window, 2, "relu"), *arrays, tolerance=2e-2)
    bias = np.where(RANDOM.random((2, 1, 1, 6)) < [[[[0.5]]], [[[0]]]], 0, np.finfo(np.float32).min).astype(np.float32)
    heads = normal(2, 4, 6, 8, **half), normal(2, 2, 6, 8, **half), bias
    agrees(lambda on, q, k, b: on.attention(q, k, k, b, None, 0.3, False, True), *heads, tolerance=1e-2)


def test_blocks_that_live_together_never_overlap(stand_in):
    from distinfer.backends.native.gpu.arena import Block, lay_out

    for _ in range(50):
        births = RANDOM.integers(0, 40, 30)
        blocks = [Block(int(RANDOM.integers(1, 9000)), born, born + RANDOM.integers(1, 9)) for born in births]
        offsets, total = lay_out(blocks)
        for moment in range(50):
            alive = sorted(
                (at, at + b.size) for at, b in zip(offsets, blocks, strict=True) if b.born <= moment < b.died
            )
            assert all(end <= start for (_, end), (start, _) in zip(alive, [*alive[1:], (total, 0)], strict=False))
        assert total < sum(block.size for block in blocks) * 0.7


def test_graphs_of_two_partitions_and_growing_shapes_share_an_arena(gpu, tmp_path):
    from distinfer.backends.cuda import Stream

    paths = [models.mlp(tmp_path / f"{seed}.onnx", (32, *[64] * 8, 2), seed=seed) for seed in (0, 1)]
    backend, stream = native.backend(on_gpu=True), Stream()
    runs = [native.opened(load_onnx(tmp_path / path)[0], True, lane=(backend, stream))[0] for path in paths]
    for rows in (3, 3, 3, 200, 200, 3, 200, 3, 200):
        for run, path in zip(runs, paths, strict=True):
            x = normal(rows, 32)
            np.testing.assert_allclose(run([x])[0], reference.session(path).run(None, {"x": x})[0], atol=1e-4)
    arena = backend.lane(stream)[1]
    assert (len(arena.tenants), arena.nbytes < 4 * 200 * 64 * 4) == (4, True)
    assert gpu == "real" or cupy.calls["graph launch"] == 8


@pytest.mark.parametrize(
    ("name", "precision", "tolerance"),
    [
        ("bert-sdpa-dynamo-20", "fp16", 5e-3),
        ("gpt2-eager-script-17", "bf16", 2e-2),
        ("roberta-eager-script-17", "fp32", 1e-5),
    ],
)
def test_text_job(gpu, work, relative_error, name, precision, tolerance):  # noqa: F811
    model, texts = exports.filled(name, work / "model"), data.texts(2000 if gpu == "real" else 60, 6, 20)
    options = {"precision": precision, "batch": {"tokens": 128}, "feed": [{"text": "text"}], **NATIVE}
    result = work.score(model, {"text": texts}, fetch={"y": {"apply": ["mean_pool"]}}, **options)
    inputs = ({k: v for k, v in models.token_inputs(text).items() if k != "token_type_ids"} for text in texts)
    assert relative_error(result["y"], [row.mean(0) for row in reference.one_at_a_time(model, inputs)]) < tolerance
    assert (work.summary.backends, work.summary.rescored_rows) == (["native"], 0)
    if gpu == "stand-in":
        assert cupy.calls["graph launch"] > 2
        assert bool(cupy.calls["cudnn attention by lengths"]) == (precision != "fp32")
        assert bool(cupy.calls["cublaslt float32 BIAS"]) == (precision == "fp32")


def test_plans_are_built_once(stand_in, work, encoder):
    options = {"precision": "fp16", **NATIVE, **EMBED}
    work.score(encoder, {"text": data.texts(10, 5, 9)}, **options)
    built = cupy.calls["cudnn plan"]
    work.submit(overwrite=True)
    assert cupy.calls["cudnn plan"] == built > 0


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.1), ("fp8", 0.2)])
def test_quantised_job(gpu, work, relative_error, precision, tolerance):  # noqa: F811
    model, table = models.mlp(work / "m.onnx", (32, 64, 32, 16)), data.features(300)
    result = work.score(model, table, feed=FEATURES, precision=precision, tolerance=tolerance, **NATIVE)
    expected = reference.session(model).run(None, {"x": np.array(table.drop("id"))})[0]
    assert 2e-3 < relative_error(result["score"], expected) < 2 * tolerance
    narrow = {"int8": "int8", "fp8": "float8_e4m3fn"}[precision]
    assert gpu == "real" or cupy.calls[f"cublaslt {narrow} DEFAULT"] >= 3


def varied_images():
    images = data.jpegs(8)
    first, turned = Image.open(io.BytesIO(images[0])), Image.Exif()
    turned[0x0112] = 6
    others = [
        data.encoded(first, "PNG"),
        data.encoded(first.convert("CMYK")),
        data.encoded(first, exif=turned),
        data.encoded(first.convert("L")),
    ]
    return [*images, *others, data.encoded(first.resize((20, 25))), images[1][:900], None]


def test_image_job_decodes_on_the_gpu_as_on_the_cpu(gpu, work, resnet, relative_error):  # noqa: F811
    options = {"feed": [{"image": "image"}], "fetch": {"logits": "logits"}, "max_failed": 0.2, "batch": {"rows": 4}}
    expected = work.score(resnet, {"image": varied_images()}, **options)
    result = work.score(resnet, precision="fp16", **options, **NATIVE)
    assert (result["_error"], work.summary.failed_rows, work.summary.notes) == (expected["_error"], 2, [])
    assert relative_error(result["logits"][:-2], expected["logits"][:-2].to_pylist()) < 1e-2
    assert gpu == "real" or (cupy.calls["jpeg"] >= 11 and cupy.calls["cudnn conv+add+bias+relu"])


@pytest.mark.parametrize("resample", [2, 3], ids=["bilinear", "bicubic"])
def test_resize_kernel_gives_pillows_pixels(gpu, resample):
    from distinfer.backends.cuda import Stream
    from distinfer.backends.native.gpu.jpeg import JpegDecoder

    decoder, (file,) = JpegDecoder(1), data.jpegs(1)
    (image,) = decoder.decode([file], 10**7)
    sizes = [(40, 31), (24, 200), (700, 800), (20, 30)]  # the last is smaller than the crop
    rows = decoder.assemble({n: (image, size) for n, size in enumerate(sizes)}, {}, (4, 24, 26), resample, True)
    with (stream := Stream()):
        (found,) = stream.download([rows.array])
    for pixels, (height, width) in zip(found, sizes, strict=True):
        top, left = (height - 24) // 2, (width - 26) // 2
        wanted = Image.open(io.BytesIO(file)).resize((width, height), resample).crop((left, top, left + 26, top + 24))
        apart = np.abs(pixels[..., ::-1].astype(int) - wanted)
        assert apart.mean() < 2 if gpu == "real" else (apart.max() <= 1 and apart.mean() < 0.2)


def test_decoder_that_changes_results_and_convolutions_without_an_engine(stand_in, work, resnet, monkeypatch):
    monkeypatch.setattr(nvimgcodec, "brightening", 30)
    monkeypatch.setattr(cudnn, "refused", {"add"})
    images = data.jpegs(4)
    result = work.score(resnet, {"image": images}, feed=[{"image": "image"}], precision="fp16", **NATIVE)
    assert "decoded on the CPU: the GPU's decoder changes the results" in work.summary.notes[0]
    expected = reference.one_at_a_time(resnet, (reference.imagenet_inputs(image, 32) for image in images))
    assert worst_row(result["logits"], expected) < 1e-2
    assert cupy.calls["cudnn conv"]


def test_batch_halves_when_the_gpu_is_full(stand_in, work, monkeypatch):
    model, table = models.mlp(work / "m.onnx", (32, 20_000, 1)), data.features(1100)
    monkeypatch.setattr(cupy, "largest_allocation", 33 << 20)
    result = work.score(model, table, feed=FEATURES, batch={"rows": 1024}, **NATIVE)
    np.testing.assert_allclose(result["score"], reference.tabular(model, table), atol=1e-3)
    assert (work.summary.rescored_rows, "did not fit in memory" in work.summary.notes[0]) == (0, True)


def test_computed_index_beyond_its_table_fails_its_row(gpu, work):
    graph = "(int64[N] id) => (float[N, 2] y) { next = Add(id, id)  a = Gather(table, next)  y = Relu(a) }"
    model = models.from_text(work / "m.onnx", graph, table=np.arange(8, dtype=np.float32).reshape(4, 2))
    result = work.score(model, {"id": [1, 2, 0]}, max_failed=0.5, **NATIVE)
    assert result["y"].to_pylist() == [[4, 5], None, [0, 1]]


@pytest.mark.parametrize("architecture", [75, 90])
def test_generated_kernels_compile_with_nvrtc(architecture):
    """All that this process has run on the stand-in, which are at least those of the tests above, as one program."""
    from cuda import pathfinder
    from cuda.bindings import nvrtc

    if not kernels.sources:
        pytest.skip("needs the other tests of this file to have run")
    parts = [f"#include <cuda_{name}.h>" for name in ("fp16", "bf16", "fp8")]
    for number, source in enumerate(kernels.sources):
        parts += [f"namespace k{number} {{", source.replace("void run(", f"void run{number}("), "}"]
    _, program = nvrtc.nvrtcCreateProgram("\n".join(parts).encode(), b"kernels.cu", 0, [], [])
    options = ["--std=c++17", f"-arch=compute_{architecture}", f"-I{pathfinder.find_nvidia_header_directory('cudart')}"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    nvrtc.nvrtcGetProgramLog(program, log := b" " * nvrtc.nvrtcGetProgramLogSize(program)[1])
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
