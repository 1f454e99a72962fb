"""The verdicts are those of docs/runtimes.md, and the route that they name is exact."""

import json
import runpy
from pathlib import Path

import gguf
import numpy as np
import pytest
import tiny
from sentencepiece import SentencePieceTrainer
from transformers import AutoTokenizer, LlamaTokenizer, Qwen2Tokenizer

relabel = runpy.run_path(str(Path(__file__).parents[1] / "scripts/relabel_gguf.py"))["main"]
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
        ("mixtral", {"rope_parameters": LLAMA_3}, {"llama.cpp", "Ollama", "mlx-lm"}, False),
        ("mixtral", {"tie_word_embeddings": True}, {"SGLang", "Ollama"}, False),
        ("mistral", {}, {"SGLang", "llama.cpp", "Ollama", "mlx-lm"}, True),
        ("mistral", {"sliding_window": 256}, set(), False),
        ("ministral", {}, {"vLLM", "SGLang", "llama.cpp", "Ollama", "mlx-lm"}, False),
    ],
)
def test_the_verdict_follows_the_model(tmp_path, out, family, settings, wrong, has_route):
    found = problems(with_qwens_tokenizer(tiny.save(tmp_path / "source", family, **settings)), out)
    assert found.keys() == wrong
    assert ("relabel_gguf.py" in found.get("llama.cpp", "")) == has_route


def test_a_plain_conversion_warns_of_nothing_and_says_where_it_runs(source, out, cli):
    stderr = cli(source, "--out", out, "--tokens", tiny.TOKENS)[2]
    assert "It runs in transformers, vLLM, llama.cpp and mlx-lm. Ollama silently uses Qwen's rules" in stderr
    assert not [line for line in stderr.splitlines() if line.startswith("Warning") and "Ollama" in line]


@pytest.mark.parametrize(
    ("family", "rope", "route"),
    [("llama", LLAMA_3, "relabel_gguf.py"), ("mixtral", LLAMA_3, "or vLLM"), ("phi4-mini", None, "or vLLM")],
)
def test_rope_scaling_that_llama_cpp_would_ignore_stops_its_converter(tmp_path, out, family, rope, route):
    source = tiny.save(tmp_path / "source", family, **{"rope_parameters": rope} if rope else {})
    tiny.convert(source, out, init="ones", tokens=64)
    model = tiny.load(out)
    model.save_pretrained(tmp_path / "trained")
    for folder in (out, tmp_path / "trained"):
        assert route in json.loads((folder / "config.json").read_text())["lm_config"]["architectures"][0]
    tiny.edit_json(out / "config.json", drop=["lm_config"])
    assert tiny.logits(model).equal(tiny.logits(tiny.load(out)))


def test_nothing_stops_the_export_of_a_model_with_plain_rope(converted_of):
    assert "lm_config" not in json.loads((converted_of() / "config.json").read_text())


@pytest.mark.parametrize(
    ("family", "keeps_file", "marks_first_word", "expected"),
    [
        ("llama", True, True, ""),
        ("llama", True, False, "puts a space"),
        ("llama", False, True, "without its tokenizer.model"),
        ("mixtral", True, True, "beside experts"),
    ],
)
def test_the_verdict_follows_a_sentencepiece_tokenizer(tmp_path, out, family, keeps_file, marks_first_word, expected):
    folder = tmp_path / "source"
    tiny.model(family, vocab_size=320).save_pretrained(folder)
    options = {"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "add_dummy_prefix": marks_first_word}
    with (folder / "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(sentence_iterator=iter(tiny.TEXTS), model_writer=file, minloglevel=2, **options)
    LlamaTokenizer.from_pretrained(folder, add_prefix_space=marks_first_word).save_pretrained(folder)
    if not keeps_file:
        (folder / "tokenizer.model").unlink()
    assert AutoTokenizer.from_pretrained(folder).tokenize("a")[0].startswith("▁") == marks_first_word
    found = problems(folder, out)
    assert "Ollama" in found
    assert expected in found["llama.cpp"] if expected else "llama.cpp" not in found


@pytest.fixture
def exported(tmp_path):
    """The outline of what llama.cpp's converter writes."""
    writer = gguf.GGUFWriter(tmp_path / "in.gguf", "qwen3")
    writer.add_block_count(2)
    writer.add_head_count(4)
    writer.add_token_list(["a", "é"])
    parts = [f"blk.{layer}.{part}" for layer in range(2) for part in ("attn_q", "attn_output", "ffn_down")]
    for number, name in enumerate(["token_embd", *parts], 1):
        writer.add_tensor(f"{name}.weight", np.full((4, 32), number, np.float16))
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    return tmp_path / "in.gguf"


def test_a_relabelled_file_has_transformers_frequencies_and_an_idle_last_layer(tmp_path, out, exported):
    tiny.convert(tiny.save(tmp_path / "source", "mistral", rope_parameters=LLAMA_3), out, init="ones")
    converter = tmp_path / "convert_hf_to_gguf.py"  # like the real one, it stops at that key
    converter.write_text(
        "import pathlib, shutil, sys\n"
        "assert 'lm_config' not in pathlib.Path(sys.argv[1], 'config.json').read_text()\n"
        "assert pathlib.Path(sys.argv[1], 'tokenizer.json').exists()\n"
        f"shutil.copy({str(exported)!r}, sys.argv[3])"
    )
    relabel(out, converter, tmp_path / "new.gguf")
    reader = gguf.GGUFReader(tmp_path / "new.gguf")
    fields = {name.removeprefix("exaone-moe."): field.contents() for name, field in reader.fields.items()}
    expected = {"block_count": 3, "attention.sliding_window_pattern": 3, "attention.sliding_window": 24}
    expected |= {"attention.head_count": 4, "tokenizer.ggml.tokens": ["a", "é"]}
    assert {key: fields[key] for key in expected} == expected

    tensors = {tensor.name.removesuffix(".weight"): tensor.data for tensor in reader.tensors}
    plain = 500.0 ** -(np.arange(8) / 8)
    assert plain / tensors.pop("rope_freqs") == pytest.approx(tiny.load(out).model.rotary_emb.inv_freq, rel=1e-5)
    values = {name: tensor.max() for name, tensor in tensors.items()}
    assert [values[f"blk.2.{part}"] for part in ("attn_q", "attn_output", "ffn_down")] == [2, 0, 0]
    assert (values["output"], values["blk.0.attn_output"], values["blk.1.ffn_down"]) == (1, 3, 7)


@pytest.mark.parametrize(("family", "cause"), [("ministral", "Only some"), ("mixtral", "must be the qwen3 file")])
def test_relabelling_refuses_what_it_cannot_express(tmp_path, converted_of, exported, family, cause):
    with pytest.raises(SystemExit, match=cause):
        relabel(converted_of(family), exported, tmp_path / "new.gguf")
    assert not (tmp_path / "new.gguf").exists()
