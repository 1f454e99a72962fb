"""A checkpoint of a run, converted, resumes as that run."""

import json
import shutil
import subprocess
import sys

import accelerate
import pytest
import resuming
import tiny
import torch
from torch.optim import AdamW

from qkconvert.formats import pretrained

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def saved_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    best = {"eval_strategy": "steps", "eval_steps": resuming.SAVED, "load_best_model_at_end": True}
    resuming.trainer(tiny.model(), folder, **best).train()
    return folder / f"checkpoint-{resuming.SAVED}"


@pytest.fixture
def checkpoint(saved_checkpoint, tmp_path):
    return shutil.copytree(saved_checkpoint, tmp_path / "checkpoint")


def save_run(folder, model, optimizer):
    """As a script with its own loop does."""
    resuming.step(model, optimizer)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    return resuming.moments(model, optimizer)


def load_run(folder, make_optimizer):
    model = tiny.load(folder)
    optimizer = make_optimizer(model)
    optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
    return model, optimizer


def split(model, is_exempt):
    groups = ([p for n, p in model.named_parameters() if p.requires_grad and is_exempt(n, p) == e] for e in (0, 1))
    return [{"params": group, "weight_decay": decay} for group, decay in zip(groups, (0.1, 0), strict=True)]


def usual(model):
    return AdamW(split(model, lambda name, parameter: parameter.ndim < 2))


def freezing(word, make_optimizer=usual):
    def make(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(word not in name)
        return make_optimizer(model)

    return make


def warnings_of(source, out):
    """A dry run must give them too."""
    planned = tiny.convert(source, out, dry_run=True, allow_state_loss=True).warnings
    report = tiny.convert(source, out, init="rms", max_kl=100, allow_state_loss=True)
    assert set(planned) <= set(report.warnings)
    return " ".join(planned)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("llama", {}), ("qwen2", {"tie_word_embeddings": True}), ("mixtral", {})],
)
def test_the_trainer_resumes(tmp_path, family, overrides):
    report, resumed = resuming.resume_and_compare(tiny.model(family, **overrides), tmp_path)
    assert (report.resume.saved_by, report.resume.step) == ("trainer", resuming.SAVED)
    assert not [warning for warning in report.warnings if "optimizer" in warning]
    gain = resumed.model.model.layers[0].self_attn.q_norm.weight
    assert [g["weight_decay"] for g in resumed.optimizer.param_groups if any(p is gain for p in g["params"])] == [0]


def test_the_command_says_what_to_change_and_nothing_points_back(cli, checkpoint, out):
    torch.save({"scale": 1024.0}, checkpoint / "scaler.pt")
    before = tiny.contents(checkpoint)
    code, stdout, _ = cli(checkpoint, "--out", out, "--tokens", tiny.TOKENS, "--max-logit", 50)
    assert code == 0
    for words in (
        "step 3",
        "Not LlamaForCausalLM",
        "Qwen3DecoderLayer",
        f'output_dir = "{out}-continued"',
        "LogitWatch",
    ):
        assert words in stdout
    assert tiny.contents(checkpoint) == before
    after = tiny.contents(out)
    assert all(after[name] == before[name] for name in ("rng_state.pth", "scheduler.pt", "scaler.pt"))
    assert "training_args.bin" not in after
    old, new = (json.loads(files["trainer_state.json"]) for files in (before, after))
    best = ("best_model_checkpoint", "best_global_step", "best_metric")
    assert all(old[key] for key in best)
    assert new == old | dict.fromkeys(best)


def test_healing_keeps_the_state(tmp_path):
    recipe = tiny.STORED / "v1/recipe.yaml"
    report, _ = resuming.resume_and_compare(tiny.model(), tmp_path, convert=lambda *a: tiny.convert(*a, recipe=recipe))
    assert report.healing
    assert report.resume.step == json.loads((tmp_path / "out/qkconvert.json").read_text())["resume"]["step"] == 3


