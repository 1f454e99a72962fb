"""What the benchmarks share. It imports nothing of the product, so that it judges independently."""

import itertools
import json
import statistics

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def kl(logits, other_logits):
    """For each token, from the first model's prediction to the other's."""
    log_p, log_q = logits.log_softmax(-1), other_logits.log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


@torch.no_grad()
def held_out_loss(model, batches):
    return statistics.mean(model.eval()(ids, labels=ids).loss.item() for ids in batches)


def read_texts(path):
    """Texts to train on, and the start of every twentieth row to hold out."""
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    texts = [row.get("text") or "\n".join(turn["content"] for turn in row["messages"]) for row in rows]
    return [text for index, text in enumerate(texts) if index % 20], [text[:1000] for text in texts[::20]]


def token_ids(tokenizer, texts):
    return torch.tensor(list(itertools.chain(*tokenizer(texts, verbose=False).input_ids)))


def byte_tokenizer():
    backend = Tokenizer(models.BPE({b: i for i, b in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend)
