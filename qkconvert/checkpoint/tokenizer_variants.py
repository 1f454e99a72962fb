"""The same tokenizer files can give different ids, depending on who reads them.

transformers 4 takes the class that the files name, which runs tokenizer.json. transformers 5 also goes by the model's
type, and most of its classes keep only the file's vocabulary and put their own rules around it.
"""

import inspect
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, GPT2Tokenizer, PreTrainedTokenizerBase, Qwen2Tokenizer, TokenizersBackend
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from ..families.loading import has_llama_tokenizer_in_4
from ..files import read_json
from .tokenizer_probes import probe_texts

SETTINGS_FILE = "tokenizer_config.json"
NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
_BYTE_LEVEL_CLASSES = (GPT2Tokenizer, Qwen2Tokenizer)


@dataclass(frozen=True)
class TokenizerVariants:
    defined: PreTrainedTokenizerBase  # runs tokenizer.json as it is, if there is one
    in_5: PreTrainedTokenizerBase  # what AutoTokenizer gives
    class_in_4: str

    @classmethod
    def load(cls, folder: Path, config: Any, trust_remote_code: bool) -> "TokenizerVariants":
        readings = cls.as_users_load(folder, config, trust_remote_code)
        return readings if readings.has_own_code else replace(readings, defined=readings._define(folder))

    @classmethod
    def as_users_load(cls, folder: Path, config: Any, trust_remote_code: bool) -> "TokenizerVariants":
        """Quicker, because it takes transformers 5's word for what the files define."""
        in_5 = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust_remote_code, mistral_format=False
        )
        named = read_settings(folder).get("tokenizer_class") or getattr(config, "tokenizer_class", None)
        usual = "LlamaTokenizer" if has_llama_tokenizer_in_4(config) else type(in_5).__name__
        return cls(in_5, in_5, named or usual)

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> "TokenizerVariants":
        return getattr(tokenizer, "readings", None) or cls(tokenizer, tokenizer, type(tokenizer).__name__)

    def chosen(self) -> PreTrainedTokenizerBase:
        """The file's reading, unless transformers 5's is as sound: that is the one the model's users run."""
        tokenizer = self.in_5 if self._only_cuts_differ() else self.defined
        tokenizer.readings = self
        return tokenizer

    @property
    def named_class(self) -> Any:
        """transformers 5's namesake of the class in 4, which has the same defaults."""
        return tokenizer_class_from_name(self.class_in_4) or TokenizersBackend

    @property
    def padding_side_in_4(self) -> str:
        return str(self.in_5.init_kwargs.get("padding_side", self.named_class.padding_side))

    @property
    def has_own_code(self) -> bool:
        return type(self.in_5).__module__.startswith("transformers_modules")

    def _define(self, folder: Path) -> PreTrainedTokenizerBase:
        if (folder / "tokenizer.json").exists():
            tokens = self._named_tokens(Tokenizer.from_file(str(folder / "tokenizer.json")))
            return TokenizersBackend.from_pretrained(folder, fix_mistral_regex=False, **tokens)
        if type(self.in_5) is TokenizersBackend or self.named_class in (type(self.in_5), TokenizersBackend):
            return self.in_5
        named: PreTrainedTokenizerBase = self.named_class.from_pretrained(folder)  # the model's type overruled it
        return named

    def _named_tokens(self, file: Tokenizer) -> dict[str, str]:
        """Includes those that only a class's defaults name. A class that the files don't ask for may invent none."""
        defaults = inspect.signature(self.named_class.__init__).parameters
        tokens = {}
        for name in NAMED_TOKENS:
            default = defaults[name].default if name in defaults and name not in self.in_5.init_kwargs else None
            token = getattr(self.in_5, name) or default
            if token and (type(self.in_5) is self.named_class or file.token_to_id(str(token)) is not None):
                tokens[name] = str(token)
        return tokens

    def _only_cuts_differ(self) -> bool:
        """The files ask for a byte-level class, and it spells the same bytes with the same vocabulary."""
        if self.named_class not in _BYTE_LEVEL_CLASSES or type(self.in_5) not in _BYTE_LEVEL_CLASSES:
            return False
        texts = [unicodedata.normalize("NFC", text) for text in probe_texts(self.defined)]  # as Qwen's class does
        one, other = (
            (tokenizer.get_vocab(), ["".join(e.tokens) for e in tokenizer(texts, verbose=False).encodings])
            for tokenizer in (self.defined, self.in_5)
        )
        return one == other


def read_settings(folder: Path) -> dict[str, Any]:
    return read_json(folder / SETTINGS_FILE) if (folder / SETTINGS_FILE).exists() else {}
