"""The output's tokenizer does what the source's does."""

import json
import shutil

import pytest
import tiny
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase, dynamic_module_utils

import qkconvert
from qkconvert.checkpoint.tokenizer import load_tokenizer, tokenizer_difference
from qkconvert.location import locate
from qkconvert.output.tokenizer import copy_tokenizer


@pytest.mark.parametrize(
    "declared", ["PreTrainedTokenizerFast", "TokenizersBackend", "GPT2Tokenizer", "LlamaTokenizer", None]
)
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
def test_the_tokenizer_behaves_as_the_sources(source_of, tmp_path, out, family, declared):
    source = shutil.copytree(source_of(family), tmp_path / "source")
    tiny.edit_json(source / "tokenizer_config.json", [] if declared else ["tokenizer_class"], tokenizer_class=declared)
    tiny.convert(source, out, init="ones")
    before, after = (AutoTokenizer.from_pretrained(folder) for folder in (source, out))
    text, chat = " a</s>b  12345 漢字", [{"role": "user", "content": "hi"}]
    if family == "llama" and declared in ("LlamaTokenizer", None):
        tiny.needs("transformers", "5.27", "Llama's class may misread the source")
    assert (before(text), before.padding_side) == (after(text), after.padding_side)
    assert before.apply_chat_template(chat) == after.apply_chat_template(chat)
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()


SPECIAL = ["<unk>", "<s>", "</s>"]
NAMES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
PIECES = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "t", "h", "▁t", "th"]
TEXTS = [" th th", "th</s>th  12", "漢字 the\n"]


def pieces(legacy=False):
    """SentencePiece's pieces. The legacy form, Llama 2's, marks the start of a text even if a space follows."""
    built = Tokenizer(models.BPE({p: i for i, p in enumerate(PIECES)}, [("▁", "t"), ("t", "h")], byte_fallback=True))
    if legacy:
        built.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        built.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    built.decoder = decoders.Sequence(steps)
    built.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return built


def lone_digits():
    """Byte-level, but cut before every digit, which GPT2's class in transformers 5 doesn't do."""
    vocabulary = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠĠ"]
    built = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, [("Ġ", "Ġ")]))
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    built.pre_tokenizer, built.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return built


def save(folder, backend, declared, **settings):
    folder.mkdir(exist_ok=True)
    backend.add_special_tokens(SPECIAL)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(NAMES | {"tokenizer_class": declared} | settings))
    return folder


def ids_of_file(folder):
    return [encoding.ids for encoding in Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(TEXTS)]


def carry(folder, out, source_type, target_type="qwen3"):
    """The tokenizer that the fit uses, the one that the output's users get, and the output's settings."""
    fitted, config = (
        load_tokenizer(locate(folder), AutoConfig.for_model(source_type), False),
        AutoConfig.for_model(target_type),
    )
    out.mkdir()
    copy_tokenizer(locate(folder), fitted, out, config, False)
    return (
        fitted,
        AutoTokenizer.from_pretrained(out, config=config),
        json.loads((out / "tokenizer_config.json").read_text()),
    )


@pytest.mark.parametrize("target", ["qwen3", "qwen3_next", "glm4_moe", "exaone_moe"])
@pytest.mark.parametrize(
    ("source_type", "backend", "declared"),
    [
        ("qwen2", pieces, "PreTrainedTokenizerFast"),
        ("qwen2", pieces, "LlamaTokenizer"),
        ("qwen2", lone_digits, "PreTrainedTokenizerFast"),
        ("qwen2", lone_digits, "LlamaTokenizerFast"),
        ("llama", lambda: pieces(legacy=True), "LlamaTokenizer"),
        ("phi3", lambda: pieces(legacy=True), "LlamaTokenizer"),
        ("smollm3", pieces, "GPT2Tokenizer"),
        ("granite", lone_digits, "GPT2Tokenizer"),
        ("ministral3", lone_digits, "TokenizersBackend"),
        ("mistral", pieces, None),
    ],
)
def test_the_ids_are_those_of_tokenizer_json(tmp_path, out, source_type, backend, declared, target):
    folder = save(tmp_path / "source", backend(), declared)
    if source_type == "granite":
        tiny.needs("transformers", "5.27", "Granite may take the class that its files name, which then stays")
    fitted, loaded, _ = carry(folder, out, source_type, target)
    assert fitted(TEXTS).input_ids == loaded(TEXTS).input_ids == ids_of_file(folder) == ids_of_file(out)
    assert len(loaded) == Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()


