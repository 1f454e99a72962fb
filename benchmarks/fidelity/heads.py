"""A reward model or an embedder against its converted one, as their users load them.

    python -m benchmarks.fidelity.heads reward|embedder SOURCE CONVERTED ROWS.jsonl

An embedder needs `pip install sentence-transformers`.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.common import read_texts

TEXTS, CHARACTERS = 40, 400


@torch.no_grad()
def reward(names, texts):
    tokenizer = AutoTokenizer.from_pretrained(names[0])
    models = (AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32) for name in names)
    old, new = (torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in texts]) for model in models)
    print(f"Scores move by {(new - old).square().mean().sqrt() / old.std():.3f} of their standard deviation (RMS).")


def embedder(names, texts):
    from sentence_transformers import SentenceTransformer

    models = (SentenceTransformer(name, model_kwargs={"dtype": torch.float32}) for name in names)
    old, new = (
        model.encode(texts, batch_size=4, convert_to_tensor=True, normalize_embeddings=True) for model in models
    )
    same = sum(map(torch.equal, *((each @ each.T).fill_diagonal_(-1).argmax(1) for each in (old, new))))
    print(f"Mean cosine {(old * new).sum(1).mean():.5f}; the same nearest text for {same} of {TEXTS}.")


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    texts = [text[:CHARACTERS] for text in read_texts(Path(sys.argv[4]))[1][:TEXTS]]
    {"reward": reward, "embedder": embedder}[sys.argv[1]](sys.argv[2:4], texts)
