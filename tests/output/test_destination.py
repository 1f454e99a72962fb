"""Writing to --out harms nothing of the user's."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
import tiny

import qkconvert
from qkconvert.engine.converted_layers import ConvertedLayers
from qkconvert.files import SCRATCH_PREFIX, replacing
from qkconvert.output.destination import check_free, check_out
from qkconvert.output.manifest import seal

STORED = tiny.STORED / "v1"


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def stored(name, out):
    """A released output, with the times that it had when written."""
    shutil.copytree(STORED / name, out)
    for path in out.rglob("*"):
        os.utime(path, (1e9, 1e9))


def test_the_source_is_never_the_output(source, tmp_path, refused):
    (source / "qkconvert.json").write_text("{}")
    (tmp_path / "link").symlink_to(source)
    before = tiny.contents(source)
    for out in (source, source / "inside", tmp_path, tmp_path / "link", tmp_path / "link" / ".." / "source"):
        assert "inside the input" in refused(source, "--out", out, "--overwrite")
    assert tiny.contents(source) == before


def test_only_our_own_output_is_replaced(source, converted_of, out, tmp_path, refused):
    shutil.copytree(converted_of(style="per-head"), out)
    assert "--overwrite" in refused(source, "--out", out)
    tiny.convert(source, out, overwrite=True)
    assert not (out / "modeling_qknorm.py").exists()
    tiny.edit_json(out / "qkconvert.json", note="mine")
    assert "qkconvert.json was changed" in refused(source, "--out", out, "--overwrite")
    (out / "qkconvert.json").write_text("{}")
    assert "didn't write it" in refused(source, "--out", out, "--overwrite")
    (out / "qkconvert.json").unlink()
    assert "didn't write it" in refused(source, "--out", out, "--overwrite")
    out.rename(tmp_path / "out.partial")
    assert "in the way" in refused(source, "--out", out)


def test_the_record_lists_every_file_with_its_digest(converted_of):
    listed = json.loads((converted_of() / "qkconvert.json").read_text())["files"]
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in tiny.contents(converted_of()).items()}
    assert listed == digests | {"qkconvert.json": listed["qkconvert.json"]}


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def link_in_place(path):
    path.symlink_to(path.rename(path.parent.with_name("kept")))


ADDITIONS = {
    "checkpoint-500/": lambda path: put(path / "optimizer.pt"),
    ".git/": lambda path: put(path / "HEAD"),
    "runs/": Path.mkdir,
    "notes.txt": put,
    "model.safetensors": put,
    "model-00001-of-00002.safetensors": put,
    "LICENSE": put,
    "README.md": put,
    "model*.safetensors": flip_last_byte,
    "tokenizer.json": link_in_place,
}


@pytest.mark.parametrize("name", ADDITIONS)
def test_what_the_user_added_or_changed_is_named_and_kept(source_of, converted_of, out, tmp_path, refused, name):
    shutil.copytree(converted_of(), out)
    change, name = ADDITIONS[name], min(out.glob(name)).name if "*" in name else name
    change(out / name)
    before = tiny.contents(out)
    for flags in ([], ["--overwrite"]):
        assert f"wrote it: {name}. Move that" in refused(source_of(), "--out", out, *flags)
    assert tiny.contents(out) == before
    (out / name).rename(tmp_path / "moved")
    check_free(out, overwrite=True)


@pytest.mark.parametrize("name", ["0.4/converted", "0.4/healed", "0.4/reverted"])
def test_a_released_output_is_replaced(source_of, converted_of, out, name):
    shutil.copytree(tiny.STORED / name, out)
    tiny.convert(source_of(), out, overwrite=True)
    assert tiny.contents(out) == tiny.contents(converted_of())


def test_an_output_from_before_its_files_were_listed_is_never_replaced(source_of, out, refused):
    stored("converted", out)
    assert "Move or remove it yourself" in refused(source_of(), "--out", out, "--overwrite")


def test_any_file_that_we_write_is_ours_and_scratch_is_dropped(converted_of, out):
    shutil.copytree(converted_of(), out)
    put(out / "1_Pooling" / "config.json")
    put(out / f"{SCRATCH_PREFIX}0" / "optimizer.pt")
    seal(out)
    assert not list(out.glob(".*"))
    check_free(out, overwrite=True)
    put(out / "1_Pooling" / "notes.txt")
    with pytest.raises(qkconvert.InputError, match=r"1_Pooling/notes\.txt"):
        check_free(out, overwrite=True)


@pytest.mark.parametrize("link", ["tokenizer.json", "nested/deep/rows.jsonl", "linked/rows.jsonl"])
def test_a_file_that_an_input_links_to_is_kept(converted_of, out, tmp_path, link):
    shutil.copytree(converted_of(), out)
    for folder in ("input/nested/deep", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "input" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "input" / "loop").symlink_to(tmp_path / "input" / "loop")
    check_out(out, tmp_path / "input", overwrite=True)
    (tmp_path / "input" / link).symlink_to(out / "tokenizer.json")
    with pytest.raises(qkconvert.InputError, match=f"{link} is a link into"):
        check_out(out, tmp_path / "input", overwrite=True)


def test_a_file_put_in_the_unfinished_folder_is_kept(source_of, out, tmp_path, refused):
    partial = shutil.copytree(STORED / "killed-heal", tmp_path / "out.partial")
    check_free(out, overwrite=False)
    put(partial / "notes.txt")
    assert "didn't write: notes.txt" in refused(source_of(), "--out", out, "--overwrite")


@pytest.mark.parametrize("earlier", [False, True])
def test_a_file_that_appears_during_the_run_is_kept_and_so_is_the_work(
    source_of, converted_of, out, monkeypatch, earlier
):
    if earlier:
        shutil.copytree(converted_of(init="rms"), out)
    write = ConvertedLayers.add
    monkeypatch.setattr(ConvertedLayers, "add", lambda *arguments: (put(out / "notes.txt"), write(*arguments)))
    with pytest.raises(qkconvert.InputError, match="Move"):
        tiny.convert(source_of(), out, overwrite=earlier)
    (out / "notes.txt").unlink()
    tiny.convert(source_of(), out, overwrite=earlier)  # a layer written again would bring the notes back
    assert tiny.contents(out) == tiny.contents(converted_of())


def test_a_page_touches_no_other_file(source_of, tmp_path):
    put(tmp_path / "page.html.tmp")
    qkconvert.inspect(source_of(), out=tmp_path / "page.html", tokens=256)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["page.html", "page.html.tmp"]
    assert (tmp_path / "page.html.tmp").read_text() == "mine"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def fail():
        with replacing(tmp_path / "page.html") as scratch:
            scratch.write_text("half")
            raise KeyboardInterrupt

    put(tmp_path / "page.html")
    with pytest.raises(KeyboardInterrupt):
        fail()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("page.html", "mine")]