@pytest.mark.parametrize("source_type", ["llama", "qwen2"])
def test_a_named_class_that_only_cuts_elsewhere_stays(tmp_path, out, capsys, source_type):
    tiny.needs("transformers", "5.27", "Qwen3 may ignore that class, and the output then follows tokenizer.json")
    folder = save(tmp_path / "source", lone_digits(), "GPT2Tokenizer", pad_token="</s>")
    before = AutoTokenizer.from_pretrained(folder, config=AutoConfig.for_model(source_type))
    fitted, loaded, _ = carry(folder, out, source_type)
    assert fitted(TEXTS).input_ids == loaded(TEXTS).input_ids == before(TEXTS).input_ids != ids_of_file(folder)
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source_type", "backend", "declared", "option"),
    [
        ("llama", lone_digits, "GPT2Tokenizer", {"add_prefix_space": True}),
        ("qwen2", lone_digits, "Qwen2Tokenizer", {"add_prefix_space": True}),
        ("llama", pieces, "LlamaTokenizer", {"add_prefix_space": False}),
        ("llama", pieces, "LlamaTokenizer", {"legacy": True}),
    ],
)
def test_an_option_that_changes_the_ids_is_obeyed(tmp_path, out, source_type, backend, declared, option):
    folder = save(tmp_path / "source", backend(), declared, pad_token="</s>", **option)
    before = AutoTokenizer.from_pretrained(folder, config=AutoConfig.for_model(source_type))
    fitted, loaded, _ = carry(folder, out, source_type)
    assert fitted(TEXTS).input_ids == loaded(TEXTS).input_ids == before(TEXTS).input_ids != ids_of_file(folder)


