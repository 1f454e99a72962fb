"""Which images a job sees: drawn ones, and the user's."""

import io
import json
import shutil

import datasets
import pytest
import tiny
import tiny_vision_language as wrapped
import torch
import transformers
from PIL import Image

from qkconvert import InputError
from qkconvert.checkpoint.checkpoint import open_checkpoint
from qkconvert.data.images import selector_for
from qkconvert.data.images.processor import expand, find_processor
from qkconvert.data.images.reading import read_images
from qkconvert.options import TextOptions

COLOURS = [(40 * i, 7, 200) for i in range(6)]


@pytest.fixture(autouse=True)
def small_images(monkeypatch):
    wrapped.draw_small(monkeypatch)


@pytest.fixture(scope="module")
def idefics(tmp_path_factory):
    return wrapped.save(tmp_path_factory.mktemp("idefics"), "idefics3")


@pytest.fixture
def album(tmp_path):
    (folder := tmp_path / "album").mkdir()
    for index, colour in enumerate(COLOURS):
        Image.new("RGB", (40, 30), colour).save(folder / f"{index}.png")
    return folder


def corpus_of(folder, data=None):
    return selector_for(open_checkpoint(folder), TextOptions(data=data and str(data), tokens=tiny.TOKENS)).for_fit()


def pixels(windows):
    return {window.images["pixel_values"].numpy().tobytes() for window in windows if window.images}


def plain_colours(windows):
    images = (window.images["pixel_values"][0, 0].flatten(1) for window in windows if window.images)
    colours = (tuple((127.5 * (x[:, 0] + 1)).round().int().tolist()) for x in images if x.std(1).max() < 1e-6)
    return [colour for colour in colours if colour in COLOURS]


def test_drawn_images_are_seeded_and_the_held_out_ones_differ(idefics):
    one, again = corpus_of(idefics), corpus_of(idefics)
    assert (pixels(one.windows), one.used()) == (pixels(again.windows), again.used())
    assert len(pixels(one.windows)) >= len(pixels(one.held_out)) == 6
    assert not pixels(one.windows) & pixels(one.held_out)


def test_the_fit_learns_from_images(idefics, tmp_path):
    blind = shutil.copytree(idefics, tmp_path / "blind", ignore=shutil.ignore_patterns("*processor*"))
    reports = [tiny.convert(source, tmp_path / f"out-{source.name}") for source in (idefics, blind)]
    assert ["no images were seen" in str(report.warnings) for report in reports] == [False, True]
    seeing, unseeing = (tiny.tensors(tmp_path / f"out-{source.name}") for source in (idefics, blind))
    name = "model.text_model.layers.0.self_attn.k_proj.weight"
    assert not torch.equal(seeing[name], unseeing[name])

    tiny.convert(blind, lent := tmp_path / "lent", tokenizer=idefics)  # the warning's remedy
    assert torch.equal(tiny.tensors(lent)[name], seeing[name])
    assert (lent / "preprocessor_config.json").exists()


def test_a_clip_tower_needs_no_processor_files(tmp_path):
    source = wrapped.save(tmp_path / "source", "llava")
    with_files = corpus_of(source)
    (source / "preprocessor_config.json").unlink()
    assert corpus_of(source).used() == with_files.used()
    assert "as is usual for its tower" in str(corpus_of(source).warnings)


def test_a_large_image_is_tiled_as_the_whole_processor_tiles_it(idefics):
    checkpoint, image = open_checkpoint(idefics), wrapped.IMAGE.resize((600, 300))
    ids, inputs = expand(
        find_processor([checkpoint.location], checkpoint.config, checkpoint.tokenizer), checkpoint.config, image
    )
    whole = transformers.AutoProcessor.from_pretrained(idefics)
    expected = whole(images=[image], text="<image>", size={"longest_edge": 32}, return_tensors="pt")
    assert torch.equal(ids, expected.input_ids[0, 1:])
    assert torch.equal(inputs["pixel_values"], expected.pixel_values)
    assert inputs["pixel_values"].shape[1] == 3


