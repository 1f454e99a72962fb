"""Write a source that has a feature which runtimes get wrong, or the shape of a published model.

    python -m benchmarks.runtimes.proxy_models KIND OUT
    python -m benchmarks.runtimes.proxy_models CONFIG.json OUT [--layers 1]

A config gives random weights in bf16, and a tokenizer of bytes. The kinds are:
llama3-rope      SmolLM2-135M with Llama 3.1's RoPE scaling
The others are small and random:
sentencepiece    a tokenizer like Llama 2's. Add -json for no tokenizer.model, -bare for no space before a text,
                 -experts for a Mixtral, or -window for a Mistral with a sliding window
byte-level       SmolLM2's tokenizer
"""

import argparse
from pathlib import Path

import torch
from sentencepiece import SentencePieceTrainer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer

from benchmarks.common import byte_tokenizer

DONOR = "HuggingFaceTB/SmolLM2-135M"
PROSE = Path(__file__).parents[2] / "qkconvert/data/samples/prose.txt"
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 1e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 8192}
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "initializer_range": 0.06}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 2048}
VARIANTS = {"experts": {"model_type": "mixtral"}, "window": {"model_type": "mistral", "sliding_window": 64}}


def sentencepiece(out, variant):
    options = {"model_type": "bpe", "vocab_size": 1024, "byte_fallback": True, "normalization_rule_name": "identity"}
    options |= {"remove_extra_whitespaces": False, "split_digits": True, "add_dummy_prefix": variant != "bare"}
    with (out / "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(input=PROSE, model_writer=file, minloglevel=2, **options)
    tokenizer = LlamaTokenizer.from_pretrained(out, add_bos_token=True, add_prefix_space=variant != "bare")
    if variant == "json":
        (out / "tokenizer.model").unlink()
    return tokenizer


def write_shape(config_path, out, layers):
    config = AutoConfig.from_pretrained(config_path)
    config.num_hidden_layers = layers
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layers]
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(out)
    byte_tokenizer().save_pretrained(out)


def write_kind(kind, out):
    Path(out).mkdir(parents=True)
    word, _, variant = kind.partition("-")
    tokenizer = sentencepiece(Path(out), variant) if word == "sentencepiece" else AutoTokenizer.from_pretrained(DONOR)
    tokenizer.save_pretrained(out)
    if kind == "llama3-rope":
        model = AutoModelForCausalLM.from_pretrained(DONOR, rope_parameters=LLAMA_3, max_position_embeddings=65536)
    else:
        torch.manual_seed(0)
        settings = {"model_type": "llama", "vocab_size": len(tokenizer)} | SIZES | VARIANTS.get(variant, {})
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    model.save_pretrained(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("kind")
    parser.add_argument("out")
    parser.add_argument("--layers", type=int, default=1)
    options = parser.parse_args()
    if options.kind.endswith(".json"):
        write_shape(options.kind, options.out, options.layers)
    else:
        write_kind(options.kind, options.out)
