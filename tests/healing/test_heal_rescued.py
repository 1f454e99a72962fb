"""A converted checkpoint can be resumed after `heal`, as it could before."""

import accelerate
import pytest
import resuming
import tiny
import torch

import qkconvert
from qkconvert.healing import healer
from qkconvert.results.record import LongRange

RECIPE = tiny.STORED / "0.3.0" / "recipe.yaml"


def test_a_trainer_resumes_with_the_healed_weights_and_its_own_state(tmp_path):
    def convert_then_heal(source, out):
        tiny.convert(source, tmp_path / "converted", headroom=1)
        return qkconvert.heal(tmp_path / "converted", out, recipe=RECIPE)

    report, _ = resuming.resume_and_compare(tiny.model(), tmp_path, convert=convert_then_heal)
    assert report.healing[0].kept_step > 0
    assert (report.resume.step, str(tmp_path / "out") in report.resume.script[0]) == (resuming.SAVED, True)


@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.slow), "qwen2"])
def test_accelerate_loads_the_healed_weights(tmp_path, out, family):
    def prepared(model):
        accelerator = accelerate.Accelerator(cpu=True)
        return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters(), weight_decay=0))

    accelerator, model, optimizer = prepared(tiny.model(family))
    resuming.step(model, optimizer)
    accelerator.save_state(tmp_path / "state")
    base = tiny.save(tmp_path / "base", family)
    tiny.convert(tmp_path / "state", tmp_path / "converted", config=base, tokenizer=base, init="rms")
    assert qkconvert.heal(tmp_path / "converted", out, recipe=RECIPE).healing[0].kept_step > 0
    assert (out / "pytorch_model.bin").exists() == (family == "qwen2")  # a second copy of the weights

    healed = tiny.load(out)
    accelerator, blank, resumed = prepared(type(healed)(healed.config))
    accelerator.load_state(out)
    torch.testing.assert_close(blank.state_dict(), healed.state_dict(), rtol=0, atol=0)
    assert {state["step"].item() for state in resumed.state.values()} == {1}


def test_state_that_would_undo_the_healing_is_refused_or_left_out(tmp_path, out, refused):
    schedulefree = pytest.importorskip("schedulefree")  # its z is a second copy of the weights
    model = tiny.model()
    optimizer = schedulefree.AdamWScheduleFree(model.parameters())
    optimizer.train()
    resuming.step(model, optimizer)
    optimizer.eval()
    model.save_pretrained(tmp_path / "run")
    tiny.tokenizer().save_pretrained(tmp_path / "run")
    torch.save(optimizer.state_dict(), tmp_path / "run" / "optimizer.pt")
    tiny.convert(tmp_path / "run", tmp_path / "converted")

    assert "--allow-state-loss" in refused("heal", tmp_path / "converted", "--out", out)
    report = qkconvert.heal(tmp_path / "converted", out, recipe=RECIPE, tokens=64, allow_state_loss=True)
    assert ([lost.part for lost in report.resume.lost], (out / "optimizer.pt").exists()) == (["optimizer"], False)


@pytest.mark.parametrize("max_kl", [9, 999], ids=["and fail the check", "within the limit"])
def test_healing_that_would_spoil_the_long_range_is_not_kept(converted_of, out, monkeypatch, max_kl):
    folder, measure = converted_of(init="rms"), healer.Healer._measure

    def worse_far_away(self, model, *rest):
        checked = measure(self, model, *rest)
        far = LongRange(context=256, error=0 if model is self.student else 99)
        return checked.model_copy(update={"fidelity": checked.fidelity.model_copy(update={"long_range": far})})

    monkeypatch.setattr(healer.Healer, "_measure", worse_far_away)
    report = qkconvert.heal(folder, out, recipe=RECIPE, max_kl=max_kl)
    assert min(report.healing[0].kl_by_step.values()) < report.healing[0].kl_by_step[0]
    assert (report.passed, tiny.kl(tiny.load(folder), tiny.load(out))) == (True, 0)