def test_an_image_is_shrunk_until_it_fits_the_context(tmp_path, album):
    source = wrapped.save(tmp_path / "source", "qwen2_vl")
    tiny.edit_json(source / "preprocessor_config.json", size={"shortest_edge": 64, "longest_edge": 10**7})
    Image.new("RGB", (2000, 1500)).save(album / "large.jpg")
    lengths = [len(window.ids) for window in corpus_of(source, album).windows if window.images]
    assert len(lengths) >= 6
    assert max(lengths) <= 256


def test_a_folder_of_images_is_split_between_the_check_and_the_fit(idefics, album):
    shutil.copy(album / "0.png", album / "9.png")
    corpus = corpus_of(idefics, album)
    assert (plain_colours(corpus.held_out), plain_colours(corpus.windows)) == (COLOURS[:3], COLOURS[3:])
    assert corpus.warnings == []


def png(colour):
    Image.new("RGB", (40, 30), colour).save(file := io.BytesIO(), "png")
    return file.getvalue()


ROWS = {
    "column": lambda path: {"image": path, "text": "A plain field."},
    "list": lambda path: {"images": [path], "messages": [{"role": "user", "content": "What is this?"}]},
    "part": lambda path: {"messages": [{"role": "user", "content": [{"type": "image", "path": path}]}]},
    "openai": lambda path: {"messages": [{"role": "user", "content": [{"image_url": {"url": path}}]}]},
}


@pytest.mark.parametrize("form", ROWS)
def test_rows_that_name_images(idefics, album, form):
    paths = ["gone.png", *(f"album/{index}.png" for index in range(6))]
    (data := album.parent / "rows.jsonl").write_text("\n".join(json.dumps(ROWS[form](path)) for path in paths))
    corpus = corpus_of(idefics, data)
    assert plain_colours(corpus.held_out + corpus.windows) == COLOURS
    assert "such as gone.png" in str(corpus.warnings)
    assert "Only the images" in str(corpus.warnings)


def test_rows_that_hold_images(idefics, tmp_path):
    rows = {
        "image": [{"bytes": png(colour), "path": None} for colour in COLOURS],
        "text": [f"{row}. {tiny.TEXTS[0] * 9}" for row in range(6)],
    }
    dataset = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for data in ("rows.parquet", "saved"):
        corpus = corpus_of(idefics, tmp_path / data)
        assert plain_colours(corpus.held_out + corpus.windows) == COLOURS
        assert any(window.kind == "data" for window in corpus.windows)


def test_an_image_is_read_as_a_viewer_shows_it(tmp_path):
    (exif := Image.Exif())[0x0112] = 6  # turned a quarter
    Image.new("RGB", (40, 30)).save(tmp_path / "a.JPG", exif=exif)
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save(tmp_path / "b.png")
    (tmp_path / "._a.JPG").write_text("what macOS leaves")
    (turned, clear), _ = read_images(str(tmp_path), 5)
    assert (turned.size, clear.getpixel((0, 0))) == ((30, 40), (255, 255, 255))


def test_a_broken_row_is_refused_although_the_data_has_images(idefics, album):
    (album / "rows.jsonl").write_text('{"image": "0.png", "text": "Blue."}\n{broken')
    with pytest.raises(InputError, match="line 2: this is not valid JSON"):
        corpus_of(idefics, album)


def test_a_damaged_image_is_named(idefics, album, out, refused):
    (album / "3.png").write_bytes(png(COLOURS[3])[:40])
    assert "3.png: the image can't be read" in refused(idefics, "--out", out, "--data", album)


def test_a_processor_that_disagrees_with_the_tower_is_refused(idefics, tmp_path, out, refused):
    tiny.needs("transformers", "5.27", "the model may not count its image tokens, and crashes")
    source = shutil.copytree(idefics, tmp_path / "source")
    tiny.edit_json(source / "processor_config.json", image_seq_len=5)
    assert "processor files that the model was trained with" in refused(source, "--out", out, "--tokens", 256)


def test_without_pillow_the_message_names_the_extra(idefics, out, refused, monkeypatch):
    monkeypatch.setattr("qkconvert.data.images.is_vision_available", lambda: False)
    assert "qkconvert[vision]" in refused(idefics, "--out", out)
