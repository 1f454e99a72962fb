"""The output's tokenizer does what the source's does."""

import shutil

import pytest
import tiny
from transformers import AutoTokenizer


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
    assert (before(text), before.padding_side) == (after(text), after.padding_side)
    assert before.apply_chat_template(chat) == after.apply_chat_template(chat)
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
