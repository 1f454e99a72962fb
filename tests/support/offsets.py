"""A Qwen2 with large key offsets, and its KL over long distances."""

import tiny
import torch

SIZES = {"head_dim": 32, "initializer_range": 0.125}
SLOWEST = slice(15, None, 16)  # both channels of each head's last RoPE pair


def with_offsets(folder, theta, context):
    rope = {"rope_type": "default", "rope_theta": theta}
    model = tiny.model("qwen2", rope_parameters=rope, max_position_embeddings=context, **SIZES)
    with torch.no_grad():
        for layer in model.model.layers:
            for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
                projection.weight.view(-1, 16, 32)[:, 9:] *= 0.1  # as in a wide head, some slow pair is cheap
        attention = model.model.layers[0].self_attn
        attention.k_proj.weight[SLOWEST] *= 0.02
        attention.k_proj.bias[SLOWEST], attention.q_proj.bias[SLOWEST] = 170, 45
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def kl_over(context, source, out):
    """With the tokens evenly far apart, unlike the self-check's."""
    positions = torch.linspace(0, context - 1, tiny.IDS.shape[1]).long().expand_as(tiny.IDS)
    inputs = {"position_ids": positions, "attention_mask": torch.ones_like(tiny.IDS)}
    a, b = (tiny.load(folder)(tiny.IDS, **inputs).logits.log_softmax(-1) for folder in (source, out))
    return (a.exp() * (a - b)).sum(-1).mean().item()
