"""The cost of each style of norm: one decoder layer of Llama 3 8B, forward and backward, as a ratio to the source.

python -m benchmarks.cost.styles [--tokens 256] [--rounds 8] [--device cpu]
"""

import argparse
import statistics
import time

import torch
from transformers import AutoConfig, AutoModel

import qkconvert.modeling  # noqa: F401 - registers the styles

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
SIZES |= {"head_dim": 128, "num_hidden_layers": 1, "vocab_size": 16, "use_cache": False}


def build(device):
    kinds = {"source": ("llama", {}), "qwen3": ("qwen3", {})}
    kinds |= {style: ("qknorm", {"qk_norm_style": style}) for style in ("per-head", "cosine", "full-width")}
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    models = {}
    for name, (kind, extra) in kinds.items():
        with torch.device(device):
            models[name] = AutoModel.from_config(AutoConfig.for_model(kind, **SIZES, **extra), dtype=dtype)
        # All share the source's weights, so that where those lie in memory can't favour one.
        models[name].load_state_dict(models["source"].state_dict(), strict=False, assign=True)
    return models


def seconds(model, ids):
    started = time.perf_counter()
    model(ids).last_hidden_state.sum().backward()
    model.embed_tokens.weight.grad[0, 0].item()  # waits for a GPU to finish
    elapsed = time.perf_counter() - started
    model.zero_grad()
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    models, ids = build(options.device), torch.randint(16, (1, options.tokens), device=options.device)
    seconds(models["source"], ids)  # warms up
    rounds = [{name: seconds(model, ids) for name, model in models.items()} for _ in range(options.rounds)]
    for name in models:  # noise only ever adds time, so the best round is the fairest
        best, median = (
            [pick(times[n] for times in rounds) for n in (name, "source")] for pick in (min, statistics.median)
        )
        print(f"{name}: best {best[0] / best[1]:.3f}, median {median[0] / median[1]:.3f}")


if __name__ == "__main__":
    main()
