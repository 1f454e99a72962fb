"""Fidelity on a model that has really been trained, measured with transformers alone. trained/make.py made it."""

import json
import shutil

import pytest
import tiny
import torch

import qkconvert
from qkconvert.data.builtin import TEXT_KINDS, documents
from qkconvert.engine.fitting import LayerFit

TRAINED = tiny.TRAINED


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    source = shutil.copytree(TRAINED, tmp_path_factory.mktemp("trained") / "source")
    tiny.tokenizer().save_pretrained(source)
    return source


@pytest.fixture(scope="module")
def ids():
    texts = [row for kind in TEXT_KINDS for row in documents(kind, held_out=True) if isinstance(row, str)]
    return torch.tensor([ids[:128] for ids in tiny.tokenizer()(texts).input_ids if len(ids) >= 128])


def test_without_biases_it_is_close_under_a_low_ceiling_but_fails_the_check(trained, ids, out, cli):
    code, stdout, stderr = cli(trained, "--out", out, "--no-bias", "--json")
    assert (code, "above the limit of 0.05" in stderr) == (3, True)
    # It measures 0.061 and 0.60. So narrow a model has little to spare: measured gains alone give several times that.
    assert tiny.kl(tiny.load(trained), tiny.load(out), ids) < 0.068
    assert json.loads(stdout)["ceiling_ratio"] < 0.66
    assert not tiny.load(out).config.attention_bias
    assert cli("verify", trained, out)[0] == 3


def test_by_default_it_takes_biases_after_one_layer_and_says_so(trained, ids, out, cli, monkeypatch):
    fitted_layers, fit = [], LayerFit.fit
    monkeypatch.setattr(LayerFit, "fit", lambda self: fitted_layers.append(self.layer.index) or fit(self))
    code, stdout, _ = cli(trained, "--out", out)
    assert (code, fitted_layers) == (0, [0, 0, 1, 2])
    assert "mlx-lm can't load" in stdout
    assert stdout.splitlines()[-1].startswith("Passed") and "limit of 0.05" in stdout.splitlines()[-1]
    assert tiny.kl(tiny.load(trained), tiny.load(out), ids) < 0.008


def test_biases_are_taken_at_the_end_if_the_first_layers_hid_the_need(trained, ids, out, monkeypatch):
    monkeypatch.setattr("qkconvert.engine.conversion.is_time_to_look", lambda *_: False)
    report = qkconvert.convert(trained, out, tokens=2048)
    assert report.added_bias.error_without > 0.05 and not report.added_bias.is_estimate
    assert tiny.kl(tiny.load(trained), tiny.load(out), ids) < 0.015


def test_a_cap_that_ruins_the_model_fails_both_checks(trained, ids, out, cli):
    code, stdout, stderr = cli(trained, "--out", out, "--max-logit", 3, "--tokens", 2048, "--json")
    before, after = (tiny.load(folder)(ids, labels=ids).loss.item() for folder in (trained, out))
    assert after > before + 0.1
    assert (code, json.loads(stdout)["kl"] < 0.05, "Cooling to 3 costs" in stderr) == (3, True, True)
    assert qkconvert.verify(trained, out, tokens=512).failures()[0].startswith("Cooling to 3 costs")


def test_the_printed_loss_is_the_whole_cost_on_the_users_data(trained, ids, tmp_path, out):
    rows = torch.cat([ids, ids.flip(0), ids.roll(1, 1)]).tolist()
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    fidelity = qkconvert.convert(trained, out, data=tmp_path / "rows.jsonl", tokens=1024, max_logit=8).fidelity
    held_out = torch.tensor(rows[:16])
    expected = [tiny.load(folder)(held_out, labels=held_out).loss.item() for folder in (trained, out)]
    assert [fidelity.loss_before, fidelity.loss_after] == pytest.approx(expected, abs=1e-3)
