"""Train the model in this folder again: a byte-level Llama, on the part of the built-in text that a fit may see.

PYTHONPATH=tests python tests/trained/make.py
"""

from pathlib import Path

import tiny
import torch
from transformers import AutoModelForCausalLM, get_cosine_schedule_with_warmup

from qkconvert.data.builtin import TEXT_KINDS, documents
from qkconvert.data.windows import Packer

STEPS, BATCH, LENGTH = 900, 8, 127

if __name__ == "__main__":
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 3}
    config = tiny.config(**sizes, max_position_embeddings=LENGTH + 1, initializer_range=0.02, tie_word_embeddings=True)
    model, packer = AutoModelForCausalLM.from_config(config), Packer(tiny.tokenizer(), config.vocab_size)
    rows = [row for kind in TEXT_KINDS for row in documents(kind, held_out=False)]
    text = torch.tensor(list(packer.tokens(rows, packed=True))).unfold(0, LENGTH, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 1.5e-3, betas=(0.9, 0.95), weight_decay=0.1)
    schedule = get_cosine_schedule_with_warmup(optimizer, 30, STEPS)
    for _ in range(STEPS):
        ids = torch.nn.functional.pad(text[torch.randint(len(text), (BATCH,))], (1, 0), value=config.bos_token_id)
        (loss := model(ids, labels=ids).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    print(f"loss {loss.item():.2f}")
    model.bfloat16().save_pretrained(Path(__file__).parent)
    Path(__file__).with_name("generation_config.json").unlink()
