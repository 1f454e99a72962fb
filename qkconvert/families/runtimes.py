"""What each runtime gets wrong with a converted model. docs/reference/runtimes.md says how each row is known."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from .family import RawConfig
from .stops import gguf_stop, vllm_stop, without_stops

RUNTIMES = ("transformers", "vLLM", "SGLang", "llama.cpp", "Ollama", "mlx-lm")
_OTHERS = RUNTIMES[1:]
_GGUF = ("llama.cpp", "Ollama")
_SERVERS = ("vLLM", "SGLang")
_NEVER_RUN = ("SGLang",)  # its verdicts come from its source code
# llama.cpp reads these kinds of RoPE scaling for their sources, and ignores them in every class with QK-norm.
_LOST_IN_GGUF = ("llama3", "longrope")


class _Problem(NamedTuple):
    what: str  # completes a sentence that starts with the runtime's name
    runtimes: tuple[str, ...]


@dataclass(frozen=True)
class ExportFeatures:
    """What a runtime may trip over in the files that go with a config."""

    stores_output_bias: bool
    splits_like_qwen: bool  # into the pieces within which tokens merge


def runtime_problems(config: RawConfig, features: ExportFeatures) -> dict[str, list[str]]:
    """For each runtime, what it gets wrong with this converted config. The list is empty if no fault is known."""
    found = list(_of_class(config)) or [*_of_weights(config, features), *_of_window(config)]
    found += _of_rope(config) if "auto_map" not in config else ()
    stopped = {runtime: lost for runtimes, lost in _silent_losses(config, features).items() for runtime in runtimes}
    return {
        runtime: [f"refuses it, since it would lose {stopped[runtime]}"]
        if runtime in stopped
        else [problem.what for problem in found if runtime in problem.runtimes]
        for runtime in RUNTIMES
    }


def with_stops(config: RawConfig, features: ExportFeatures) -> RawConfig:
    """The config, with a key that stops each runtime which would be silently wrong where its source's is right."""
    config, losses = without_stops(config), _silent_losses(config, features)
    if _GGUF in losses:
        config |= gguf_stop(f"with QK-norm would lose {losses[_GGUF]} as GGUF")
    if _SERVERS in losses:
        config |= vllm_stop(f"with QK-norm this server would lose {losses[_SERVERS]}")
    return config


def _silent_losses(config: RawConfig, features: ExportFeatures) -> dict[tuple[str, ...], str]:
    """By the runtimes that one key stops. Ollama takes the file that llama.cpp exports."""
    losses: dict[tuple[str, ...], str] = {}
    if "auto_map" in config:  # none of them has the class
        return losses
    if (rope_type := _rope_type(config)) in _LOST_IN_GGUF:
        losses[_GGUF] = f"its {rope_type} RoPE scaling"
    elif not features.splits_like_qwen:
        losses[_GGUF] = "its tokenizer's rules in Ollama"
    if _only_some_slide(config.get("text_config") or config):
        losses[_SERVERS] = "a sliding window that only some layers have"
    elif features.stores_output_bias:
        losses[_SERVERS] = "its o_proj.bias"
    return losses


def _of_class(config: RawConfig) -> Iterator[_Problem]:
    class_name = config["architectures"][0]
    unchecked = f"is unchecked with this use of {class_name}"
    if "auto_map" in config:
        yield _Problem("has no class for this model", _OTHERS)
    elif config["model_type"] in ("idefics3", "smolvlm"):
        yield _Problem("builds a Llama whatever the config says, so it can't serve this model", ("vLLM",))
        yield _Problem(unchecked, _OTHERS[1:])
    elif class_name not in ("Qwen3ForCausalLM", "Qwen3MoeForCausalLM"):
        yield _Problem(unchecked, _OTHERS)


def _of_weights(config: RawConfig, features: ExportFeatures) -> Iterator[_Problem]:
    if config.get("attention_bias"):
        yield _Problem("fails to load attention biases", ("mlx-lm",))
    if features.stores_output_bias:
        yield _Problem("fails to load o_proj.bias", ("llama.cpp",))
    if features.stores_output_bias or _has_experts(config):
        yield _Problem("is unchecked with experts or an o_proj.bias", ("Ollama",))
    if _has_experts(config) and config.get("tie_word_embeddings"):
        yield _Problem("silently mishandles tied embeddings beside experts", ("SGLang",))


def _of_rope(config: RawConfig) -> Iterator[_Problem]:
    rope_type = _rope_type(config)
    if rope_type == "llama3" and _has_experts(config):
        yield _Problem("silently ignores llama3 RoPE scaling", ("mlx-lm",))
    if rope_type not in ("default", "llama3"):
        yield _Problem(f"is unchecked with {rope_type} RoPE scaling", _OTHERS)


def _of_window(config: RawConfig) -> Iterator[_Problem]:
    if _slides(config):  # as they do the source's
        ignores = f"silently ignores the sliding window of {config['sliding_window']:,} tokens"
        yield _Problem(ignores, (*_GGUF, "mlx-lm", "SGLang"))


def _rope_type(config: RawConfig) -> str:
    text = config.get("text_config") or config
    rope: dict[str, Any] = text.get("rope_parameters") or text.get("rope_scaling") or {}
    return str(rope.get("rope_type", "default"))


def _slides(config: RawConfig) -> bool:
    return bool(config.get("use_sliding_window") and config["sliding_window"] < config["max_position_embeddings"])


def _only_some_slide(config: RawConfig) -> bool:
    has_full_layers = len(set(config.get("layer_types") or ())) > 1 or config.get("max_window_layers")
    return _slides(config) and bool(has_full_layers)


def _has_experts(config: RawConfig) -> bool:
    return bool(config["model_type"] == "qwen3_moe")


def keeps_its_chat_format(source_type: str) -> bool:
    """Whether a server that goes by the converted architecture still picks the source's chat format."""
    return source_type.startswith("qwen")


def verdict(runtime: str, problems: list[str]) -> str:
    """One runtime's cell in the plan and the card."""
    if runtime in _NEVER_RUN:
        return f"{'; '.join(problems) or 'should run it'} (from its source code; not run)"
    return "; ".join(problems) or "has run models of this kind correctly"


def where_it_runs(problems: dict[str, list[str]]) -> str:
    """One line: the runtimes with no known fault, and then what is wrong in the others."""
    sound = [runtime for runtime, found in problems.items() if not found and runtime not in _NEVER_RUN]
    sentences = [f"It runs in {_listed(sound)}."]
    affected: dict[str, list[str]] = {}
    for runtime, found in problems.items():
        for problem in found:
            affected.setdefault(problem, []).append(runtime)
    for problem, runtimes in affected.items():
        subject = f"Each of {_listed(runtimes)}" if len(runtimes) > 1 else runtimes[0]
        sentences.append(f"{subject} {problem}.")
    if affected:
        sentences.append("After training, `qkconvert revert` makes it run wherever its source does.")
    return " ".join(sentences)


def _listed(names: list[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last
