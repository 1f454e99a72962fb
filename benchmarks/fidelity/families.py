"""Convert proxy models for the families whose trained weights are too large to try, and judge each against itself.

    python -m benchmarks.fidelity.families TEXT [KIND...] [--device cpu]

A proxy model is SmolLM2-135M in another family's layout, with that family's own feature switched on.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import qkconvert
from benchmarks.fidelity import texts

DONOR = "HuggingFaceTB/SmolLM2-135M"
KEPT = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "rms_norm_eps"]
KEPT += ["num_key_value_heads", "head_dim", "max_position_embeddings", "rope_parameters", "tie_word_embeddings"]
KEPT += ["bos_token_id", "eos_token_id", "pad_token_id"]
EXPERTS, WINDOW = 4, 1024


def fuse(layer, donor):
    attention = donor.self_attn
    layer.self_attn.qkv_proj.weight.copy_(torch.cat([getattr(attention, f"{side}_proj").weight for side in "qkv"]))
    layer.mlp.gate_up_proj.weight.copy_(torch.cat([donor.mlp.gate_proj.weight, donor.mlp.up_proj.weight]))


def noisy_experts(layer, donor):
    experts, mlp = layer.mlp.experts, donor.mlp
    experts.gate_up_proj.copy_(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))
    experts.down_proj.copy_(mlp.down_proj.weight * (1 + 0.05 * torch.randn_like(experts.down_proj)))


def experts_and_a_shared_one(layer, donor):
    noisy_experts(layer, donor)
    layer.mlp.experts.down_proj /= 2  # the shared one gives the other half, as its gate is half open
    layer.mlp.shared_expert.load_state_dict(donor.mlp.state_dict())
    layer.mlp.shared_expert_gate.weight.zero_()


def key_offsets(layer, donor):
    """Like Qwen2.5's: huge, early, and in the pair that RoPE turns least."""
    attention = layer.self_attn
    attention.k_proj.bias.view(-1, attention.head_dim)[:, -1] = {0: 170, 1: 45}.get(attention.layer_idx, 0)


def mlp_biases(layer, donor):
    for projection in (layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj):
        projection.bias.normal_(std=0.02)


def undo_multipliers(layer, donor):
    layer.self_attn.q_proj.weight *= 8
    for projection in (layer.self_attn.o_proj, layer.mlp.down_proj):
        projection.weight /= 0.22


SCALED_QUERIES = {"rope_type": "default", "rope_theta": 1e5, "llama_4_scaling_beta": 0.1}
SCALED_QUERIES |= {"original_max_position_embeddings": 128}
QWEN_EXPERTS = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "norm_topk_prob": True}
QWEN_EXPERTS |= {"moe_intermediate_size": 1536, "shared_expert_intermediate_size": 1536}
KINDS = {  # the settings of each model type, and what is done to each layer
    "qwen2": ({}, key_offsets),
    "qwen2_moe": (QWEN_EXPERTS, experts_and_a_shared_one),
    "mixtral": ({"num_local_experts": EXPERTS}, noisy_experts),
    "phi3": ({"original_max_position_embeddings": 8192}, fuse),
    "llama": ({"mlp_bias": True}, mlp_biases),
    "granite": ({"attention_multiplier": 1 / 64, "residual_multiplier": 0.22}, undo_multipliers),
    "ministral3": ({"rope_parameters": SCALED_QUERIES}, None),
    "mistral": ({"sliding_window": WINDOW}, None),
}


@torch.no_grad()
def write_proxy_model(kind, out):
    (settings, edit), donor = KINDS[kind], AutoModelForCausalLM.from_pretrained(DONOR)
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **{key: getattr(donor.config, key) for key in KEPT} | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=donor.dtype)
    model.load_state_dict(donor.state_dict(), strict=False)
    for layer, given in zip(model.model.layers, donor.model.layers, strict=True) if edit else ():
        edit(layer, given)
    model.save_pretrained(out)
    AutoTokenizer.from_pretrained(DONOR).save_pretrained(out)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=", ".join(KINDS))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    for kind in options.kinds:
        with tempfile.TemporaryDirectory() as scratch:
            source, out = f"{scratch}/source", f"{scratch}/{kind}"
            write_proxy_model(kind, source)
            print(f"{kind}: self-check {qkconvert.convert(source, out, device=options.device).fidelity.kl:.4f}")
            windows, length = (1, 2 * WINDOW) if kind == "mistral" else (4, 512)
            texts.main(source, [out], [options.text], windows, length)


if __name__ == "__main__":
    main()
