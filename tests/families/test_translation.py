"""With the norms made identity, the converted model is exactly its source."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

ROPES = {
    "default": {},
    "linear": {"factor": 2.0},
    "dynamic": {"factor": 2.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 64},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
    "longrope": {
        "short_factor": [1.5] * 8,
        "long_factor": [3.0] * 8,
        "factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}


def rope(kind):
    return {"rope_type": kind, "rope_theta": 500.0, **ROPES[kind]}


def check(source, out, reference=None):
    report = tiny.convert(source, out, init="rms", tokens=64, max_logit="none")
    tiny.assert_same_but_for_norms(reference or source, out)
    return report


@pytest.mark.parametrize("kind", ROPES)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_and_rope_type(tmp_path, out, family, kind):
    check(tiny.save(tmp_path / "source", family, rope_parameters=rope(kind)), out)
    config = json.loads((out / "config.json").read_text())
    assert config["rope_theta"] == 500  # what transformers 4 reads
    assert config["rope_scaling"] == (None if kind == "default" else {"rope_type": kind, **ROPES[kind]})


@st.composite
def configs(draw):
    family = draw(st.sampled_from(list(tiny.FAMILIES)))
    key_heads = draw(st.sampled_from([1, 2, 3]))
    heads = key_heads * draw(st.sampled_from([1, 2, 7]))
    fields = {
        "family": family,
        "num_key_value_heads": key_heads,
        "num_attention_heads": heads,
        "hidden_size": heads * draw(st.sampled_from([4, 10])),
        "head_dim": draw(st.sampled_from([6, 8, 16])),
        "tie_word_embeddings": draw(st.booleans()),
        "rms_norm_eps": draw(st.sampled_from([1e-5, 1e-6])),
        "rope_parameters": rope(draw(st.sampled_from([kind for kind in ROPES if kind != "longrope"]))),
        "dtype": draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16])),
        "shard": draw(st.sampled_from(["5KB", "1GB"])),
    }
    if family == "llama":
        return fields | {"attention_bias": draw(st.booleans())}
    if family == "qwen2":
        return fields | {"use_sliding_window": draw(st.booleans()), "max_window_layers": draw(st.integers(0, 2))}
    return fields | {"sliding_window": draw(st.sampled_from([5, 40] if family == "ministral" else [None, 5, 40]))}


@settings(max_examples=30)
@given(configs())
def test_generated_configs(fields):
    with tempfile.TemporaryDirectory() as folder:
        source = tiny.save(Path(folder, "source"), **fields)
        check(source, Path(folder, "rms"))
        assert tiny.convert(source, Path(folder, "ballast"), tokens=512).fidelity.scale_kl < 1e-3
        tiny.load(Path(folder, "ballast"))


def test_a_config_from_transformers_4(tmp_path, out):
    source = tiny.save(tmp_path / "source", num_key_value_heads=4, head_dim=8)
    old = {"rope_theta": 700.0, "rope_scaling": {"type": "linear", "factor": 2.0}, "torch_dtype": "float16"}
    tiny.edit_json(source / "config.json", ["rope_parameters", "head_dim", "num_key_value_heads", "dtype"], **old)
    check(source, out)
    assert json.loads((out / "config.json").read_text())["dtype"] == "float32"


def test_mistral_with_layer_types_is_ministral(tmp_path, out):
    source = tiny.save(tmp_path / "source", "ministral")
    tiny.edit_json(source / "config.json", model_type="mistral", architectures=["MistralForCausalLM"])
    assert check(source, out).source.model_type == "ministral"


def test_keys_that_the_source_ignores_stay_without_effect(source, out):
    reference = tiny.load(source)
    tiny.edit_json(source / "config.json", sliding_window=4, use_sliding_window=True, max_window_layers=0)
    check(source, out, reference)


def test_a_key_for_servers_is_carried_over_with_a_warning(source, out):
    tiny.edit_json(source / "config.json", dual_chunk_attention_config={"chunk_size": 8})
    assert "not exercised: dual_chunk_attention_config" in check(source, out).warnings[0]
    assert tiny.load(out).config.dual_chunk_attention_config == {"chunk_size": 8}


def test_qwen2_gains_no_output_bias(converted_of):
    assert not [name for name in tiny.tensors(converted_of("qwen2")) if name.endswith("o_proj.bias")]
    assert "freeze it" in (converted_of("qwen2") / "README.md").read_text()


@pytest.mark.parametrize("family", ["llama", "phi4-mini"])
def test_a_setting_is_stated_once_so_that_editing_it_works(converted_of, tmp_path, family):
    folder = shutil.copytree(converted_of(family), tmp_path / "edited")
    assert (
        not {"rope_parameters", "torch_dtype", "layer_types"} & json.loads((folder / "config.json").read_text()).keys()
    )
    tiny.edit_json(folder / "config.json", rope_theta=7e5)
    assert tiny.load(folder).config.rope_parameters["rope_theta"] == 7e5
