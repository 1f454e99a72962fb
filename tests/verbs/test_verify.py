import json
import shutil
from unittest import mock

import peft
import pytest
import tiny
import torch

import qkconvert
from qkconvert.data.builtin import documents
from qkconvert.engine.selfcheck import long_range_of


@pytest.fixture
def converted(converted_of, tmp_path):
    return shutil.copytree(converted_of(), tmp_path / "converted")


@pytest.mark.parametrize(("family", "style"), [("llama", "qwen3"), ("qwen2", "per-head"), ("mixtral", "cosine")])
def test_kl_is_what_transformers_gives_on_the_same_text(source_of, converted_of, tmp_path, monkeypatch, family, style):
    converted = converted_of(family, style)
    monkeypatch.setattr("qkconvert.lazy.BLOCK_ROWS", 50)  # so that the head comes in several blocks
    text = "".join(f"{i} squared is {i * i}. " for i in range(40))
    (tmp_path / "text.txt").write_text(text)
    result = qkconvert.verify(source_of(family), converted, data=tmp_path / "text.txt", tokens=256)
    ids = torch.tensor([tiny.tokenizer()(text).input_ids[:256]])
    source, in_bf16 = tiny.load(source_of(family)), tiny.load(source_of(family), dtype=torch.bfloat16)
    assert result.passed
    assert result.kl == pytest.approx(tiny.kl(source, tiny.load(converted_of(family, style)), ids), rel=1e-2)
    assert result.kl == pytest.approx(sum(result.kl_by_position.values()) / 4)
    assert result.bf16_noise_kl == pytest.approx(tiny.kl(source, in_bf16, ids), rel=0.5)
    assert text[: result.worst_tokens[0].position].endswith(result.worst_tokens[0].context.removeprefix("<s>"))


def test_it_gates_on_kl(source_of, converted, cli):
    code, stdout, _ = cli("verify", source_of(), converted, "--json")
    assert code == 0
    assert set(json.loads(stdout)["kl_by_kind"]) == {"prose", "code", "chat", "scripts", "maths", "packed"}
    assert cli("verify", source_of(), converted, "--max-kl", json.loads(stdout)["kl"] / 2)[0] == 3


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "lm_head.weight", "model.norm.weight"])
def test_it_catches_one_changed_number(source_of, converted, cli, name):
    tiny.edit_tensors(converted, lambda stored: name in stored and stored[name].view(-1)[5].add_(1e-4))
    code, _, stderr = cli("verify", source_of(), converted, "--tokens", 256)
    assert (code, f"have changed: {name}." in stderr) == (3, True)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_it_catches_another_end_of_text(source_of, converted, file):
    tiny.edit_json(converted / file, eos_token_id=[1])
    assert qkconvert.verify(source_of(), converted, tokens=64).passed
    tiny.edit_json(converted / file, eos_token_id=7)
    assert "eos_token_id" in qkconvert.verify(source_of(), converted, tokens=64).failures()[0]


def test_it_catches_norms_that_hide_under_their_epsilon(source_of, converted):
    def shrink(stored):
        """The logits stay the source's, but the norm then only multiplies by a constant."""
        for name, tensor in tiny.tensors(source_of()).items():
            if "q_proj" in name or "k_proj" in name:
                stored[name] = tensor * 1e-6
                stored[name.replace("_proj", "_norm")].fill_(1e-6**0.5 / 1e-6)

    tiny.edit_tensors(converted, shrink)
    result = qkconvert.verify(source_of(), converted, tokens=256)
    assert result.kl < 1e-4
    assert result.failures()[0].startswith("The norms don't hold")


def test_long_range_is_what_transformers_gives_at_those_positions(tmp_path, out):
    source = tiny.save(tmp_path / "source", max_position_embeddings=1536 + 6 * 1000)
    report = tiny.convert(source, out)
    ids = torch.tensor(tiny.tokenizer()("\n\n".join(documents("prose", held_out=True))).input_ids[:1536])[None]
    positions = torch.arange(1536) + 1000 * torch.tensor([0, 1, 4, 6]).repeat_interleave(384)
    inputs = {"position_ids": positions[None], "attention_mask": torch.ones_like(ids)}
    a, b = (tiny.load(folder)(ids, **inputs).logits.log_softmax(-1) for folder in (source, out))
    settled = [index for index in range(768, 1536) if index % 384 >= 32]
    kl = (a.exp() * (a - b)).sum(-1)[0, settled].mean().item()
    for result in (report, qkconvert.verify(source, out, tokens=64)):
        assert result.fidelity.long_range.context == 7536
        assert result.fidelity.long_range.error == pytest.approx(kl, rel=1e-3)


