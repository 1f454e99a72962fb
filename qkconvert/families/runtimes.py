"""What each runtime gets wrong with a converted model. docs/runtimes.md says how each row is known."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .family import RawConfig

RUNTIMES = ("transformers", "vLLM", "SGLang", "llama.cpp", "Ollama", "mlx-lm")
_OTHERS, _GGUF, _ONLY_READ = RUNTIMES[1:], ("llama.cpp", "Ollama"), ("vLLM", "SGLang")
_RELABEL = ", unless qkconvert's scripts/relabel_gguf.py has rewritten the GGUF file"

_Problem = tuple[str, tuple[str, ...]]  # what goes wrong, and in which runtimes


@dataclass(frozen=True)
class ExportFeatures:
    """Of the files that go with a config."""

    stores_output_bias: bool
    splits_like_qwen: bool  # into the pieces within which tokens merge
    is_sentencepiece: bool
    has_sentencepiece_file: bool
    marks_first_word: bool  # as if a space came before the text


def runtime_problems(config: RawConfig, features: ExportFeatures) -> dict[str, list[str]]:
    """For each runtime, what it gets wrong with this converted config. The list is empty if no fault is known."""
    found = list(_of_class(config)) or [
        *_of_weights(config, features),
        *_of_positions(config),
        *_of_text(config, features),
    ]
    return {runtime: [problem for problem, where in found if runtime in where] for runtime in RUNTIMES}


def _of_class(config: RawConfig) -> Iterator[_Problem]:
    unchecked = f"is unchecked with this use of {config['architectures'][0]}"
    if "auto_map" in config:
        yield "has no class for this model", _OTHERS
    elif config["model_type"] in ("idefics3", "smolvlm"):
        yield "builds a Llama whatever the config says, so it can't serve this model", ("vLLM",)
        yield unchecked, _OTHERS[1:]
    elif config["architectures"][0] not in ("Qwen3ForCausalLM", "Qwen3MoeForCausalLM"):
        yield unchecked, _OTHERS


def _of_weights(config: RawConfig, features: ExportFeatures) -> Iterator[_Problem]:
    if config.get("attention_bias"):
        yield "fails to load attention biases", ("mlx-lm",)
    if features.stores_output_bias:
        yield "silently drops o_proj.bias", ("vLLM",)
        yield "fails to load o_proj.bias", ("llama.cpp",)
    if features.stores_output_bias or _has_experts(config):
        yield "is unchecked with experts or an o_proj.bias", ("Ollama",)
    if _has_experts(config) and config.get("tie_word_embeddings"):
        yield "silently mishandles tied embeddings beside experts", ("SGLang",)


def _of_positions(config: RawConfig) -> Iterator[_Problem]:
    rope: dict[str, Any] = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind = rope.get("rope_type", "default")
    slides = config.get("use_sliding_window") and config["sliding_window"] < config["max_position_embeddings"]
    only_some = slides and (len(set(config.get("layer_types") or ())) > 1 or config.get("max_window_layers"))
    remedy = _RELABEL if kind in ("default", "llama3") and not (only_some or _has_experts(config)) else ""
    if kind == "llama3":
        yield f"silently ignores llama3 RoPE scaling{remedy}", ("llama.cpp",)
        yield "silently ignores llama3 RoPE scaling", ("Ollama", "mlx-lm") if _has_experts(config) else ("Ollama",)
    elif kind != "default":
        yield f"is unchecked with {kind} RoPE scaling", _OTHERS
    if slides:
        ignores = f"silently ignores the sliding window of {config['sliding_window']:,} tokens"
        yield ignores + remedy, ("llama.cpp",)
        yield ignores, ("SGLang", "Ollama", "mlx-lm")
    if only_some:
        yield "silently ignores a sliding window that only some layers have", ("vLLM",)


def _of_text(config: RawConfig, features: ExportFeatures) -> Iterator[_Problem]:
    if features.is_sentencepiece and _has_experts(config):
        yield "can't export a SentencePiece vocabulary beside experts", _GGUF
    elif features.is_sentencepiece and not features.has_sentencepiece_file:
        yield "can't export a SentencePiece vocabulary without its tokenizer.model", _GGUF
    elif not features.splits_like_qwen:
        yield "silently splits text as Qwen's tokenizer does, which this model's doesn't", ("Ollama",)
        if features.is_sentencepiece and not features.marks_first_word:
            flag = "--override-kv tokenizer.ggml.add_space_prefix=bool:false"
            yield f"silently puts a space before the text, unless it is given {flag}", ("llama.cpp",)


def _has_experts(config: RawConfig) -> bool:
    return bool(config["model_type"] == "qwen3_moe")


def keeps_its_chat_format(source_type: str) -> bool:
    """Whether a server that goes by the converted architecture still picks the source's chat format."""
    return source_type.startswith("qwen")


def verdict(runtime: str, problems: list[str]) -> str:
    if runtime in _ONLY_READ:
        return f"{'; '.join(problems) or 'should run it'} (from its source code; not run)"
    return "; ".join(problems) or "has run models of this kind correctly"


def silent_problems(problems: dict[str, list[str]]) -> list[str]:
    """A sentence for each. These give wrong results and no error, so a user must not have to ask."""
    silent = dict.fromkeys(one for found in problems.values() for one in found if one.startswith("silently"))
    return [
        f"Given the output, {_subject([name for name, found in problems.items() if problem in found])} {problem}."
        for problem in silent
    ]


def _subject(runtimes: list[str]) -> str:
    *others, last = runtimes
    return f"each of {', '.join(others)} and {last}" if others else last
