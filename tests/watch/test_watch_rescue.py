"""LogitWatch(rescue=True): a run whose logits explode goes on converted, and survives a restart."""

import copy
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import resuming
import tiny
import torch
import transformers
from test_watch import true_peaks

import qkconvert
from qkconvert.live import swapping
from qkconvert.watch import rescue
from qkconvert.watch.trigger import Trigger

TEXT = (Path(qkconvert.__file__).parent / "data/samples/prose.txt").read_text("utf-8")
WINDOWS = torch.tensor(tiny.tokenizer()(TEXT[:20_000]).input_ids).unfold(0, 64, 64)
ROWS = [{"input_ids": ids, "labels": ids} for ids in WINDOWS]
ARGUMENTS = {"max_steps": 8, "learning_rate": 1e-4, "per_device_train_batch_size": 16, "weight_decay": 0.1}
ARGUMENTS |= {"save_steps": 2, "use_cpu": True, "report_to": [], "disable_tqdm": True}
EXPLOSION = 3  # the step


def explode(model, factor=300):
    for name, parameter in model.named_parameters():
        has_norms = hasattr(model.get_decoder().layers[0].self_attn, "q_norm")
        if name.endswith("1.self_attn.q_norm.weight" if has_norms else "1.self_attn.q_proj.weight"):
            parameter.data.mul_(factor)


class Explosion(transformers.TrainerCallback):
    def __init__(self, *steps):
        self.steps = steps

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step in self.steps:
            explode(model)


def calm(family="llama"):
    model = tiny.model(family, use_cache=False)
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= 0.2
    return model


def script(out, model=None, explosions=(EXPLOSION,), optimizer=None, **changes):
    """A user's script, which always builds the source."""
    model = calm() if model is None else model
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(out, **ARGUMENTS | changes),
        data_collator=transformers.default_data_collator,
        train_dataset=ROWS,
        eval_dataset=ROWS[:4],
        processing_class=tiny.tokenizer(),
        optimizers=(optimizer and optimizer(model), None),
        callbacks=[Explosion(*explosions), qkconvert.LogitWatch(every=2, rescue=True)],
    )


