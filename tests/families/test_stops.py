"""What a converted config does to programs that would run it wrongly, and what it notes of its source."""

import json
import shutil

import pytest
import tiny
import torch
import transformers
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

import qkconvert
from qkconvert.data.builtin import documents


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def source_class(folder):
    return getattr(transformers, config_of(folder)["architectures"][0])


@pytest.mark.parametrize("family", tiny.ALL_FAMILIES)
def test_the_sources_class_raises_and_says_what_to_use(source_of, converted_of, tmp_path, family):
    tiny.load(converted_of(family)).save_pretrained(tmp_path)
    for folder in (converted_of(family), tmp_path):
        with pytest.raises(Exception, match="Load it with AutoModelForCausalLM"):
            source_class(source_of(family)).from_pretrained(folder)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("keeps_its_type", [False, True])
def test_a_folder_that_was_trained_without_its_norms_is_recognized(
    source_of, converted_of, tmp_path, out, refused, family, keeps_its_type
):
    config = AutoConfig.from_pretrained(converted_of(family))
    config.mlp_bias = False  # which Llama's class reads
    source_class(source_of(family)).from_pretrained(converted_of(family), config=config).save_pretrained(tmp_path / "t")
    tiny.tokenizer().save_pretrained(tmp_path / "t")
    if not keeps_its_type:
        tiny.edit_json(tmp_path / "t/config.json", model_type=family)
    for command in (["revert", tmp_path / "t", "--out", out], ["verify", source_of(family), tmp_path / "t"]):
        assert "trained or saved without its norms" in refused(*command)


def test_gguf_is_stopped_for_any_tokenizer_but_qwens(source, converted_of, out):
    assert "qkconvert revert" in config_of(converted_of())["lm_config"]["architectures"][0]
    patched = tiny.model()
    qkconvert.patch(patched, tiny.tokenizer(), init="ones", tokens=64)
    assert patched.config.lm_config == config_of(converted_of())["lm_config"]

    qwens = tiny.tokenizer()
    split = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
    qwens.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, trim_offsets=False, use_regex=False)]
    )
    qwens.save_pretrained(source)
    tiny.convert(source, out, init="ones", tokens=64)
    assert "lm_config" not in config_of(out)


@pytest.mark.parametrize(
    ("family", "overrides", "is_stopped"),
    [("ministral", {}, True), ("llama", {"attention_bias": True}, True), ("mistral", {}, False), ("qwen2", {}, False)],
)
def test_vllm_is_stopped_where_it_would_lose_a_window_or_a_bias(tmp_path, out, family, overrides, is_stopped):
    tiny.convert(tiny.save(tmp_path / "source", family, **overrides), out, init="ones", tokens=64)
    tiny.load(out).save_pretrained(tmp_path / "trained")
    assert ("qkconvert revert" in str(config_of(tmp_path / "trained").get("compression_config"))) == is_stopped
    qkconvert.revert(tmp_path / "trained", tmp_path / "reverted", tokenizer=out, tokens=256)
    assert "qk" not in json.dumps(config_of(tmp_path / "reverted")).lower()


@pytest.mark.parametrize("family", tiny.ALL_FAMILIES)
def test_each_setting_stands_once_and_an_edit_reaches_the_reverted_model(converted_of, tmp_path, out, family):
    text, config = (converted_of(family) / "config.json").read_text(), config_of(converted_of(family))
    assert text.count("rope_theta") == 1
    assert not [key for key, value in config["qk_norm_source"]["config"].items() if config.get(key, ...) == value]
    if family in ("llama", "granite"):
        edited = shutil.copytree(converted_of(family), tmp_path / "edited")
        (edited / "config.json").write_text(text.replace('"rope_theta": 10000.0', '"rope_theta": 40000.0'))
        qkconvert.revert(edited, out, tokens=256)
        assert AutoConfig.from_pretrained(out).rope_parameters["rope_theta"] == 40000


def test_revert_makes_the_sentencepiece_file_that_a_trainer_drops(tmp_path, out):
    source, texts = tiny.save(tmp_path / "source", vocab_size=600), documents("prose", held_out=False)
    for file in source.glob("tokenizer*"):
        file.unlink()
    options = {"model_type": "bpe", "vocab_size": 600, "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    with (source / "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(sentence_iterator=iter("\n".join(texts).splitlines()), model_writer=file, **options)
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    tiny.convert(source, tmp_path / "converted", init="ones", tokens=64)
    tiny.load(tmp_path / "converted").save_pretrained(tmp_path / "trained")
    AutoTokenizer.from_pretrained(tmp_path / "converted").save_pretrained(tmp_path / "trained")
    (tmp_path / "trained/tokenizer.model").unlink(missing_ok=True)

    assert not qkconvert.revert(tmp_path / "trained", out, tokens=1024).warnings
    original, rebuilt = (SentencePieceProcessor(str(folder / "tokenizer.model")) for folder in (source, out))
    unseen = [text for kind in ("prose", "code", "scripts") for text in documents(kind, held_out=True)]
    assert rebuilt.encode(unseen) == original.encode(unseen)
    assert [(rebuilt.IsByte(i), rebuilt.IsControl(i)) for i in range(600)] == [
        (original.IsByte(i), original.IsControl(i)) for i in range(600)
    ]


@pytest.mark.parametrize("is_tekken", [True, False], ids=["Tekken", "Llama 3's"])
def test_mistrals_wrong_regex_is_mended_and_no_other(tmp_path, out, is_tekken):
    wrong = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    merges = [("l", "C")] if is_tekken else [("l", "C"), ("1", "0")]
    tokens = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(
        models.BPE({t: i for i, t in enumerate([*tokens, *(f"zq{i}" for i in range(100_000))])}, merges)
    )
    steps = [pre_tokenizers.Split(Regex(wrong), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    source = tiny.save(tmp_path / "source", "mistral", vocab_size=100_352, dtype=torch.bfloat16)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(source)
    tiny.edit_json(source / "config.json", transformers_version="4.50.0")
    tiny.convert(source, out, init="ones", tokens=64)
    for options in ({}, {"fix_mistral_regex": True}):
        assert AutoTokenizer.from_pretrained(out, **options).tokenize("lC") == (["l", "C"] if is_tekken else ["lC"])
