"""`convert --like`: two conversions that can be averaged."""

import json
import shutil

import pytest
import tiny
import torch

import qkconvert


def sibling(source, first, folder):
    """Nearly the same model, in which the pairs that `first` gave up are no longer the cheapest."""
    choices = json.loads((first / "qkconvert.json").read_text())["choices"]

    def edit(stored):
        torch.manual_seed(1)
        for name, tensor in stored.items():
            if "self_attn" in name and name.endswith("proj.weight"):
                tensor *= 1 + 0.05 * torch.randn(tensor.shape)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                tensor.view(-1, 8, 32)[:, choices[int(name.split(".")[2])]["ballast"][0][1]] *= 2

    tiny.edit_tensors(shutil.copytree(source, folder), edit)
    return folder


@torch.no_grad()
def soup(one, other):
    model, others = tiny.load(one), tiny.load(other).state_dict()
    for name, tensor in model.state_dict().items():
        tensor.lerp_(others[name], 0.5)
    return model


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("qwen2", {"style": "per-head"}), ("llama", {"style": "cosine"}), ("phi4-mini", {"bias": True})],
)
def test_the_soup_of_two_conversions_is_the_soup_of_their_sources(source_of, converted_of, tmp_path, family, options):
    source, first = source_of(family), converted_of(family, **options)
    other = sibling(source, first, tmp_path / "sibling")
    report = tiny.convert(other, tmp_path / "like", like=first)
    own_error = max(tiny.kl(tiny.load(a), tiny.load(b)) for a, b in ((source, first), (other, tmp_path / "like")))
    assert tiny.kl(soup(source, other), soup(first, tmp_path / "like")) < 1.2 * own_error
    assert report.choices == qkconvert.Report.model_validate_json((first / "qkconvert.json").read_text()).choices


def test_without_it_the_soup_is_worse(source_of, converted_of, tmp_path, out):
    other = sibling(source_of(), converted_of(), tmp_path / "sibling")
    tiny.convert(other, out)
    own_error = tiny.kl(tiny.load(other), tiny.load(out))
    assert tiny.kl(soup(source_of(), other), soup(converted_of(), out)) > 1.4 * own_error


def test_it_takes_the_scales_of_the_other_conversion(source, converted_of, out):
    first = shutil.copytree(converted_of(), out.with_name("first"))

    def rebalance(stored):
        stored["model.layers.0.self_attn.q_proj.weight"][5::8] *= 1.3
        stored["model.layers.0.self_attn.k_proj.weight"][5::8] /= 1.3

    tiny.edit_tensors(first, rebalance)
    tiny.convert(source, out, like=first)
    name = "model.layers.0.self_attn.k_proj.weight"
    torch.testing.assert_close(tiny.tensors(out)[name][5::8], tiny.tensors(first)[name][5::8], rtol=0.01, atol=0)


def test_what_cannot_be_repeated_is_refused(source_of, converted_of, out, refused):
    command = (source_of(), "--out", out, "--like")
    assert "choices of its fit" in refused(*command, converted_of(init="rms"))
    assert "same shape" in refused(*command, converted_of("mixtral"))
    assert "--like takes --bias" in refused(*command, converted_of(), "--bias")