@pytest.mark.parametrize("damage", ["a damaged copy", "another model's conversion"])
def test_every_pair_is_judged_unless_the_limit_is_none(cli, source_of, converted, tmp_path, damage):
    source = source_of()
    if damage == "a damaged copy":
        (converted / "qkconvert.json").unlink()
        tiny.edit_tensors(converted, lambda stored: stored["model.norm.weight"].neg_())
    else:
        source = shutil.copytree(source, tmp_path / "other")
        tiny.edit_tensors(source, lambda stored: [t.neg_() for n, t in stored.items() if "q_proj" in n or "lm_" in n])
    code, _, stderr = cli("verify", source, converted, "--tokens", 256)
    assert (code, "above the limit of 0.05" in stderr) == (3, True)
    code, stdout, _ = cli("verify", source, converted, "--tokens", 256, "--max-kl", "none")
    assert (code, stdout.splitlines()[-1][:10]) == (0, "Not judged")


def test_short_rows_of_data_leave_the_long_range_text_as_it_is(tmp_path):
    source = tiny.save(tmp_path / "source", max_position_embeddings=8192)
    rows = torch.randint(3, 200, (400, 16), generator=torch.Generator().manual_seed(0)).tolist()
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    spread = []
    with mock.patch("qkconvert.engine.selfcheck.long_range_of", wraps=long_range_of) as judged:
        for name, data in (("plain", None), ("with-data", tmp_path / "rows.jsonl")):
            tiny.convert(source, tmp_path / name, data=data)
            spread.append(judged.call_args.args[0].window.ids)
    assert len(spread[0]) == 1536
    assert torch.equal(*spread)


def test_it_catches_a_swapped_tokenizer(source_of, converted):
    tiny.tokenizer(adds_bos=False).save_pretrained(converted)
    assert qkconvert.verify(source_of(), converted, tokens=256).failures() == [
        "The converted model's tokenizer differs in its ids."
    ]


def test_it_catches_a_setting_that_short_text_does_not_reach(source_of, converted):
    tiny.edit_json(
        converted / "config.json", use_sliding_window=True, sliding_window=9999, layer_types=["sliding_attention"] * 2
    )
    assert "sliding_window" in qkconvert.verify(source_of(), converted, tokens=256).failures()[0]


def compared(one, other, tmp_path, **options):
    (tmp_path / "text.txt").write_text(tiny.TEXTS[0])
    return qkconvert.verify(one, other, data=tmp_path / "text.txt", tokens=96, **options)


def test_a_trained_model_is_measured_and_its_changes_named(source_of, converted_of, tmp_path, out, cli):
    model, tokenizer = tiny.load(converted_of()), tiny.tokenizer()
    model.model.layers[1].mlp.up_proj.weight.data *= 4
    tokenizer.pad_token = tokenizer.eos_token
    model.config.pad_token_id = 1
    for saved in (model, tokenizer):
        saved.save_pretrained(out)

    for before in (source_of(), converted_of()):
        result = compared(before, out, tmp_path)
        assert result.kl == pytest.approx(tiny.kl(tiny.load(before), model, tiny.IDS[:1]), rel=1e-3)
        assert (result.kl > 0.002, result.passed, "pad_token_id" in result.changed_settings) == (True, False, True)
    assert result.changed_tensors == ["model.layers.1.mlp.up_proj.weight"]
    code, stdout, _ = cli("verify", converted_of(), out, "--tokens", 64, "--max-kl", "none")
    assert (code, "1 changed: model.layers.*.mlp.up_proj.weight" in stdout, "Not judged" in stdout) == (0, True, True)
    assert cli("verify", converted_of(), out, "--tokens", 64, "--max-kl", 0.001)[0] == 3


def test_an_adapter_may_be_either_model(converted_of, tmp_path, out):
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.load(converted_of()), lora).eval()
    adapted.save_pretrained(out)
    base = tiny.load(converted_of())
    assert compared(converted_of(), out, tmp_path).kl == pytest.approx(tiny.kl(base, adapted, tiny.IDS[:1]), rel=1e-3)
    assert compared(out, converted_of(), tmp_path).kl == pytest.approx(tiny.kl(adapted, base, tiny.IDS[:1]), rel=1e-3)


def test_two_models_may_differ_in_family_depth_and_padding_and_share_a_tokenizer(source_of, tmp_path, out):
    other = tiny.model("mixtral", num_hidden_layers=3, vocab_size=272)
    other.save_pretrained(out)
    a = tiny.logits(tiny.load(source_of()), tiny.IDS[:1]).log_softmax(-1)
    b = tiny.logits(other, tiny.IDS[:1])[..., :264].log_softmax(-1)
    result = compared(source_of(), out, tmp_path)
    assert result.kl == pytest.approx((a.exp() * (a - b)).sum(-1).mean().item(), rel=1e-3)
    assert {"num_hidden_layers", "vocab_size"} <= set(result.changed_settings)


def test_another_vocabulary_is_refused(source_of, source, refused):
    content = json.loads((source / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (source / "tokenizer.json").write_text(json.dumps(content))
    assert "don't share a vocabulary" in refused("verify", source_of(), source)
