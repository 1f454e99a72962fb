"""What each runtime gets wrong with a converted model. docs/runtimes.md says how each row is known."""

from typing import Any

RUNTIMES = ("transformers", "vLLM", "SGLang", "llama.cpp", "mlx-lm")
_ONLY_READ = ("vLLM", "SGLang")


def runtime_problems(config: dict[str, Any], stores_output_bias: bool) -> dict[str, list[str]]:
    """For each runtime, what it gets wrong with this converted config. The list is empty if no fault is known."""
    problems: dict[str, list[str]] = {runtime: [] for runtime in RUNTIMES}

    def add(problem: str, *runtimes: str) -> None:
        for runtime in runtimes:
            problems[runtime].append(problem)

    if "auto_map" in config:
        add("has no class for this model", *RUNTIMES[1:])
        return problems
    if config["model_type"] in ("idefics3", "smolvlm"):
        add("builds a Llama whatever the config says, so it can't serve this model", "vLLM")
        add(f"is unchecked with this use of {config['architectures'][0]}", *RUNTIMES[2:])
        return problems
    if config["model_type"] not in ("qwen3", "qwen3_moe") or not config["architectures"][0].endswith("ForCausalLM"):
        add(f"is unchecked with this use of {config['architectures'][0]}", *RUNTIMES[1:])
        return problems
    if config.get("attention_bias"):
        add("fails to load attention biases", "mlx-lm")
    if stores_output_bias:
        add("silently drops o_proj.bias", "vLLM")
        add("fails to load o_proj.bias", "llama.cpp")
    if config["model_type"] == "qwen3_moe" and config.get("tie_word_embeddings"):
        add("silently mishandles tied embeddings beside experts", "SGLang")
    rope = (config.get("rope_parameters") or config.get("rope_scaling") or {}).get("rope_type", "default")
    if rope == "llama3":
        add("silently ignores llama3 RoPE scaling", "llama.cpp", *["mlx-lm"] * ("moe" in config["model_type"]))
    elif rope != "default":
        add(f"is unchecked with {rope} RoPE scaling", *RUNTIMES[1:])
    if config.get("use_sliding_window") and config["sliding_window"] < config["max_position_embeddings"]:
        add(f"silently ignores the sliding window of {config['sliding_window']:,} tokens", *RUNTIMES[2:])
        if len(set(config.get("layer_types") or ())) > 1 or config.get("max_window_layers"):
            add("silently ignores a sliding window that only some layers have", "vLLM")
    return problems


def verdict(runtime: str, problems: list[str]) -> str:
    if runtime in _ONLY_READ:
        return f"{'; '.join(problems) or 'should run it'} (from its source code; not run)"
    return "; ".join(problems) or "has run models of this kind correctly"


def silent_problems(problems: dict[str, list[str]]) -> list[str]:
    """As sentences. These give wrong results and no error, so a user must not have to ask."""
    return [
        f"Given the output, {runtime} {problem}."
        for runtime, found in problems.items()
        for problem in found
        if problem.startswith("silently")
    ]
