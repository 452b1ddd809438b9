import json

import numpy as np
import pytest
from PIL import Image

import distinfer
from tests.support import data, models, reference
from tests.support.jobs import assert_close

PICTURE = data.picture(60, 40)
PNG = data.encoded(PICTURE, "PNG")


def logits(work, model, column):
    return work.score(model, {"image": column}, feed=[{"image": "image"}], max_failed=1, keep=[])


def expected(model, images, size=32):
    return reference.one_at_a_time(model, (reference.imagenet_inputs(image, size) for image in images))


def pixels(work, kind="float[N, 3, H, W]", **feed):
    model = models.from_text(work / "m.onnx", f"({kind} x) => ({kind} y) {{ y = Identity(x) }}")
    return np.array(work.score(model, {"image": [PNG]}, feed=[{"image": "image", **feed}])["y"][0].as_py())


def test_bad_images_fail_alone_with_their_reason(work, resnet):
    jpeg = data.encoded(PICTURE)
    giant = data.encoded(Image.new("1", (9000, 9000)), "PNG")
    result = logits(work, resnet, [jpeg, None, b"", jpeg[: len(jpeg) - 200], b"text", giant])
    reasons = ["is null", "is empty", "cannot be decoded", "is in no known format", "9000 x 9000 pixels"]
    assert all(reason in error for reason, error in zip(reasons, result["_error"].to_pylist()[1:], strict=True))
    assert_close(result["logits"].drop_null(), expected(resnet, [jpeg]))


def test_colour_modes_and_rotation(work, resnet):
    exif = Image.Exif()
    exif[0x0112] = 6
    images = [
        data.encoded(PICTURE.convert(mode), form)
        for mode, form in (("L", "JPEG"), ("CMYK", "JPEG"), ("P", "PNG"), ("RGBA", "PNG"))
    ]
    images += [data.encoded(PICTURE, exif=exif), data.encoded(PICTURE, "WEBP")]
    assert_close(logits(work, resnet, images)["logits"], expected(resnet, images))


def test_paths_start_at_the_file_that_holds_them(work, resnet):
    images = data.jpegs(2)
    for folder, image in zip("ab", images, strict=True):
        data.write(
            work.input / folder,
            {"image": ["pictures/1.jpg", f"file://{work.input / folder}/pictures/1.jpg", "gone.jpg"]},
        )
        (work.input / folder / "pictures").mkdir()
        (work.input / folder / "pictures/1.jpg").write_bytes(image)
    result = work.score(resnet, feed=[{"image": "image"}], max_failed=1)
    assert_close(result["logits"].drop_null(), expected(resnet, [images[0], images[0], images[1], images[1]]))
    assert "No such file or directory: gone.jpg" in result["_error"][2].as_py()


def test_struct_of_bytes_and_path(work, resnet):
    (work / "1.png").write_bytes(PNG)
    column = [{"bytes": PNG, "path": "not used"}, {"bytes": None, "path": "../1.png"}]
    assert_close(logits(work, resnet, column)["logits"], expected(resnet, [PNG, PNG]))


def test_images_of_any_size_are_batched_by_shape(work):
    model = models.resnet(work / "model", size=None)
    images = [
        data.encoded(data.picture(*size, seed))
        for seed, size in enumerate([(40, 24), (24, 40), (40, 24), (33, 33)] * 3)
    ]
    assert_close(logits(work, model, images)["logits"], expected(model, images, None))


@pytest.mark.parametrize(
    ("feed", "shape"),
    [
        ({}, (40, 60)),
        ({"resize": 20}, (20, 20)),
        ({"resize": [10, 30]}, (10, 30)),
        ({"resize": 20, "crop": [20, 26]}, (20, 26)),
        ({"resize": {"shortest": 20}}, (20, 30)),
        ({"resize": {"shortest": 20, "longest": 24}}, (16, 24)),
        ({"resize": {"longest": 50, "multiple_of": 16}}, (32, 48)),
        ({"resize": {"longest": 50, "multiple_of": 16, "pad": 0}}, (48, 64)),
        ({"resize": {"longest": 30, "pad": True}}, (30, 30)),
    ],
)
def test_sizes(work, feed, shape):
    assert pixels(work, **feed).shape == (3, *shape)


def test_padding_keeps_proportions(work):
    found = pixels(work, resize={"longest": 30, "pad": 114}, scale=1)
    np.testing.assert_array_equal(
        found[:, :20], np.asarray(PICTURE.resize((30, 20), Image.BILINEAR)).transpose(2, 0, 1)
    )
    assert (found[:, 20:] == 114).all()


def test_channels_layout_and_normalisation(work):
    plain = np.asarray(PICTURE)
    assert_close(
        pixels(work, channels="BGR", scale=1, mean=[1, 2, 3], std=2),
        ((plain[..., ::-1] - np.float32([1, 2, 3])) / 2).transpose(2, 0, 1),
    )
    assert_close(pixels(work, "uint8[N, H, W, 3]"), plain, 0)
    assert_close(pixels(work, "float[N, 1, 40, 60]")[0], np.asarray(PICTURE.convert("L")) / 255)


@pytest.mark.parametrize(
    ("config", "resized", "box"),
    [
        ({"size": 16}, (16, 16), None),
        ({"size": {"height": 10, "width": 20}}, (20, 10), None),
        (
            {"size": {"shortest_edge": 20}, "do_center_crop": True, "crop_size": {"height": 16, "width": 16}},
            (30, 20),
            (7, 2, 23, 18),
        ),
    ],
)
def test_preprocessor_config(work, config, resized, box):
    (work / "preprocessor_config.json").write_text(
        json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3, **config})
    )
    wanted = np.asarray(PICTURE.resize(resized, Image.BILINEAR).crop(box)) / 127.5 - 1
    assert_close(pixels(work), wanted.transpose(2, 0, 1))


def test_size_that_the_model_does_not_take_is_refused(work):
    with pytest.raises(distinfer.Refused, match="images come out 20 high and 20 wide, but 'x' is"):
        pixels(work, "float[N, 3, 32, 32]", resize=20)


def test_sixteen_bit_pixels_are_scaled(work):
    model = models.from_text(work / "m.onnx", "(uint8[N, 1, 1, 2] x) => (uint8[N, 1, 1, 2] y) { y = Identity(x) }")
    image = data.encoded(Image.fromarray(np.uint16([[1000, 60000]])), "PNG")
    assert work.score(model, {"image": [image]}, feed=[{"image": "image"}])["y"].to_pylist() == [[[[3, 234]]]]


def test_job_that_failed_for_missing_files_succeeds_once_they_are_back(work, resnet):
    (work / "0.png").write_bytes(PNG)
    work.define(resnet, {"image": ["../0.png", "../1.png"]}, feed=[{"image": "image"}])
    with pytest.raises(distinfer.JobFailed, match="1 of 2 rows failed"):
        work.submit()
    (work / "1.png").write_bytes(PNG)
    assert work.submit().failed_rows == 0
