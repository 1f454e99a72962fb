"""Last-word perplexity on passages whose last word needs the whole context, such as LAMBADA's.

python -m benchmarks.fidelity.recall PASSAGES.jsonl SOURCE CONVERTED...
"""

import json
import math
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qkconvert.modeling  # noqa: F401 - registers the styles


@torch.no_grad()
def last_word_scores(name, passages):
    """The mean loss of the last word, and how many were the model's top choice."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    loss = right = 0
    for passage in passages:
        context, _, word = passage.rpartition(" ")
        answer = tokenizer(" " + word, add_special_tokens=False).input_ids
        ids = torch.tensor([tokenizer(context).input_ids + answer[:-1]])
        logits = model(ids, logits_to_keep=len(answer), use_cache=False).logits[0]
        loss += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum").item()
        right += logits.argmax(-1).tolist() == answer
    return loss / len(passages), right


def main(path, *models):
    passages = [json.loads(line)["text"] for line in Path(path).read_text("utf-8").splitlines()]
    scores = {name: last_word_scores(name, passages) for name in models}
    for name, (loss, right) in scores.items():
        ratio = math.exp(loss - scores[models[0]][0])
        print(f"{name}: {right} of {len(passages)} right, perplexity {math.exp(loss):.2f}, ratio {ratio:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 3 else sys.exit(__doc__)
