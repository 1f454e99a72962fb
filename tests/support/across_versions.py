"""What one environment writes for another, and how that one reads it: `across_versions.py write|read DIR`."""

import json
import sys
from pathlib import Path

import resuming
import tiny
import tiny_vision_language
import torch
import transformers

import qkconvert

# A stock class, and each file of our own classes.
MODELS = [("llama", "qwen3"), ("mixtral", "per-head"), *((f, "qwen3") for f in ("granite", "qwen2_moe", "ministral3"))]
WITH_IMAGES = ["qwen2_vl", "qwen2_5_vl", "ministral3"]
IMAGES = "-with-images"
IN_ORDER = {"train_sampling_strategy": "sequential"}  # each version shuffles in its own way


def logits(folder):
    """With the code that was saved beside the weights."""
    has_images = folder.name.endswith(IMAGES)
    auto = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    return tiny.logits(tiny.load(folder, auto, trust_remote_code=True))


def write(folder):
    for family, style in MODELS:
        tiny.convert(tiny.save(folder / "sources" / family, family), folder / "models" / family, style=style)
    for kind in WITH_IMAGES:
        tiny.convert(
            tiny_vision_language.save(folder / "sources" / f"{kind}{IMAGES}", kind),
            folder / "models" / f"{kind}{IMAGES}",
            init="rms",
        )
    torch.save({model.name: logits(model) for model in (folder / "models").iterdir()}, folder / "logits.pt")

    whole = resuming.trainer(tiny.model(), folder / "run", **IN_ORDER)
    whole.train()
    rescued = qkconvert.rescue(folder / "run", folder / "rescued", step=resuming.SAVED, tokens=tiny.TOKENS)
    (folder / "losses.json").write_text(json.dumps(losses_after(rescued.out, folder / "resumed")))


def losses_after(checkpoint, out):
    trainer = resuming.trainer(tiny.load(checkpoint), out, **IN_ORDER)
    trainer.model_accepts_loss_kwargs = False  # each version counts a batch's tokens in its own way
    trainer.train(resume_from_checkpoint=str(checkpoint))
    return resuming.logged(trainer, "loss")


def read(folder):
    for name, expected in torch.load(folder / "logits.pt").items():
        torch.testing.assert_close(logits(folder / "models" / name), expected, atol=1e-3, rtol=1e-3)
        assert qkconvert.verify(folder / "sources" / name, folder / "models" / name, tokens=64, max_kl=1000).passed

    # Both the writer's rescue and one that is made here of the writer's run.
    expected, step = json.loads((folder / "losses.json").read_text()), f"checkpoint-{resuming.SAVED}"
    again = qkconvert.rescue(folder / "run" / step, folder / "rescued-here", tokens=tiny.TOKENS)
    for checkpoint in (folder / "rescued" / step, Path(again.out)):
        torch.testing.assert_close(losses_after(checkpoint, folder / "resumed-here"), expected, atol=5e-3, rtol=0)
        assert saved_with(checkpoint) == saved_with(folder / "run" / step)


def saved_with(folder):
    return json.loads((folder / "config.json").read_text())["transformers_version"]


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](Path(sys.argv[2]))
