"""KL between a vision-language model and its converted one, on text alone and on text that follows images.

    python -m benchmarks.fidelity.vision SOURCE CONVERTED TEXT IMAGE... [--longest-edge PIXELS]

It uses transformers alone. After each image, and after one of noise, it scores the source's own description of the
image and then a passage of TEXT. --longest-edge bounds how many tiles an Idefics3 or SmolVLM cuts an image into.
"""

import argparse
import random
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks import common

WINDOW, WINDOWS, DESCRIPTION, PASSAGE = 512, 3, 32, 128  # tokens, but for WINDOWS
QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this in detail."}]}]


def kl(models, **inputs):
    """For each token."""
    return common.kl(*(model(**inputs).logits[0] for model in models))


def after_image(models, processor, image, passage, options):
    prompt = processor.apply_chat_template(QUESTION, add_generation_prompt=True)
    inputs = processor(images=[image], text=prompt, return_tensors="pt", **options)
    start = inputs.input_ids.shape[1]
    pixels = {name: inputs[name] for name in inputs.keys() - {"input_ids", "attention_mask"}}
    seen = {"image": models[0].model.get_image_features(**pixels, return_dict=True)}  # the towers are the same
    ids = models[0].generate(inputs.input_ids, mm_encoder_outputs=seen, max_new_tokens=DESCRIPTION, do_sample=False)
    errors = kl(models, input_ids=torch.cat([ids, passage[None]], 1), mm_encoder_outputs=seen)
    return errors[start - 1 : ids.shape[1]], errors[ids.shape[1] :]


@torch.no_grad()
def main(source, converted, text, images, longest_edge):
    load = AutoModelForImageTextToText.from_pretrained
    models = [load(name, dtype=torch.float32, trust_remote_code=name == converted) for name in (source, converted)]
    theirs = models[1].state_dict()
    changed = [name for name, tensor in models[0].state_dict().items() if not torch.equal(tensor, theirs[name])]
    assert not [name for name in changed if "text_model" not in name and "language_model" not in name]

    processor = AutoProcessor.from_pretrained(converted)
    ids = processor.tokenizer(Path(text).read_text("utf-8")[:100_000], return_tensors="pt").input_ids[0]
    alone = torch.cat([kl(models, input_ids=window[None]) for window in ids.split(WINDOW)[:WINDOWS]])
    print(f"{'text alone':24}{alone.mean():.4f}\n{'after':24}description  passage", flush=True)

    images = {Path(name).name: Image.open(name).convert("RGB") for name in images}
    images["noise"] = Image.frombytes("RGB", (400, 400), random.Random(1).randbytes(3 * 400 * 400))
    options = {"size": {"longest_edge": longest_edge}} if longest_edge else {}
    everything = []
    for (name, image), passage in zip(images.items(), ids[WINDOWS * WINDOW :].split(PASSAGE), strict=False):
        description, plain = after_image(models, processor, image, passage, options)
        print(f"{name:24}{description.mean():.4f}       {plain.mean():.4f}", flush=True)
        everything += [description, plain]
    print(f"{'all after images':24}{torch.cat(everything).mean():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    for argument in ("source", "converted", "text"):
        parser.add_argument(argument)
    parser.add_argument("images", nargs="+")
    parser.add_argument("--longest-edge", type=int)
    main(**vars(parser.parse_args()))
