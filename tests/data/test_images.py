"""Image files and folders as a model's inputs."""

import json

import numpy as np
import pytest
from PIL import Image

import deformkit
from command_lines import invoke
from deformkit import Images, InputError
from deformkit.core.shapes import as_profiles
from deformkit.data.feeds import load_feeds
from deformkit.data.images import MOST_RUNS
from deformkit.graph.model_file import load_model
from model_files import from_text, plain_model, save

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
PLANES = PIXELS.transpose(2, 0, 1)[None]


@pytest.fixture(autouse=True)
def _in_a_folder_with_an_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("a.png")


def feeds(inputs, signature="float[n, 3, h, w] x", shapes=None):
    save(from_text(f"g ({signature}) => (int64[] y) {{ y = Shape(x) }}"), "m.onnx")
    return load_feeds(inputs, load_model("m.onnx"), as_profiles(shapes))


def test_pixels_become_planes_from_0_to_1():
    (feed,) = feeds("a.png")
    np.testing.assert_allclose(feed["x"], PLANES / 255, rtol=1e-6)


def test_mean_and_std_are_in_the_models_channel_order():
    mean, std = np.array([103, 116, 123]), np.array([1, 2, 4])
    (feed,) = feeds(Images("a.png", scale=1, mean=mean, std=std, channel_order="BGR"))
    np.testing.assert_allclose(feed["x"], (PLANES[:, ::-1] - mean[:, None, None]) / std[:, None, None], rtol=1e-6)


@pytest.mark.parametrize(
    ("signature", "expected"),
    [("uint8[1, h, w, 3] x", PIXELS[None]), ("uint8[3, h, w] x", PLANES[0]), ("uint8[n, 1, 3, h, w] x", PLANES[None])],
)
def test_the_layout_is_the_models(signature, expected):
    np.testing.assert_array_equal(feeds("a.png", signature)[0]["x"], expected)


def test_an_image_is_stretched_to_the_models_size_or_the_profiles():
    assert feeds("a.png", "float[2, 1, 12, 8] x")[0]["x"].shape == (2, 1, 12, 8)
    assert feeds("a.png", shapes={"x": "1x3x4x4,2x3x16x8,4x3x32x32"})[0]["x"].shape == (2, 3, 16, 8)


@pytest.mark.parametrize("form", ["alpha", "rotated", "16 bits"])
def test_a_file_as_cameras_and_editors_save_it(form):
    image, exif, expected = Image.fromarray(PIXELS), Image.Exif(), PLANES
    if form == "alpha":
        image = image.convert("RGBA")
    elif form == "rotated":
        image, exif[274] = image.rotate(90, expand=True), 6
    else:
        image, expected = Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257), PLANES[:, [0, 0, 0]]
    image.save("B.PNG", exif=exif)
    np.testing.assert_array_equal(feeds("B.PNG", "uint8[1, 3, h, w] x")[0]["x"], expected)


def test_a_large_folder_is_sampled_evenly_and_other_files_in_it_are_passed_over(tmp_path):
    (folder := tmp_path / "photos é").mkdir()
    for level in range(100):
        Image.new("L", (4, 4), level).save(folder / f"{level:03}.png")
    for name in ("._000.png", "labels.json"):
        (folder / name).write_text("no image")
    levels = [feed["x"][:, 0, 0, 0].tolist() for feed in feeds(folder, "uint8[2, 3, h, w] x")]
    assert (len(levels), levels[0], levels[-1]) == (MOST_RUNS, [0, 1], [98, 99])


def test_arrays_join_each_image():
    np.savez("sizes.npz", sizes=[[6, 10]])
    found = feeds(["a.png", "sizes.npz", "a.png"], "float[1, 3, h, w] x, int64[1, 2] sizes")
    assert [feed["sizes"].tolist() for feed in found] == [[[6, 10]]] * 2


@pytest.mark.parametrize(
    ("inputs", "signature", "message"),
    [
        ("missing.jpg", "float[1, 3, h, w] x", "missing.jpg: No such file"),
        ("cut.png", "float[1, 3, h, w] x", "Can't read the image cut.png"),
        ("empty", "float[1, 3, h, w] x", "holds no image file"),
        ("a.png", "float[1, 8, h, w] x", "No input of the model takes images"),
        ("a.png", "float[1, 3, h, w] x, float[1, 3, h, w] z", "--image-input"),
        (Images("a.png", mean=(123, 116, 103)), "float[1, 3, h, w] x", "--scale 1"),
        (Images("a.png", std=(1, 0, 1)), "float[1, 3, h, w] x", "other than 0"),
        (Images("a.png", mean=(0, 0)), "float[1, 3, h, w] x", "each of 3 channels"),
        (Images("a.png", channel_order="yuv"), "float[1, 3, h, w] x", "rgb or bgr"),
        (["a.png", {"x": PLANES}], "float[1, 3, h, w] x", "given twice"),
    ],
)
def test_bad_input(inputs, signature, message, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:90])
    with pytest.raises(InputError, match=message):
        feeds(inputs, signature)


def test_check_runs_every_image_and_bench_the_first(tmp_path):
    Image.fromarray(PIXELS[:5, :7]).save("b.jpg")
    save(plain_model(), "plain.onnx")
    report = deformkit.check("plain.onnx", inputs=tmp_path, precision="fp16")
    runs = {row.run for row in report.comparisons}
    assert report.passed and {"x:1x3x6x10 (your inputs)", "x:1x3x5x7 (your inputs, run 2)"} <= runs
    options = ["--inputs", "b.jpg", "--scale", "1/255", "--mean", "[0.485, 0.456, 0.406]", "--std", "0.2"]
    assert json.loads(invoke("bench", "plain.onnx", *options, "--seconds", "0", "--json"))["inputs"] == "x:1x3x5x7"
    assert "must be numbers" in invoke("bench", "plain.onnx", "--inputs", "b.jpg", "--mean", "imagenet", status=2)
    assert "need an image" in invoke("bench", "plain.onnx", "--mean", "0.5", status=2)
