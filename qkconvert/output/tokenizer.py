"""Carry a tokenizer over, although the model type that helps to choose its class changes."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import LlamaTokenizer, PreTrainedTokenizerBase, TokenizersBackend

from ..checkpoint.tokenizer import difference_for_users, tokenizer_files
from ..checkpoint.tokenizer_probes import PLAIN_TEXTS, probe_texts
from ..checkpoint.tokenizer_variants import NAMED_TOKENS, SETTINGS_FILE, TokenizerVariants, read_settings
from ..errors import InputError
from ..files import write_json
from ..location import Location
from ..progress import warn

_PLAIN_CLASS = "PreTrainedTokenizerFast"  # transformers 4 and 5 both know it, and it runs tokenizer.json as it is


def copy_tokenizer(
    location: Location,
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    config: Any,
    trust_remote_code: bool,
    is_reverted: bool = False,
) -> None:
    """Copy the files, and prove that a model with this config will get `tokenizer`'s ids from them.

    transformers 4 goes by the class that the files name, so that class stays unless it misleads transformers 5.
    """
    source = TokenizerVariants.of(tokenizer)
    _copy_files(location, folder, trust_remote_code)
    settings = _with_named_class(read_settings(folder), tokenizer)
    if settings != read_settings(folder):
        write_json(folder / SETTINGS_FILE, settings)
    copied = TokenizerVariants.as_users_load(folder, config, trust_remote_code)
    difference = difference_for_users(tokenizer, copied)
    is_misleading = difference or source.has_mistrals_wrong_regex or _misleads_other_versions(folder, tokenizer, copied)
    if is_misleading and isinstance(source.defined, TokenizersBackend) and not source.has_own_code:
        _write_plain(folder, settings, source)
        copied = TokenizerVariants.as_users_load(folder, config, trust_remote_code)
        difference = difference_for_users(tokenizer, copied)
    if difference and is_reverted:  # some model types, such as Qwen2's, overrule the class that the files name
        warn(
            f"As it does for the source, transformers 5 loads this tokenizer in a class that differs in {difference}. "
            "PreTrainedTokenizerFast.from_pretrained gives the one that the converted model had."
        )
        return
    if difference:
        raise InputError(
            f"Under the new model type, the tokenizer of {location.name} would differ in {difference}.",
            "Load it with AutoTokenizer, save it to a new folder with save_pretrained, and pass that to --tokenizer.",
        )
    for caution in _cautions(folder, source, copied):
        warn(caution)


def _misleads_other_versions(folder: Path, tokenizer: PreTrainedTokenizerBase, copied: TokenizerVariants) -> bool:
    """Whether the files name Llama's class for SentencePiece, which this transformers ignores and a later one obeys."""
    is_ignored = copied.named_class is LlamaTokenizer and type(copied.in_transformers_5) is TokenizersBackend
    if not (is_ignored and getattr(copied.in_transformers_5.backend_tokenizer.model, "byte_fallback", False)):
        return False
    return (
        difference_for_users(tokenizer, replace(copied, in_transformers_5=LlamaTokenizer.from_pretrained(folder)))
        is not None
    )


def _copy_files(location: Location, folder: Path, trust_remote_code: bool) -> None:
    for file in ("tokenizer.json", SETTINGS_FILE):
        (folder / file).unlink(missing_ok=True)  # a stopped run may have made one that the source lacks
    for file in tokenizer_files(location, trust_remote_code):
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(location.fetch(file), folder / file)


def _with_named_class(original: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """The settings, stating what the source's model type implied, in words that transformers 4 knows too."""
    source = TokenizerVariants.of(tokenizer)
    named = source.class_in_4 if tokenizer is source.defined else type(tokenizer).__name__
    is_named = str(original.get("tokenizer_class")).removesuffix("Fast") == named.removesuffix("Fast")
    settings = original | ({} if is_named else {"tokenizer_class": named})
    for name in NAMED_TOKENS:
        if name not in settings and (token := getattr(tokenizer, name)):
            settings[name] = str(token)
    if isinstance(settings.get("extra_special_tokens"), list):  # 4 takes only a mapping by this name
        extra = settings.pop("extra_special_tokens")
        settings["additional_special_tokens"] = extra or settings.get("additional_special_tokens", [])
    if source.has_own_code:
        return settings
    settings.pop("auto_map", None)  # that code is not copied
    if source.named_class is TokenizersBackend and named != _PLAIN_CLASS:  # a name that 4 doesn't know
        return _with_plain_class(settings, source)
    return settings


def _with_plain_class(settings: dict[str, Any], source: TokenizerVariants) -> dict[str, Any]:
    """The settings for the plain class. Left to itself, 4's returns token_type_ids, which `generate` rejects."""
    implied = {
        "model_input_names": list(source.in_transformers_5.model_input_names),
        "padding_side": source.padding_side_in_transformers_4,
    }
    return settings | implied | {"tokenizer_class": _PLAIN_CLASS}


def _write_plain(folder: Path, settings: dict[str, Any], source: TokenizerVariants) -> None:
    write_json(folder / SETTINGS_FILE, _with_plain_class(settings, source))
    file = folder / "tokenizer.json"
    texts = probe_texts(source.defined)
    if not file.exists() or _ids_of_file(file, texts) != source.defined(texts, verbose=False).input_ids:
        source.defined.backend_tokenizer.save(str(file))  # with the options that the plain class would ignore


def _cautions(folder: Path, source: TokenizerVariants, output: TokenizerVariants) -> Iterator[str]:
    """Warnings for where transformers 4 and 5 load the source differently, and the output has to take a side."""
    if (side := output.in_transformers_5.padding_side) != source.in_transformers_5.padding_side:
        yield f"The output's tokenizer pads on the {side}, as the source's does in transformers 4 but not in 5."
    if source.named_class is LlamaTokenizer and output.named_class is not LlamaTokenizer:
        settings = read_settings(folder)
        asked = [source.defined.bos_token_id] if settings.get("add_bos_token", True) else []
        asked += [source.defined.eos_token_id] if settings.get("add_eos_token") else []
        if source.defined("").input_ids != asked:
            yield (
                "transformers 4 obeys add_bos_token and add_eos_token for the source, and its tokenizer.json "
                "disagrees with them. The output follows tokenizer.json."
            )
    if not (folder / "tokenizer.json").exists():
        return
    if source.has_mistrals_wrong_regex:
        yield "The source's tokenizer has Mistral's wrong regex. The output's gives the ids of fix_mistral_regex=True."
        return
    before, after = (_ids_of(variants.in_transformers_5) for variants in (source, output))
    if before != after and after == _ids_of_file(folder / "tokenizer.json"):
        yield (
            f"In transformers 5 the source's {type(source.in_transformers_5).__name__} gives other ids for "
            "some text than its "
            "tokenizer.json. The output follows tokenizer.json."
        )


def _ids_of(tokenizer: PreTrainedTokenizerBase) -> list[list[int]] | None:
    try:
        return tokenizer(list(PLAIN_TEXTS)).input_ids
    except Exception:  # a class that doesn't suit the vocabulary, for which the library raises a bare Exception
        return None


def _ids_of_file(path: Path, texts: Sequence[str] = PLAIN_TEXTS) -> list[list[int]]:
    file = Tokenizer.from_file(str(path))
    file.no_padding()
    file.no_truncation()
    return [encoding.ids for encoding in file.encode_batch(list(texts))]
