"""The user's images, in every mode, are read as a viewer shows them."""

import base64
import io
import json

import datasets
import numpy as np
import pytest
from PIL import Image

from qkconvert import InputError
from qkconvert.data.images import reading as decoding
from qkconvert.data.images.reading import read_images

GRAYS = np.uint8([[0, 64], [128, 255]])
COLORS = np.uint8([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [102, 102, 102]]])


def read(path):
    (image,) = read_images(str(path), 1).images
    return np.asarray(image, int)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.png", GRAYS),
        ("a.png", GRAYS.astype("<u2") * 257),
        ("a.tif", GRAYS.astype("<u2") * 257),
        ("a.tif", (GRAYS.astype("<u2") * 257).astype(">u2")),
        ("a.tif", GRAYS.astype("float32") / 255),
    ],
)
def test_gray_of_any_depth(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    assert (read(tmp_path / name) == GRAYS[..., None]).all()


@pytest.mark.parametrize(("name", "mode"), [("a.tif", "CMYK"), ("a.gif", "P"), ("a.tif", "LAB"), ("a.bmp", "RGB")])
def test_color_in_any_mode(tmp_path, name, mode):
    Image.fromarray(COLORS).convert(mode).save(tmp_path / name)
    assert abs(read(tmp_path / name) - COLORS).max() <= (25 if mode == "LAB" else 0)


@pytest.mark.parametrize("form", ["L", "P", "LA", "16-bit"])
def test_what_is_transparent_is_white(tmp_path, form):
    if form == "LA":
        Image.fromarray(np.dstack([GRAYS, np.where(GRAYS == 0, 0, 255).astype("uint8")])).save(tmp_path / "a.png")
    elif form == "16-bit":
        Image.fromarray(GRAYS.astype("uint16") * 257).save(tmp_path / "a.png", transparency=0)
    else:
        Image.fromarray(GRAYS).convert(form).save(tmp_path / "a.png", transparency=0)
    assert read(tmp_path / "a.png")[..., 0].tolist() == [[255, 64], [128, 255]]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_an_image_is_turned_upright_once(tmp_path, name):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(COLORS).save(tmp_path / name, exif=exif, lossless=True)
    assert (read(tmp_path / name) == np.rot90(COLORS, -1)).all()


@pytest.mark.parametrize("pixels", [np.float32([[0, 900]]), np.float32([[0, np.nan]]), np.int32([[-5, 70_000]])])
def test_values_without_a_scale_are_refused(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=r"a\.tif: the image's values run from"):
        read(tmp_path / "a.tif")


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    before = Image.MAX_IMAGE_PIXELS
    Image.new("1", (8000, 8000)).save(file := io.BytesIO(), "png")
    (tmp_path / "a.png").write_bytes(file.getvalue()[:100])
    with pytest.raises(InputError, match=r"a\.png: .* limit of 60,000,000 pixels"):
        read(tmp_path / "a.png")
    assert before == Image.MAX_IMAGE_PIXELS


def test_images_in_rows_are_read_within_the_same_limit(tmp_path, monkeypatch):
    Image.fromarray(COLORS).save(file := io.BytesIO(), "png")
    table = datasets.Dataset.from_dict({"image": [{"bytes": file.getvalue(), "path": None}]})
    table.cast_column("image", datasets.Image()).save_to_disk(tmp_path / "saved")
    table.to_parquet(tmp_path / "a.pq")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    (tmp_path / "a.json").write_text(json.dumps([{"role": "user", "content": [{"image_url": {"url": url}}]}]))
    for name in ("saved", "a.pq", "a.json"):
        assert (read(tmp_path / name) == COLORS).all()
    monkeypatch.setattr(decoding, "MAX_PIXELS", 2)
    for name in ("saved", "a.pq", "a.json"):
        with pytest.raises(InputError, match="limit of 2 pixels"):
            read(tmp_path / name)
