"""Short names for the makers' own repositories."""


def _series(alias: str, repo: str, sizes: str, chat: str = "-Instruct") -> dict[str, str]:
    """Each size as a base model and, with `-instruct`, as its chat model."""
    names = {}
    for size in sizes.split():
        names[alias.format(size.lower())] = repo.format(size, "")
        names[alias.format(size.lower()) + "-instruct"] = repo.format(size, chat)
    return names


ALIASES = {
    **_series("llama-2-{}", "meta-llama/Llama-2-{}{}-hf", "7b 13b 70b", chat="-chat"),
    **{f"llama-2-{size}-chat": f"meta-llama/Llama-2-{size}-chat-hf" for size in ("7b", "13b", "70b")},
    **_series("llama-3-{}", "meta-llama/Meta-Llama-3-{}{}", "8B 70B"),
    **_series("llama-3.1-{}", "meta-llama/Llama-3.1-{}{}", "8B 70B 405B"),
    **_series("llama-3.2-{}", "meta-llama/Llama-3.2-{}{}", "1B 3B"),
    "llama-3.3-70b": "meta-llama/Llama-3.3-70B-Instruct",  # published only as a chat model
    "llama-3.3-70b-instruct": "meta-llama/Llama-3.3-70B-Instruct",
    **_series("qwen2-{}", "Qwen/Qwen2-{}{}", "0.5B 1.5B 7B 72B"),
    **_series("qwen2.5-{}", "Qwen/Qwen2.5-{}{}", "0.5B 1.5B 3B 7B 14B 32B 72B"),
    **_series("mistral-{}", "mistralai/Mistral-{}{}-v0.3", "7B"),
    **_series("mistral-{}-v0.1", "mistralai/Mistral-{}{}-v0.1", "7B"),
    **_series("mistral-{}-v0.3", "mistralai/Mistral-{}{}-v0.3", "7B"),
    "mistral-nemo": "mistralai/Mistral-Nemo-Base-2407",
    "mistral-nemo-instruct": "mistralai/Mistral-Nemo-Instruct-2407",
    "ministral-8b": "mistralai/Ministral-8B-Instruct-2410",  # published only as a chat model
    "ministral-8b-instruct": "mistralai/Ministral-8B-Instruct-2410",
    **_series("mixtral-{}", "mistralai/Mixtral-{}{}-v0.1", "8x7B 8x22B"),
    "qwen1.5-moe-a2.7b": "Qwen/Qwen1.5-MoE-A2.7B",
    "qwen1.5-moe-a2.7b-instruct": "Qwen/Qwen1.5-MoE-A2.7B-Chat",
    **_series("qwen2-{}", "Qwen/Qwen2-{}{}", "57B-A14B"),
    **{f"granite-3.3-{size}": f"ibm-granite/granite-3.3-{size}-base" for size in ("2b", "8b")},
    **{f"granite-3.3-{size}-instruct": f"ibm-granite/granite-3.3-{size}-instruct" for size in ("2b", "8b")},
    **{f"phi-3-{size}": f"microsoft/Phi-3-{size}-4k-instruct" for size in ("mini", "medium")},
    **{f"phi-{size}-mini": f"microsoft/Phi-{size}-mini-instruct" for size in ("3.5", "4")},
    "phi-4": "microsoft/phi-4",
    "smollm3-3b": "HuggingFaceTB/SmolLM3-3B-Base",
    "smollm3-3b-instruct": "HuggingFaceTB/SmolLM3-3B",
    **_series("smollm2-{}", "HuggingFaceTB/SmolLM2-{}{}", "135M 360M 1.7B"),
    **{f"ministral-3-{size}b": f"mistralai/Ministral-3-{size}B-Base-2512" for size in (3, 8, 14)},
    # Under its plain name, the chat model is quantized.
    **{f"ministral-3-{size}b-instruct": f"mistralai/Ministral-3-{size}B-Instruct-2512-BF16" for size in (3, 8, 14)},
    "mistral-small-3.1": "mistralai/Mistral-Small-3.1-24B-Base-2503",
    "mistral-small-3.1-instruct": "mistralai/Mistral-Small-3.1-24B-Instruct-2503",
    **{f"llava-1.5-{size}": f"llava-hf/llava-1.5-{size}-hf" for size in ("7b", "13b")},
    "llava-1.6-mistral-7b": "llava-hf/llava-v1.6-mistral-7b-hf",
    **{f"llava-onevision-{size}": f"llava-hf/llava-onevision-qwen2-{size}-ov-hf" for size in ("0.5b", "7b")},
    "idefics3-8b": "HuggingFaceM4/Idefics3-8B-Llama3",
    **{f"smolvlm-{size}m": f"HuggingFaceTB/SmolVLM-{size}M-Base" for size in (256, 500)},
    **{f"smolvlm-{size}m-instruct": f"HuggingFaceTB/SmolVLM-{size}M-Instruct" for size in (256, 500)},
    "smolvlm2-2.2b-instruct": "HuggingFaceTB/SmolVLM2-2.2B-Instruct",
    **_series("qwen2-vl-{}", "Qwen/Qwen2-VL-{}{}", "2B 7B 72B"),
    **{f"qwen2.5-vl-{size}b-instruct": f"Qwen/Qwen2.5-VL-{size}B-Instruct" for size in (3, 7, 32, 72)},
}
