"""Tiny checkpoints, and answers worked out with transformers alone."""

import copy
import json
from importlib import metadata
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import qkconvert
from qkconvert import compat
from qkconvert.families.architecture import Architecture

SUPPORT = Path(__file__).parent
ROOT, STORED, TRAINED = SUPPORT.parents[1], SUPPORT.parent / "stored", SUPPORT / "trained"
FAMILIES = {
    "llama": {},
    "qwen2": {"sliding_window": 8, "use_sliding_window": False},
    "mistral": {"sliding_window": 24},
    "ministral": {"sliding_window": 24, "layer_types": ["full_attention", "sliding_attention"]},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1.5] * 6, "long_factor": [3.0] * 6}
PHI = {"model_type": "phi3", "hidden_size": 64, "initializer_range": 0.1}
# These have their tensors rearranged, or become another class than Qwen3.
RELATIVES = {
    "granite": {
        "embedding_multiplier": 2.0,
        "residual_multiplier": 1.5,
        "attention_multiplier": 0.2,
        "logits_scaling": 0.4,
    },
    "llama-mlp-bias": {"model_type": "llama", "mlp_bias": True},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 24, "mlp_only_layers": [1]},
    "phi3": PHI | {"sliding_window": 24},
    "phi4-mini": PHI
    | {"partial_rotary_factor": 0.75, "rope_parameters": LONGROPE, "original_max_position_embeddings": 64},
    "smollm3": {"no_rope_layers": [1, 0], "tie_word_embeddings": False},
}
SCALED_ROPE = {"rope_type": "default", "rope_theta": 500.0, "llama_4_scaling_beta": 0.4}
# No stock class is exact for this.
MINISTRAL3 = {"ministral3": {"rope_parameters": SCALED_ROPE | {"original_max_position_embeddings": 16}}}
ALL_FAMILIES = FAMILIES | RELATIVES | MINISTRAL3
STYLES = ("qwen3", "per-head", "cosine", "full-width")
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
TOKENS = 1024
KERNELS = {"experts_implementation": compat.experts_kernel_on(torch.device("cpu"))}


def needs(package, version, reason):
    """Skip a test whose premise an older library lacks."""
    if Version(metadata.version(package)) < Version(version):
        pytest.skip(f"before {package} {version}, {reason}")


def tokenizer(adds_bos=True, template=TEMPLATE):
    vocabulary = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


TEXTS = (
    "The ferry left before dawn, and by noon the islands had sunk behind a bank of low, grey cloud to the west.",
    "def total(prices):\n    # Add the tax last, so that it is rounded once.\n    return round(sum(prices) * 1.2, 2)",
)
IDS = torch.tensor([ids[:96] for ids in tokenizer()(list(TEXTS)).input_ids])


def config(family="llama", **overrides):
    if family == "llama-mlp-bias" and "hy_v3" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks HYV3")
    sizes = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    sizes |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None, "initializer_range": 0.15}
    return AutoConfig.for_model(
        **copy.deepcopy({"model_type": family} | sizes | ALL_FAMILIES.get(family, {}) | overrides)
    )


def architecture(family="llama", **overrides):
    return Architecture(config(family, **overrides))


def model(family="llama", dtype=torch.float32, auto=AutoModelForCausalLM, **overrides):
    torch.manual_seed(0)
    return as_if_trained(auto.from_config(config(family, **overrides), **KERNELS).eval()).to(dtype)


@torch.no_grad()
def as_if_trained(built):
    """Random, but with two traits of trained models: a steady hidden unit, and keys whose lengths differ."""
    embedding = built.get_input_embeddings().weight
    embedding *= torch.where(torch.rand(len(embedding), 1) < 0.3, 1, 8) / embedding.norm(dim=1, keepdim=True)
    embedding[:, 0] = 200
    for name, parameter in built.named_parameters():
        if name.endswith(".bias"):
            parameter.normal_(std=0.1)
        elif name.endswith("norm.weight"):
            parameter.uniform_(15, 20)[0] = 0.2
        elif name.endswith(("o_proj.weight", "down_proj.weight", "down_proj")):
            parameter.mul_(3 if "o_proj" in name else 1)[..., 0, :] = 0
        elif name.endswith(("q_proj.weight", "k_proj.weight")):
            parameter *= 2
            parameter.view(-1, 2, built.config.head_dim // 2, parameter.shape[1])[:, :, :2] *= 0.03
        elif name.endswith("qkv_proj.weight"):
            parameter[:96].view(-1, 16, parameter.shape[1])[:, [0, 6, 8, 14]] *= 0.03
    return built


def save(folder, family="llama", shard="1GB", **overrides):
    model(family, **overrides).save_pretrained(folder, max_shard_size=shard)
    tokenizer().save_pretrained(folder)
    return folder


def convert(source, out, **options):
    return qkconvert.convert(source, out, **{"tokens": TOKENS} | options)


def load(folder, auto=AutoModelForCausalLM, **options):
    options = {"dtype": torch.float32, "trust_remote_code": False} | KERNELS | options
    loaded, info = auto.from_pretrained(folder, output_loading_info=True, **options)
    assert not info["unexpected_keys"]
    assert not [key for key in info["missing_keys"] if not key.endswith("o_proj.bias")]
    for parameter in loaded.parameters():  # some CPUs round otherwise where a file leaves a matrix unaligned
        parameter.data = parameter.data.clone()
    return loaded


@torch.no_grad()
def logits(built, ids=IDS):
    return built(ids, use_cache=False).logits


def kl(one, other, ids=IDS):
    a, b = (logits(built, ids).double().log_softmax(-1) for built in (one, other))
    return (a.exp() * (a - b)).sum(-1).mean().item()


def without_norms(built):
    for layer in built.get_decoder().layers:
        layer.self_attn.q_norm = layer.self_attn.k_norm = torch.nn.Identity()
    return built


def assert_same_but_for_norms(source, out):
    """For a conversion that leaves q and k alone."""
    converted = without_norms(load(out))
    assert type(converted) in (transformers.Qwen3ForCausalLM, transformers.Qwen3MoeForCausalLM)
    assert torch.equal(logits(converted), logits(source if isinstance(source, torch.nn.Module) else load(source)))


def tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


def edit_tensors(folder, edit):
    """`edit` changes each file's tensors in place."""
    for file in folder.glob("*.safetensors"):
        stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
        edit(stored)
        save_file(stored, file)