def run(*arguments, resume=None, **options):
    trainer = script(*arguments, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def rescues(trainer):
    return [entry["step"] for entry in trainer.state.log_history if "rescue/ceiling" in entry]


def assert_same_weights(one, other):
    assert type(one) is type(other)
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run(tmp_path_factory.mktemp("whole"))


def test_the_run_goes_on_under_a_cap_and_its_gains_train(whole):
    assert rescues(whole) == [4]
    peaks = {entry["step"]: entry.get("attention/max_logit") for entry in reversed(whole.state.log_history)}
    assert peaks[4] > 200
    assert max(true_peaks(whole.model, WINDOWS[:4])) < 100

    before, after = (tiny.load(Path(whole.args.output_dir, f"checkpoint-{step}")) for step in (4, 8))
    assert type(after) is transformers.Qwen3ForCausalLM
    assert torch.equal(tiny.logits(after), tiny.logits(whole.model))
    for name, parameter in after.named_parameters():
        assert torch.equal(parameter, before.get_parameter(name)) == name.endswith("o_proj.bias"), name


@pytest.mark.parametrize(("step", "restore"), [(4, False), (6, True)], ids=["at", "after"])
def test_the_same_script_reaches_the_same_end_after_a_kill(whole, tmp_path, step, restore):
    checkpoint = f"{whole.args.output_dir}/checkpoint-{step}"
    again = run(tmp_path, resume=checkpoint, restore_callback_states_from_checkpoint=restore)
    assert rescues(again) == [4]
    assert_same_weights(again.model, whole.model)
    assert again.model.config.to_dict() == whole.model.config.to_dict()


def test_a_restart_from_before_the_rescue_is_rescued_again(whole, tmp_path):
    again = run(tmp_path, resume=f"{whole.args.output_dir}/checkpoint-2", max_steps=5)
    assert rescues(again) == [4]


def test_an_interrupted_trainer_does_not_resume_from_before_its_rescue(tmp_path):
    class Interruption(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 4:
                raise KeyboardInterrupt

    trainer = script(tmp_path, save_only_model=True)  # or the old optimizer's state would fail to load first
    trainer.add_callback(Interruption)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    with pytest.raises(qkconvert.InputError, match="checkpoint-2 is from before the conversion"):
        trainer.train(resume_from_checkpoint=True)


def test_a_restart_that_cannot_be_arranged_names_the_line_to_change(whole, tmp_path):
    model = calm()
    model.model.layers[0].mlp = torch.nn.Sequential(model.model.layers[0].mlp)
    with pytest.raises(qkconvert.InputError, match=r'from_pretrained\(".*checkpoint-6"\)'):
        run(tmp_path, model, resume=f"{whole.args.output_dir}/checkpoint-6")


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_a_restart_loads_every_weight_of_other_families(tmp_path, family):
    first = run(tmp_path, calm(family), max_steps=6)
    again = run(tmp_path, calm(family), max_steps=6, resume=str(tmp_path / "checkpoint-4"))
    assert rescues(first) == [4]
    assert_same_weights(again.model, first.model)
    assert not any(bias.any() for name, bias in again.model.named_parameters() if name.endswith("o_proj.bias"))


def with_frozen_norms():
    model = calm()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("norm" not in name)
    return model


@pytest.mark.parametrize(
    ("build", "optimizer"),
    [(calm, lambda model: torch.optim.AdamW(model.parameters(), lr=1e-4)), (with_frozen_norms, None)],
    ids=["own-optimizer", "frozen-norms"],
)
def test_a_restart_rebuilds_the_groups_that_were_saved(tmp_path, build, optimizer):
    first = run(tmp_path, build(), optimizer=optimizer, max_steps=6)
    again = run(tmp_path, build(), optimizer=optimizer, max_steps=6, resume=str(tmp_path / "checkpoint-4"))
    assert rescues(first) == [4]
    assert_same_weights(again.model, first.model)


def test_gains_that_grow_too_far_are_cooled_again(tmp_path):
    trainer = run(tmp_path, explosions=(1, 5), bf16=True)
    assert rescues(trainer) == [2, 6]
    assert max(true_peaks(tiny.load(tmp_path / "checkpoint-8"), WINDOWS[:4])) < 100


def test_a_healthy_run_is_never_touched(tmp_path):
    watched, unwatched = script(tmp_path, explosions=()), script(tmp_path, explosions=())
    unwatched.remove_callback(qkconvert.LogitWatch)
    for trainer in (watched, unwatched):
        trainer.train()
    assert_same_weights(watched.model, unwatched.model)


@pytest.mark.parametrize("fault", ["check", "crash"])
def test_a_rescue_that_fails_leaves_the_run_unchanged(tmp_path, monkeypatch, capsys, fault):
    if fault == "check":
        monkeypatch.setattr(rescue, "OPTIONS", rescue.OPTIONS.model_copy(update={"max_kl": 0}))
    else:
        monkeypatch.setattr(swapping, "_prove_norms_run", lambda *_: 1 / 0)
    watched, unwatched = script(tmp_path, max_steps=5), script(tmp_path, max_steps=5)
    unwatched.remove_callback(qkconvert.LogitWatch)
    for trainer in (watched, unwatched):
        trainer.train()
    assert_same_weights(watched.model, unwatched.model)
    assert "The rescue at step 4 failed, so the run goes on unchanged" in capsys.readouterr().err


def test_earlier_checkpoints_are_kept_and_the_best_is_never_the_sources(tmp_path):
    trainer = script(tmp_path, eval_strategy="steps", eval_steps=2, save_total_limit=1, metric_for_best_model="rank")
    trainer.args.load_best_model_at_end = True
    trainer.compute_metrics = lambda _: {"rank": -trainer.state.global_step}  # each is worse than the last
    trainer.train()
    assert_same_weights(trainer.model, tiny.load(tmp_path / "checkpoint-4"))
    assert not (tmp_path / "checkpoint-2").exists()
    assert type(tiny.load(tmp_path / "_before-rescue/checkpoint-2")) is transformers.LlamaForCausalLM
    assert (tmp_path / "_before-rescue/checkpoint-2/optimizer.pt").exists()


def test_kept_checkpoints_are_not_pushed_and_outlast_a_run_that_is_rolled_back(tmp_path):
    first = run(tmp_path, explosions=(5,), save_total_limit=2, max_steps=10)
    assert (rescues(first), first.args.save_total_limit, resuming.pushed(tmp_path)) == ([6], 2, [])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["_before-rescue", "checkpoint-10", "checkpoint-8"]
    kept = tiny.contents(tmp_path / "_before-rescue")
    assert {name.partition("/")[0] for name in kept} == {"checkpoint-2", "checkpoint-4"}
    assert all(path.stat().st_nlink == 1 for path in tmp_path.rglob("*") if path.is_file())

    run(tmp_path, explosions=(5,), save_total_limit=1, resume=str(tmp_path / "_before-rescue/checkpoint-2"))
    assert kept.items() <= tiny.contents(tmp_path / "_before-rescue").items()


def test_a_restart_goes_on_keeping_them(tmp_path):
    run(tmp_path, save_total_limit=3, max_steps=5)
    assert (tmp_path / "checkpoint-2").exists()
    run(tmp_path, save_total_limit=3, resume=True)
    assert type(tiny.load(tmp_path / "_before-rescue/checkpoint-2")) is transformers.LlamaForCausalLM


def born_hot():
    model = calm()
    explode(model, 180)
    return model


def test_a_model_that_came_with_high_logits_is_rescued_only_if_they_grow(tmp_path, capsys):
    stable = run(tmp_path, born_hot(), explosions=(), max_steps=4)
    assert min(resuming.logged(stable, "attention/max_centred_logit")) > 200
    assert "rescued only if they double" in capsys.readouterr().err
    restarted = run(tmp_path, born_hot(), explosions=(7,), max_steps=10, resume=True)
    assert rescues(restarted) == [8]


def test_a_run_that_resumes_already_exploded_is_rescued(tmp_path):
    unwatched = script(tmp_path, born_hot(), explosions=(), max_steps=2)
    unwatched.remove_callback(qkconvert.LogitWatch)
    unwatched.train()
    assert rescues(run(tmp_path, explosions=(), max_steps=6, resume=True)) == [4]


@pytest.mark.parametrize("tokenizer", [None, tiny.tokenizer()], ids=["ids-alone", "tokenizer"])
def test_a_plain_loop(tokenizer):
    model = calm().train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    watch = qkconvert.LogitWatch(every=2, rescue=True).start(model, optimizer, tokenizer)
    logged = {}
    for step, ids in enumerate(WINDOWS.split(16)[:6], start=1):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == EXPLOSION:
            explode(model)
        before, random_state = copy.deepcopy(model), torch.get_rng_state()
        logged[step] = watch.step(step, {"input_ids": ids})
        assert torch.equal(torch.get_rng_state(), random_state)
        assert model(ids, labels=ids).loss < before(ids, labels=ids).loss + 0.05
    assert [step for step, figures in logged.items() if "rescue/ceiling" in figures] == [4]
    assert max(true_peaks(model, WINDOWS[:4])) < 100 < logged[4]["rescue/max_logit_before"]
    assert optimizer.state[model.model.layers[0].self_attn.q_norm.weight]["step"] == 6


def test_a_run_that_cannot_be_rescued_is_told_so_at_its_start(capsys):
    model = peft.get_peft_model(calm(), peft.LoraConfig())
    watch = qkconvert.LogitWatch(every=1, rescue=True).start(model, torch.optim.AdamW(model.parameters()))
    assert "can't rescue this run, and will only watch it. The model has PEFT adapters" in capsys.readouterr().err
    assert watch.step(1, {"input_ids": tiny.IDS})


def test_a_run_that_copies_its_weights_to_a_server_is_only_watched(tmp_path, capsys):
    trainer = script(tmp_path, max_steps=5, save_strategy="no")
    trainer.args.use_vllm = True
    trainer.train()
    assert not rescues(trainer)
    assert "With use_vllm, the weights are copied" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("peaks", "cap", "due"),
    [
        ([20, 90, 110], None, [3]),
        ([130, 150, 210], None, [3]),  # a pretrained model that rests above 100
        ([5000], None, [1]),
        ([15, 90, 110], 20, [3]),
        ([140, 250, 310], 200, [3]),
    ],
)
def test_when_a_rescue_is_due(peaks, cap, due):
    model, trigger = tiny.model(qk_norm_cooling=cap and {"max_logit": cap}), Trigger(every=1)
    figures = [{"attention/max_logit": peak, "attention/max_centred_logit": peak} for peak in peaks]
    assert [step for step, each in enumerate(figures, 1) if trigger.is_due(step, each, model)] == due


def test_failures_are_tried_again_less_and_less_often():
    model, trigger, tries = tiny.model(), Trigger(every=10), []
    for step in range(10, 200, 10):
        if trigger.is_due(step, {"attention/max_centred_logit": 999}, model):
            tries.append(step)
            trigger.note_failure(step)
    assert tries == [10, 20, 40, 80, 160]


def on_two_processes(*arguments):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launch, Path(__file__).with_name("rescued_ranks.py"), *arguments], check=True, timeout=900)


def test_under_ddp(tmp_path):
    on_two_processes("ddp", tmp_path)


SLOW = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("FULL_STATE_DICT", "zero2", "zero3")]


@pytest.mark.parametrize("sharding", ["SHARDED_STATE_DICT", *SLOW])
def test_a_sharded_run_needs_only_its_restart(tmp_path, sharding):
    on_two_processes(sharding, tmp_path)
