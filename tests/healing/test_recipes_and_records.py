"""Recipes as people save them, and what users have stored with a release."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from qkconvert import InputError
from qkconvert.healing.recipes import load_recipe
from qkconvert.options import Recipe

STORED = tiny.STORED
CLEAN = "# café\nformat_version: 1\ntokens: 4096\nlearning_rate: 0.001\ngradient_checkpointing: true\n"


def load(content, folder):
    path = Path(folder, "my recipe.YML")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_recipe(path)


def recipe_as_run(release):
    """With the keys that have been added since."""
    added = {"spread_share": 0.125, "train_biases": True, "hold_ceiling": True}
    return added | json.loads((STORED / release / "qkconvert.json").read_text())["healing"][0]["recipe"]


def test_a_stored_recipe_opens_whole():
    """The rate that it leaves out is worked out from the model's width, which tests/test_stored.py checks."""
    opened = load_recipe(STORED / "0.3.0" / "recipe.yaml").model_dump()
    assert opened == recipe_as_run("0.3.0") | {"learning_rate": None}


def test_a_recipe_of_0_1_0_opens_whole_after_its_upgrade_step(tmp_path):
    stored, as_run = (STORED / "v1" / "recipe.yaml").read_text(), recipe_as_run("v1") | {"optimizer": "adam"}
    assert load(stored + "optimizer: adam", tmp_path).model_dump() == as_run
    assert load(stored, tmp_path).model_dump() == as_run | {"optimizer": "muon"}  # as 0.3.0 reads it


@pytest.mark.parametrize("content", ["format_version: 1", "seed: 0"])
def test_the_defaults_of_format_1_are_frozen(content, tmp_path):
    """Never edit these. Another default or another key needs format 2, and a recipe that states none is of format 1."""
    assert load(content, tmp_path).model_dump() == {
        **{"format_version": 1, "tokens": 114_688, "seq_len": 256, "batch_windows": 1, "micro_batch_windows": 1},
        **{"generated_share": 0, "attention_share": 0.97, "spread_share": 0.125, "optimizer": "muon", "rank": 64},
        **{"learning_rate": None, "train_biases": True, "hold_ceiling": True, "gradient_checkpointing": False},
        **{"evaluations": 1, "save_every": 16, "seed": 0},
    }


def test_a_newer_format_asks_for_an_upgrade(converted_of, tmp_path, out, refused):
    folder = shutil.copytree(converted_of(), tmp_path / "converted")
    (tmp_path / "new.yaml").write_text("format_version: 2\nnew_key: 1\n")
    assert "upgrade qkconvert" in refused("heal", folder, "--out", out, "--recipe", tmp_path / "new.yaml")
    tiny.edit_json(folder / "qkconvert.json", format_version=2)
    assert "upgrade qkconvert" in refused("heal", folder, "--out", out)


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.replace("\n", "\r\n").encode(codec) for codec in ("utf-8-sig", "utf-16", "cp1252")),
        CLEAN.replace("\n", "\r").replace("café", "było").encode("cp1250"),
        CLEAN.upper(),
        CLEAN.replace("_", "-"),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("0.001", "1e-3").replace("4096", "04096").replace("true", "yes"),
        CLEAN.replace("4096", "'4_096'") + "seed:\n",
    ],
)
def test_a_recipe_however_it_was_saved(content, tmp_path):
    assert load(content, tmp_path) == Recipe(tokens=4096, learning_rate=0.001, gradient_checkpointing=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("learning_rat: 1", "Did you mean 'learning_rate'"),
        ("rank: 4\nRank: 8", "sets rank twice"),
        ("rank: yes", "rank can't be"),
        ("gradient_checkpointing true\n\nseed: 1", "not valid YAML"),
        ("My healing recipe\n\n" + CLEAN, "not valid YAML.*line 4"),
        (f"```yaml\n{CLEAN}```\n", "not valid YAML.*line 1"),
        ("seed: 1\nrank:\t4", "not valid YAML.*line 2"),
        ("rank: “4”", "rank can't be '“4”'"),
        ("learning_rate: 0,001", "can't be '0,001'"),
        ("a: &a [1]\nb: [*a, *a]", "uses aliases"),
        ("rank: " + "[" * 9999, "nests deeper"),
        ("#" * 10**6, "larger than the limit"),
        ("", "holds no settings"),
    ],
    ids=range(13),
)
def test_a_faulty_recipe(content, message, tmp_path):
    with pytest.raises(InputError, match=f"(?i){message}"):
        load(content, tmp_path)


def test_a_mistyped_recipe_name():
    with pytest.raises(InputError, match="Did you mean 'cpu-quick'"):
        load_recipe("cpu-quik")


@settings(max_examples=300)
@given(
    st.integers(0, len(CLEAN)),
    st.integers(0, 9),
    st.binary(max_size=4) | st.text("[]{}:,-?!&*|>'\"\n 1a", max_size=8).map(str.encode),
)
def test_a_mutated_recipe_loads_or_is_refused(start, length, junk):
    with tempfile.TemporaryDirectory() as folder:
        try:
            assert load(CLEAN.encode()[:start] + junk + CLEAN.encode()[start + length :], folder).tokens >= 64
        except InputError as error:
            assert "recipe" in str(error)