def test_fsdp_resumes_on_two_processes(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = subprocess.run(
        [*launch, tiny.SUPPORT / "resumed_fsdp.py", tmp_path], capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert not list((tmp_path / "SHARDED_STATE_DICT/first/checkpoint-3").glob("*.safetensors"))


@pytest.mark.parametrize(("family", "shard_bytes"), [("llama", 1e9), ("llama", 5e4), ("qwen2", 1e9), ("mixtral", 1e9)])
def test_accelerate_loads_the_state(tmp_path, out, monkeypatch, family, shard_bytes):
    def prepared(model):
        accelerator, optimizer = accelerate.Accelerator(cpu=True), usual(model)
        return accelerator, *accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))

    monkeypatch.setattr(pretrained, "SHARD_BYTES", shard_bytes)
    accelerator, model, optimizer, scheduler = prepared(tiny.model(family, tie_word_embeddings=True))
    resuming.step(model, optimizer)
    scheduler.step()
    accelerator.save_state(tmp_path / "state")
    drawn, base = torch.rand(3), tiny.save(tmp_path / "base", family, tie_word_embeddings=True)
    report = tiny.convert(tmp_path / "state", out, config=base, tokenizer=base, bias=False)
    assert f'accelerator.load_state("{out}")' in report.resume.script
    assert (out / "pytorch_model.bin").exists() == (family == "qwen2" or shard_bytes < 1e9)

    converted = tiny.load(out)
    accelerator, blank, resumed, scheduler = prepared(type(converted)(converted.config))
    accelerator.load_state(out)
    assert torch.equal(torch.rand(3), drawn)
    assert scheduler.get_last_lr() == [group["lr"] for group in resumed.param_groups] == [5e-4, 5e-4]
    torch.testing.assert_close(blank.state_dict(), converted.state_dict(), rtol=0, atol=0)
    resuming.assert_carried(resuming.moments(model, optimizer), resuming.moments(blank, resumed))


SCRIPTS = {
    "plain": lambda model: AdamW(model.parameters(), weight_decay=0, amsgrad=True),
    "named": lambda model: AdamW(model.named_parameters(), weight_decay=0),
    "exempt first": lambda model: AdamW(split(model, lambda name, parameter: parameter.ndim < 2)[::-1]),
    "embedding exempt": lambda model: AdamW(split(model, lambda name, p: p.ndim < 2 or "embed" in name)),
    "frozen embedding": freezing("embed_tokens"),
    "frozen but listed": freezing("layers.0.", lambda model: AdamW(model.parameters(), weight_decay=0)),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_same_script_loads_the_state(tmp_path, out, script):
    model = tiny.model("qwen2")
    before = save_run(tmp_path / "run", model, SCRIPTS[script](model))
    assert "optimizer" not in " ".join(tiny.convert(tmp_path / "run", out).warnings)
    model, optimizer = load_run(out, SCRIPTS[script])
    resuming.assert_carried(before, resuming.moments(model, optimizer))
    assert optimizer.param_groups[0].get("param_names") == SCRIPTS[script](model).param_groups[0].get("param_names")
    resuming.step(model, optimizer)


def test_a_script_that_will_decay_the_gains_is_told(tmp_path, out):
    model = tiny.model()
    save_run(tmp_path / "run", model, AdamW(split(model, lambda name, _: "bias" in name)))
    assert "decay the new gains" in warnings_of(tmp_path / "run", out)
    load_run(out, lambda model: AdamW(split(model, lambda name, _: "bias" in name)))


@pytest.mark.parametrize("family", ["granite", "phi3"])
def test_a_family_whose_weights_are_rearranged(tmp_path, out, family):
    model = tiny.model(family)
    save_run(tmp_path / "run", model, usual(model))
    warnings_of(tmp_path / "run", out)
    model, optimizer = load_run(out, usual)
    assert all(optimizer.state[parameter]["exp_avg"].shape == parameter.shape for parameter in model.parameters())


def test_a_compiled_models_names_are_kept(tmp_path, out):
    def script(model):
        return AdamW([(f"_orig_mod.{name}", p) for name, p in model.named_parameters()], weight_decay=0)

    model = tiny.model()
    before = save_run(tmp_path / "run", model, script(model))
    tiny.convert(tmp_path / "run", out)
    model, optimizer = load_run(out, script)
    resuming.assert_carried(before, resuming.moments(model, optimizer))
    assert optimizer.param_groups[0]["param_names"] == script(model).param_groups[0]["param_names"]


def test_a_finished_model_has_nothing_to_carry(source, out):
    (source / "trainer_state.json").write_text('{"global_step": 5, "max_steps": 5}')
    assert tiny.convert(source, out, init="rms").resume is None
    assert not (out / "trainer_state.json").exists()


def test_the_plan_counts_the_state(checkpoint, source, out):
    more = tiny.convert(checkpoint, out, dry_run=True).disk_bytes - tiny.convert(source, out, dry_run=True).disk_bytes
    assert more == pytest.approx((checkpoint / "optimizer.pt").stat().st_size, rel=0.1)
