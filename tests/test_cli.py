"""The command line's own work: telling commands from models, and printing."""

import io
import shutil
import sys

import pytest

from qkconvert.cli import main


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [("verfy a b", "verify"), ("verfy", "verify"), ("hael a --out b", "heal"), ("Inspect a", "inspect")],
)
def test_a_mistyped_command(refused, arguments, meant):
    assert f"Did you mean '{meant}'?" in refused(*arguments.split())


def test_an_unknown_word_lists_the_commands(refused):
    assert "convert, inspect, rescue, watch" in refused("frobnicate")


def test_a_folder_may_have_a_name_like_a_commands(source, out, cli, monkeypatch):
    monkeypatch.chdir(source.rename(source.with_name("verfy")).parent)
    assert cli("verfy", "--out", out, "--dry-run")[0] == 0


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_streams_that_lack_a_character_get_its_escape(source_of, tmp_path, out, monkeypatch, encoding):
    source = shutil.copytree(source_of(), tmp_path / "模型")
    for name, folder, code in (("stdout", source, 0), ("stderr", source / "absent", 2)):
        stream = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
        monkeypatch.setattr(sys, name, stream)
        with pytest.raises(SystemExit) as stopped:
            main([str(folder), "--out", str(out), "--dry-run"])
        assert (stopped.value.code, rb"\u6a21\u578b" in stream.buffer.getvalue()) == (code, True)
