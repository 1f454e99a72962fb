"""The KL that per-tensor int8 adds to each model, when applied to q and k alone and to every layer's matrices.

python -m benchmarks.fidelity.int8 TEXT SOURCE CONVERTED...
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qkconvert.modeling  # noqa: F401 - registers the styles
from benchmarks import common

WINDOWS, LENGTH = 2, 512


def round_to_int8(model, endings):
    for name, weight in model.named_parameters():
        if name.endswith(endings):
            step = weight.abs().max() / 127
            weight.copy_((weight / step).round() * step)


@torch.no_grad()
def main(path, *models):
    ids = torch.tensor(AutoTokenizer.from_pretrained(models[0])(Path(path).read_text("utf-8"), verbose=False).input_ids)
    windows = torch.stack([part[:LENGTH] for part in ids.chunk(WINDOWS)])
    for name in models:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        exact = model(windows).logits
        for label, endings in (("q and k", ("q_proj.weight", "k_proj.weight")), ("all", ("_proj.weight",))):
            round_to_int8(model, endings)
            kl = common.kl(exact, model(windows).logits).mean()
            print(f"{name}, {label}: {kl:.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 3 else sys.exit(__doc__)
