"""Writing to --out harms nothing of the user's."""

import shutil

import tiny


def test_the_source_is_never_the_output(source, tmp_path, refused):
    (source / "qkconvert.json").write_text("{}")
    (tmp_path / "link").symlink_to(source)
    before = tiny.contents(source)
    for out in (source, source / "inside", tmp_path, tmp_path / "link", tmp_path / "link" / ".." / "source"):
        assert "inside the input" in refused(source, "--out", out, "--overwrite")
    assert tiny.contents(source) == before


def test_only_our_own_output_is_replaced(source, converted_of, out, tmp_path, refused):
    shutil.copytree(converted_of(), out)
    (out / "stale.safetensors").touch()
    assert "--overwrite" in refused(source, "--out", out)
    tiny.convert(source, out, overwrite=True)
    assert not (out / "stale.safetensors").exists()
    (out / "qkconvert.json").unlink()
    assert "didn't write it" in refused(source, "--out", out, "--overwrite")
    out.rename(tmp_path / "out.partial")
    assert "in the way" in refused(source, "--out", out)
