"""The same tokenizer files can give different ids, depending on who reads them.

transformers 4 takes the class that the files name, which runs tokenizer.json. transformers 5 also goes by the model's
type, and most of its classes keep only the file's vocabulary and put their own rules around it.
"""

import inspect
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, pre_tokenizers
from transformers import AutoTokenizer, GPT2Tokenizer, PreTrainedTokenizerBase, Qwen2Tokenizer, TokenizersBackend
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from ..families.loading import has_llama_tokenizer_in_4
from ..files import read_json
from .tokenizer_probes import first_difference, probe_texts

SETTINGS_FILE = "tokenizer_config.json"
NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
_OPTIONS_THAT_CHANGE_IDS = ("add_prefix_space", "legacy")
_BYTE_LEVEL_CLASSES = (GPT2Tokenizer, Qwen2Tokenizer)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BEFORE_A_WORD = r"[^\r\n\p{L}\p{N}]?"
_TEKKEN = "|".join(  # the pattern in Mistral's tekken.json
    [
        f"{_BEFORE_A_WORD}{_UPPER}*{_LOWER}+",
        f"{_BEFORE_A_WORD}{_UPPER}+{_LOWER}*",
        *(r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    ]
)


@dataclass(frozen=True)
class TokenizerVariants:
    defined: PreTrainedTokenizerBase  # runs any tokenizer.json as it is, unless an option in the settings changes it
    in_transformers_5: PreTrainedTokenizerBase  # what AutoTokenizer gives
    class_in_4: str

    @classmethod
    def load(cls, folder: Path, config: Any, trust_remote_code: bool) -> "TokenizerVariants":
        variants = cls.as_users_load(folder, config, trust_remote_code)
        if variants.has_own_code:
            return variants
        from_file = replace(variants, defined=variants._define(folder))
        return variants if from_file._differ_by_an_option(folder) else from_file

    @classmethod
    def as_users_load(cls, folder: Path, config: Any, trust_remote_code: bool) -> "TokenizerVariants":
        """The variants, taking transformers 5's word for what the files define. That is quicker than `load`."""
        in_transformers_5 = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust_remote_code, mistral_format=False
        )
        named = read_settings(folder).get("tokenizer_class") or getattr(config, "tokenizer_class", None)
        usual = "LlamaTokenizer" if has_llama_tokenizer_in_4(config) else type(in_transformers_5).__name__
        return cls(in_transformers_5, in_transformers_5, named or usual)

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> "TokenizerVariants":
        return getattr(tokenizer, "variants", None) or cls(tokenizer, tokenizer, type(tokenizer).__name__)

    def chosen(self) -> PreTrainedTokenizerBase:
        """The tokenizer to fit with: the file's, unless transformers 5's is as sound, since users run that one."""
        tokenizer = self.in_transformers_5 if self._only_cuts_differ() else self.defined
        tokenizer.variants = self
        return tokenizer

    @property
    def named_class(self) -> Any:
        """transformers 5's namesake of the class in 4, which has the same defaults."""
        return tokenizer_class_from_name(self.class_in_4) or TokenizersBackend

    @property
    def padding_side_in_transformers_4(self) -> str:
        return str(self.in_transformers_5.init_kwargs.get("padding_side", self.named_class.padding_side))

    @property
    def has_mistrals_wrong_regex(self) -> bool:
        return has_wrong_regex(getattr(self.in_transformers_5, "backend_tokenizer", None))

    @property
    def has_own_code(self) -> bool:
        return type(self.in_transformers_5).__module__.startswith("transformers_modules")

    def _define(self, folder: Path) -> PreTrainedTokenizerBase:
        if (folder / "tokenizer.json").exists():
            tokens = self._named_tokens(Tokenizer.from_file(str(folder / "tokenizer.json")))
            fix_regex = bool(read_settings(folder).get("fix_mistral_regex"))
            defined = TokenizersBackend.from_pretrained(folder, fix_mistral_regex=fix_regex, **tokens)
            if self.has_mistrals_wrong_regex:
                mend_regex(defined.backend_tokenizer)
            return defined
        if self.named_class in (type(self.in_transformers_5), TokenizersBackend):
            return self.in_transformers_5
        named: PreTrainedTokenizerBase = self.named_class.from_pretrained(folder)  # the model's type overruled it
        return named

    def _named_tokens(self, file: Tokenizer) -> dict[str, str]:
        """BOS and the like, even from a class's defaults. A class that the files don't ask for may invent none."""
        defaults = inspect.signature(self.named_class.__init__).parameters
        tokens = {}
        for name in NAMED_TOKENS:
            default = (
                defaults[name].default if name in defaults and name not in self.in_transformers_5.init_kwargs else None
            )
            token = getattr(self.in_transformers_5, name) or default
            if token and (type(self.in_transformers_5) is self.named_class or file.token_to_id(str(token)) is not None):
                tokens[name] = str(token)
        return tokens

    def _differ_by_an_option(self, folder: Path) -> bool:
        """Whether transformers 5 departs from tokenizer.json only because the settings tell it to."""
        settings = read_settings(folder)
        options = [option for option in _OPTIONS_THAT_CHANGE_IDS if isinstance(settings.get(option), bool)]
        if not options or type(self.in_transformers_5) is TokenizersBackend or self._agree():
            return False
        flipped = (
            type(self.in_transformers_5).from_pretrained(folder, **{option: not settings[option]}) for option in options
        )
        return any(replace(self, in_transformers_5=tokenizer)._agree() for tokenizer in flipped)

    def _agree(self) -> bool:
        return first_difference(self.defined, self.in_transformers_5, ids_only=True) is None or self._only_cuts_differ()

    def _only_cuts_differ(self) -> bool:
        """Whether the files ask for a byte-level class that spells the same bytes with the same vocabulary."""
        if {self.named_class, type(self.in_transformers_5)} - {*_BYTE_LEVEL_CLASSES} or self.has_mistrals_wrong_regex:
            return False
        texts = [unicodedata.normalize("NFC", text) for text in probe_texts(self.defined)]  # as Qwen's class does
        one, other = (
            (tokenizer.get_vocab(), ["".join(e.tokens) for e in tokenizer(texts, verbose=False).encodings])
            for tokenizer in (self.defined, self.in_transformers_5)
        )
        return one == other


def read_settings(folder: Path) -> dict[str, Any]:
    return read_json(folder / SETTINGS_FILE) if (folder / SETTINGS_FILE).exists() else {}


def has_wrong_regex(backend: Any) -> bool:
    """transformers suspects any large tokenizer of a Mistral. Wrong is one that joins digits and has no such token."""
    if getattr(backend, "fix_mistral_regex", None) is not False:
        return False
    return len(backend.pre_tokenizer.pre_tokenize_str("10")) == 1 and backend.token_to_id("10") is None


def mend_regex(backend: Any) -> None:
    split = pre_tokenizers.Split(Regex(_TEKKEN), "isolated")
    if isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence):
        backend.pre_tokenizer[0] = split
    else:
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, backend.pre_tokenizer])
