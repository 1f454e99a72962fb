"""One key head, before and after conversion: the table and the image in docs/method.md.

python -m benchmarks.fidelity.worked_head SOURCE CONVERTED IMAGE.png
"""

import sys

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

LAYER, HEAD = 15, 0
TEXT = "The lighthouse keeper counted the ships each night, and wrote their names in a small green book."


@torch.no_grad()
def keys_of(name, ids):
    """Before any norm, as [tokens, channels], and the attention module."""
    model, found = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), []
    attention = model.model.layers[LAYER].self_attn
    with attention.k_proj.register_forward_hook(lambda _, __, output: found.append(output[0])):
        model(torch.tensor([ids]))
    return found[0].unflatten(1, (-1, attention.head_dim))[:, HEAD], attention


@torch.no_grad()
def main(source, converted, plot):
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = tokenizer(TEXT).input_ids
    words = [tokenizer.decode(i).strip() for i in ids]
    old, (new, attention) = keys_of(source, ids)[0].square().sum(1), keys_of(converted, ids)
    gains = attention.k_norm.weight
    total, ballast = new.square().sum(1), new[:, gains.argmin()].square()
    plain, filled = (old.mean() / old).sqrt(), gains.max() / new.square().mean(1).sqrt()
    for row in zip(words, old, plain, total - ballast, ballast, total, filled, strict=True):
        print("| {} | {:.0f} | {:.2f} | {:.0f} | {:.0f} | {:.0f} | {:.2f} |".format(*row))

    figure = Figure(figsize=(9, 2.9), layout="constrained")
    left, right = figure.subplots(1, 2)
    places = range(len(ids))
    left.bar(places, old)
    right.bar(places, total - ballast, label="the other channels")
    right.bar(places, ballast, bottom=total - ballast, color="0.8", label="ballast")
    for axes, title in ((left, "source"), (right, "converted, before its norm")):
        axes.set_title(title)
        axes.set_xticks(places, words, rotation=90, fontsize="small")
    left.set_ylabel("squared length of the key")
    right.set_ylim(top=1.22 * total.max().item())  # room for the legend
    right.legend(loc="upper center", ncols=2, fontsize="small", frameon=False)
    figure.savefig(plot, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
