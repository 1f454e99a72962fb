"""Fidelity on a model that has really been trained, measured with transformers alone. trained/make.py made it."""

import shutil
from pathlib import Path

import tiny
import torch

import qkconvert
from qkconvert.text.builtin import TEXT_KINDS, documents

TRAINED = Path(__file__).parent / "trained"


def test_the_default_conversion_of_a_trained_model_is_close_under_a_low_ceiling(tmp_path, out):
    source = shutil.copytree(TRAINED, tmp_path / "source")
    tiny.tokenizer().save_pretrained(source)
    report = qkconvert.convert(source, out)

    texts = [row for kind in TEXT_KINDS for row in documents(kind, held_out=True) if isinstance(row, str)]
    ids = torch.tensor([ids[:128] for ids in tiny.tokenizer()(texts).input_ids if len(ids) >= 128])
    # It measures 0.061 and 0.60. So narrow a model has little to spare: measured gains alone give several times that.
    assert tiny.kl(tiny.load(source), tiny.load(out), ids) < 0.068
    assert report.ceiling_ratio < 0.66
