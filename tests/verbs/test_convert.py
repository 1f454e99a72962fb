import json
import subprocess
import sys

import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from tiny import FAMILIES, STYLES

from qkconvert import devices
from qkconvert.data.selection import Selector
from qkconvert.formats import pretrained
from qkconvert.options import FitOptions
from qkconvert.results.record import read_record


def record(folder):
    return json.loads((folder / "qkconvert.json").read_text())


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("family", FAMILIES)
def test_ballast_keeps_the_outputs_where_gains_alone_do_not(source_of, converted_of, family, style):
    source = tiny.load(source_of(family))
    ballast = tiny.load(converted_of(family, style, headroom=5))  # random heads vary more in length than trained ones
    assert tiny.kl(source, ballast) < tiny.kl(source, tiny.load(converted_of(family, style, "rms"))) / 4


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_the_norm_ignores_the_scale_of_q_and_k(converted_of, family, style):
    converted, scaled = (tiny.load(converted_of(family, style)) for _ in range(2))
    for name, parameter in scaled.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            parameter.data *= 8
    assert tiny.kl(converted, scaled) < 1e-7


@pytest.mark.parametrize("family", tiny.ALL_FAMILIES)
def test_the_self_check_is_that_of_the_saved_files(tmp_path, family):
    folder = tiny.save(tmp_path / "source", family, dtype=torch.bfloat16)
    report = tiny.convert(folder, tmp_path / "out")
    source, converted = tiny.load(folder), tiny.load(tmp_path / "out")
    tokenizer = tiny.tokenizer()
    held_out = Selector(tokenizer, tiny.architecture(family), FitOptions(tokens=tiny.TOKENS)).for_fit().held_out
    windows = [window.ids[None] for window in held_out if not window.answers]
    a, b = (torch.cat([tiny.logits(m, w)[0] for w in windows]).double().log_softmax(-1) for m in (source, converted))
    loss_a, loss_b = (sum(m(w, labels=w).loss.item() * (w.numel() - 1) for w in windows) for m in (source, converted))

    assert report.fidelity.tokens == len(a) >= 2048
    assert report.kl == pytest.approx((a.exp() * (a - b)).sum(-1).mean().item(), rel=1e-2, abs=2e-5)
    assert report.fidelity.top1 == pytest.approx((a.argmax(-1) == b.argmax(-1)).double().mean().item(), abs=1e-3)
    assert report.fidelity.ppl_ratio == pytest.approx(
        2.718282 ** ((loss_b - loss_a) / (len(a) - len(windows))), rel=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_only_q_and_k_change_and_the_source_is_untouched(tmp_path, out, dtype):
    source = tiny.save(tmp_path / "source", dtype=dtype, shard="20KB")
    before = tiny.contents(source)
    tiny.convert(source, out)
    old, new = tiny.tensors(source), tiny.tensors(out)
    assert {name.split(".")[-2] for name in old if not torch.equal(old[name], new[name])} == {"q_proj", "k_proj"}
    assert {name.split(".")[-2] for name in new.keys() - old.keys()} == {"q_norm", "k_norm"}
    assert {tensor.dtype for tensor in new.values()} == {dtype}
    assert tiny.contents(source) == before


def test_the_ballast_channel_is_on_record_and_outlives_saving(converted_of, tmp_path):
    tiny.load(converted_of()).save_pretrained(tmp_path)
    model = tiny.load(tmp_path)
    assert model.config.qk_norm_ballast == [layer["ballast"] for layer in record(converted_of())["layers"]]
    for layer, ballast in zip(model.model.layers, model.config.qk_norm_ballast, strict=True):
        assert layer.self_attn.q_norm.weight[ballast["q_channels"]].tolist() == [2**-14]
        assert layer.self_attn.k_norm.weight[ballast["k_channels"]].tolist() == [2**-14]


def test_a_pruned_head_converts(source, out):
    def prune(stored):
        stored["model.layers.0.self_attn.k_proj.weight"][:16] = 0

    tiny.edit_tensors(source, prune)
    tiny.convert(source, out, headroom=5)
    assert tiny.kl(tiny.load(source), tiny.load(out)) < 0.01


def test_calibrating_in_bf16_gives_nearly_the_same_model(source_of, converted_of, out, monkeypatch):
    expected = tiny.load(converted_of("mixtral"))
    monkeypatch.setattr(devices, "has_fast_bf16", lambda device: True)
    tiny.convert(source_of("mixtral"), out)
    assert tiny.kl(expected, tiny.load(out)) < 1e-3


def test_more_headroom_raises_the_ceiling(source_of, tmp_path):
    low, high = (tiny.convert(source_of(), tmp_path / str(x), headroom=x) for x in (1.5, 3))
    assert high.ceiling_ratio == pytest.approx(2 * low.ceiling_ratio, rel=0.2)


def test_the_card_keeps_the_licence_and_names_stay_text(source, tmp_path, cli):
    (source / "README.md").write_text("---\r\nlicense: llama3\r\nlanguage: [no]\r\n---\r\nHello")
    for name in ("LICENSE.txt", "use_policy.md", "Notice", "params.json"):
        (source / name).write_text(name)
    tiny.convert(source, tmp_path / "plain")
    card = ModelCard.load(tmp_path / "plain" / "README.md").data
    assert (card.license, card.base_model, card.language) == ("llama3", None, ["no"])
    assert {"LICENSE.txt", "use_policy.md", "Notice", "params.json"} - tiny.contents(tmp_path / "plain").keys() == {
        "params.json"
    }

    odd = source.rename(tmp_path / "[red]modèle <img src=x> \x1b[2J")
    code, _, stderr = cli(odd, "--out", tmp_path / "é [1]", "--tokens", 256)
    assert code == 0
    assert "[red]modèle <img src=x> \\x1b[2J" in stderr
    assert r"# \[red\]modèle &lt;img src=x&gt;" in (tmp_path / "é [1]" / "README.md").read_text()


def test_above_max_kl_it_exits_3_and_keeps_the_output(source_of, out, cli):
    code, stdout, stderr = cli(source_of(), "--out", out, "--tokens", 512, "--max-kl", 1e-9, "--json")
    assert code == 3
    assert json.loads(stdout) == record(out)
    assert "above the limit" in stderr
    assert "failed its self-check" in (out / "README.md").read_text()


def test_gains_alone_are_not_judged_unless_a_limit_is_given(tmp_path, cli):
    source = tiny.save(tmp_path / "source", initializer_range=0.4)
    arguments = ("convert", source, "--init", "ones", "--tokens", 512)
    code, stdout, _ = cli(*arguments, "--out", tmp_path / "a")
    assert (code, record(tmp_path / "a")["kl"] > 0.25) == (0, True)
    assert stdout.splitlines()[-1].startswith("Not judged") and record(tmp_path / "a")["passed"] is None
    assert "same top token" in stdout
    assert cli(*arguments, "--out", tmp_path / "b", "--max-kl", 0.25)[0] == 3


def test_the_plan_estimates_the_time_from_the_work_and_the_devices_speed(source_of, out, monkeypatch):
    monkeypatch.setattr("qkconvert.output.preflight._products_per_second", lambda device, fast: 1e6)
    short, long = (tiny.convert(source_of(), out, tokens=tokens, dry_run=True).seconds for tokens in (1000, 2000))
    weights = sum(parameter.numel() for parameter in tiny.model().model.layers.parameters())
    assert 1 < (long - short) / (1000 * weights / 1e6) < 3


def test_a_dry_run_shows_the_plan_and_writes_nothing(source_of, tmp_path, out, cli):
    data = tmp_path / "rows.csv"
    data.write_text("id;Text\n" + "".join(f"{i};row number {i} of the file\n" for i in range(999)))
    code, stdout, _ = cli(source_of("mistral"), "--out", out, "--dry-run", "--data", data, "--tokens", 512)
    assert code == 0
    assert "512 tokens in 2 windows" in stdout
    assert "<s>row number 0 of the file\\n\\nrow number 1" in stdout
    assert "silently ignores the sliding window" in stdout
    assert list(tmp_path.iterdir()) == [data]


def test_narrow_data_is_not_its_own_judge(source_of, tmp_path, out, cli):
    (tmp_path / "narrow.txt").write_text("1 " * 9000)
    report = tiny.convert(source_of(), out, data=tmp_path / "narrow.txt")
    by_text = report.fidelity.by_text
    assert report.kl == by_text["built-in"] > 2 * by_text["data"]
    command = (source_of(), "--out", out, "--overwrite", "--tokens", tiny.TOKENS, "--data", tmp_path / "narrow.txt")
    code, stdout, _ = cli(*command, "--max-kl", 1.5 * by_text["data"])
    assert (code, "built-in" in stdout) == (3, True)


@pytest.mark.parametrize("name", ["# x", "- x", "1. x", "x #"])
def test_a_folders_name_is_no_markup_and_no_base_model(source, out, name):
    (source / "README.md").write_text("---\nbase_model: owner/model\n---\n")
    tiny.convert(source.rename(source.with_name(name)), out, tokens=64, init="ones")
    card = ModelCard.load(out / "README.md")
    assert card.data.base_model == "owner/model"
    assert [line for line in card.text.splitlines() if line.startswith(name)] == []
    assert card.text.split()[:3].count("#") == 1


def test_a_low_ceiling_is_not_printed_as_zero(tmp_path, out, cli):
    source = tiny.save(tmp_path / "source", initializer_range=0.02)
    stdout = cli(source, "--out", out, "--tokens", 256)[1]
    assert float(stdout.partition("none can pass ")[2].split()[0]) == pytest.approx(
        read_record(out / "qkconvert.json").ceiling, rel=0.06
    )


def test_large_models_come_in_several_shards(source_of, converted_of, out, monkeypatch):
    assert [path.name for path in converted_of().glob("*.safetensors*")] == ["model.safetensors"]
    monkeypatch.setattr(pretrained, "SHARD_BYTES", 60_000)
    monkeypatch.setattr(pretrained, "_WHOLE_BYTES", 20_000)
    monkeypatch.setattr("qkconvert.lazy.BLOCK_ROWS", 50)
    tiny.convert(source_of(), out)
    assert len(list(out.glob("model-*-of-*.safetensors"))) > 1
    assert torch.equal(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(converted_of())))


def test_help_does_not_import_torch():
    script = "import sys, qkconvert.cli as c\ntry: c.main(['convert', '-h'])\nfinally: print('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "--headroom" in result.stdout
    assert result.stdout.endswith("False\n")


def test_a_runtime_that_would_be_silently_wrong_is_named_in_a_real_run(source_of, out, cli):
    code, _, stderr = cli(source_of("ministral"), "--out", out, "--tokens", 256, "--init", "ones")
    assert code == 0
    said = " ".join(stderr.split())
    assert "Each of vLLM and SGLang refuses it, since it would lose a sliding window that only some layers have" in said
    assert "mlx-lm silently ignores the sliding window" in said
    assert said.count("ignores the sliding window") == 1
    assert "(from its source code; not run)" in (out / "README.md").read_text()