def test_verify_fails_an_output_whose_users_get_other_ids(source_of, tmp_path, out):
    source = save(shutil.copytree(source_of("qwen2"), tmp_path / "source"), pieces(), "PreTrainedTokenizerFast")
    tiny.convert(source, out, init="ones")
    assert qkconvert.verify(source, out, tokens=256).tokenizer_difference is None
    tiny.edit_json(out / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer", pad_token=None)
    assert AutoTokenizer.from_pretrained(out)(TEXTS).input_ids != ids_of_file(source)
    assert qkconvert.verify(source, out, tokens=256).tokenizer_difference == "its ids"


@pytest.mark.parametrize(
    ("source_type", "backend", "declared"),
    [("mistral", pieces, "LlamaTokenizer"), ("mistral", pieces, None), ("qwen2", lone_digits, "LlamaTokenizerFast")],
)
def test_the_class_that_transformers_4_goes_by_is_kept(tmp_path, out, source_type, backend, declared):
    settings = carry(save(tmp_path / "source", backend(), declared, add_bos_token=True), out, source_type)[2]
    assert settings == NAMES | {"tokenizer_class": declared or "LlamaTokenizer", "add_bos_token": True}


def test_a_class_that_has_to_go_leaves_its_defaults_for_transformers_4(tmp_path, out):
    folder = save(tmp_path / "source", pieces(legacy=True), "LlamaTokenizer")
    tiny.edit_json(folder / "tokenizer_config.json", drop=NAMES)
    fitted, _, settings = carry(folder, out, "mistral")
    implied = {"padding_side": "left", "model_input_names": ["input_ids", "attention_mask"]}
    assert settings == NAMES | implied | {"tokenizer_class": "PreTrainedTokenizerFast"}
    tiny.edit_json(out / "tokenizer_config.json", drop=["padding_side"])
    assert tokenizer_difference(fitted, load_tokenizer(locate(out), tiny.config("qwen3"), False)) == "its padding side"


def test_a_list_of_extra_tokens_is_written_as_transformers_4_reads_it(tmp_path, out):
    folder = save(tmp_path / "source", pieces(), "TokenizersBackend", extra_special_tokens=["<|im_start|>"])
    _, loaded, settings = carry(folder, out, "qwen2")
    assert (settings["additional_special_tokens"], "extra_special_tokens" in settings) == (["<|im_start|>"], False)
    assert "<|im_start|>" in loaded.all_special_tokens


@pytest.mark.parametrize(("source_type", "target"), [("llama", "qwen3"), ("qwen2", "qwen3"), ("llama", "glm4_moe")])
def test_a_sentencepiece_model_alone(tmp_path, out, source_type, target):
    folder = save(tmp_path / "source", pieces(), "LlamaTokenizer", add_bos_token=True, legacy=False)
    (folder / "tokenizer.json").unlink()
    with (folder / "tokenizer.model").open("wb") as file:
        options = {"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
        SentencePieceTrainer.train(sentence_iterator=iter(tiny.TEXTS), model_writer=file, **options)
    fitted, loaded, _ = carry(folder, out, source_type, target)
    expected = SentencePieceProcessor(str(folder / "tokenizer.model")).encode(tiny.TEXTS[0], add_bos=True)
    assert fitted(tiny.TEXTS[0]).input_ids == loaded(tiny.TEXTS[0]).input_ids == expected


@pytest.mark.parametrize("backend", [pieces, lone_digits])
def test_empty_special_tokens_are_named_and_can_be_filled_in(tmp_path, out, backend):
    folder = save(tmp_path / "source", backend(), "LlamaTokenizer", **dict.fromkeys(NAMES, ""))
    with pytest.raises(qkconvert.InputError, match=r"empty bos_token.*tokenizer_config\.json"):
        carry(folder, out, "llama")
    tiny.edit_json(folder / "tokenizer_config.json", **NAMES)
    assert carry(folder, out, "llama")[1].bos_token_id == 1


def test_the_config_has_the_version_that_keeps_transformers_4_from_suspecting_mistrals_regex(converted_of):
    version = json.loads((converted_of() / "config.json").read_text())["transformers_version"]
    assert int(version.split(".")[0]) >= 5


def test_a_request_to_fix_mistrals_regex_outlives_the_model_type(tmp_path, out):
    tiny.needs("transformers", "5.6", "the request crashes the source's own tokenizer")
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "lC", *(f"zq{i}" for i in range(100_000))]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("l", "C")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    folder = save(tmp_path / "source", backend, "PreTrainedTokenizerFast", fix_mistral_regex=True)
    (folder / "config.json").write_text('{"model_type": "mistral", "transformers_version": "4.45.0"}')
    fitted, loaded, _ = carry(folder, out, "mistral")
    assert fitted.tokenize("lC") == loaded.tokenize("lC") == AutoTokenizer.from_pretrained(folder).tokenize("lC")
    assert loaded.tokenize("lC") == ["l", "C"]


def test_a_missing_tokenizer_names_the_flag(tmp_path):
    with pytest.raises(qkconvert.InputError, match="--tokenizer MODEL"):
        load_tokenizer(locate(tmp_path), tiny.config(), False)


def test_the_comparison_does_not_read_the_clock():
    one, other = (tiny.tokenizer(template="{{ strftime_now('%H:%M:%S.%f') }}" + tiny.TEMPLATE) for _ in range(2))
    assert tokenizer_difference(one, other) is None


def test_a_missing_package_is_not_taken_for_a_faulty_template(monkeypatch):
    def old_jinja(*arguments, **options):
        raise ImportError("jinja2 is too old")

    monkeypatch.setattr(PreTrainedTokenizerBase, "apply_chat_template", old_jinja)
    with pytest.raises(ImportError):
        tokenizer_difference(tiny.tokenizer(), tiny.tokenizer())


def test_a_tokenizer_with_its_own_code_keeps_it(tmp_path, out, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = save(tmp_path / "source", pieces(), "Own", auto_map={"AutoTokenizer": [None, "tokenization_own.Own"]})
    code = "from transformers import TokenizersBackend\nclass Own(TokenizersBackend):\n    padding_side = 'left'\n"
    (folder / "tokenization_own.py").write_text(code)
    out.mkdir()
    copy_tokenizer(locate(folder), load_tokenizer(locate(folder), tiny.config(), True), out, tiny.config("qwen3"), True)
    loaded = AutoTokenizer.from_pretrained(out, config=tiny.config("qwen3"), trust_remote_code=True)
    assert (type(loaded).__name__, loaded.padding_side, loaded(TEXTS).input_ids) == ("Own", "left", ids_of_file(folder))
