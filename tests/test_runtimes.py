"""The verdicts are those of docs/runtimes.md, and the route that they name is exact."""

import runpy
from pathlib import Path

import gguf
import numpy as np
import pytest
import tiny
from sentencepiece import SentencePieceTrainer
from transformers import AutoTokenizer, LlamaTokenizer, Qwen2Tokenizer

relabel = runpy.run_path(str(Path(__file__).parents[1] / "scripts/relabel_gguf.py"))["relabel"]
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


def test_ollama_is_wrong_for_another_byte_level_tokenizer(source, out):
    assert problems(source, out).keys() == {"Ollama"}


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
    relabel(out, exported, tmp_path / "new.gguf")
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
