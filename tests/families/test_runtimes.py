"""The verdicts are those of docs/reference/runtimes.md, and they name a route where there is one."""

import json

import pytest
import tiny
from transformers import Qwen2Tokenizer

LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 64}


def problems(source, out):
    found = tiny.convert(source, out, dry_run=True).runtime_problems
    return {runtime: "; ".join(sentences) for runtime, sentences in found.items() if sentences}


def with_qwens_tokenizer(folder):
    Qwen2Tokenizer(vocab=tiny.tokenizer().get_vocab(), merges=[]).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "settings", "wrong", "has_route"),
    [
        ("llama", {}, set(), False),
        ("qwen2", {}, {"mlx-lm"}, False),
        ("llama", {"rope_parameters": LLAMA_3}, {"llama.cpp", "Ollama"}, True),
        ("mixtral", {"rope_parameters": LLAMA_3}, {"llama.cpp", "Ollama", "mlx-lm"}, True),
        ("mixtral", {"tie_word_embeddings": True}, {"SGLang", "Ollama"}, False),
        ("mistral", {}, {"SGLang", "llama.cpp", "Ollama", "mlx-lm"}, False),
        ("mistral", {"sliding_window": 256}, set(), False),
        ("ministral", {}, {"vLLM", "SGLang", "llama.cpp", "Ollama", "mlx-lm"}, False),
    ],
)
def test_the_verdict_follows_the_model(tmp_path, out, family, settings, wrong, has_route):
    found = problems(with_qwens_tokenizer(tiny.save(tmp_path / "source", family, **settings)), out)
    assert found.keys() == wrong
    assert ("refuses it" in found.get("llama.cpp", "")) == has_route


def test_a_plain_conversion_warns_of_nothing_and_says_where_it_runs(source, out, cli):
    stderr = cli(source, "--out", out, "--tokens", tiny.TOKENS)[2]
    assert "It runs in transformers, vLLM and mlx-lm. Each of llama.cpp and Ollama refuses it" in stderr
    assert not [line for line in stderr.splitlines() if line.startswith("Warning") and "Ollama" in line]


@pytest.mark.parametrize(("family", "rope"), [("llama", LLAMA_3), ("mixtral", LLAMA_3), ("phi4-mini", None)])
def test_rope_scaling_that_llama_cpp_would_ignore_stops_its_converter(tmp_path, out, family, rope):
    source = tiny.save(tmp_path / "source", family, **{"rope_parameters": rope} if rope else {})
    tiny.convert(source, out, init="ones", tokens=64)
    model = tiny.load(out)
    model.save_pretrained(tmp_path / "trained")
    for folder in (out, tmp_path / "trained"):
        assert "qkconvert revert" in json.loads((folder / "config.json").read_text())["lm_config"]["architectures"][0]
    tiny.edit_json(out / "config.json", drop=["lm_config"])
    assert tiny.logits(model).equal(tiny.logits(tiny.load(out)))
