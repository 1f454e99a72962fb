"""Real DeepSpeed trains, its checkpoint is converted, and it resumes. resumed_deepspeed.py has the runs."""

import json
import random
import re
import shutil
import subprocess
import sys

import killing
import pytest
import tiny
import torch
from resumed_deepspeed import RUNS, SAVED

import qkconvert
from qkconvert.checkpoint.checkpoint import open_checkpoint
from qkconvert.formats.pickles.reader import read_pickle
from qkconvert.formats.pickles.writer import write_pickle

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
IN_CI = ("zero3-bf16", "zero2-fp16")
IN_FP32 = ("ddp", "zero1", "zero2", "zero3")
TAG = f"global_step{SAVED}"


def launch(folder, ranks, *names):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command = [*torchrun, tiny.SUPPORT / "resumed_deepspeed.py", folder, *names]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr[-6000:]
    return folder


def is_untouched(name):
    return not re.search(r"\.[qk]_(proj|norm)", name)


def assert_rescued(work):
    """Returns the most by which a loss of the rescued run is above the untouched run's."""
    run, seen = RUNS[work.name], torch.load(work / "seen.pt")
    before, after = seen["before"], seen["after"]
    assert after["rates"] == before["rates"]
    gap = max(new - old for old, new in zip(before["losses"], after["losses"], strict=True))
    assert gap < 0.05

    saved = tiny.load(work / "out", dtype=DTYPES[run.precision])
    assert {tensor.dtype for tensor in tiny.tensors(work / "out").values()} == {saved.dtype}
    assert any("q_norm" in name for name in after["state"])
    for name, weight in saved.named_parameters():
        state = after["state"][name]
        assert torch.equal(state["weight"], weight), name
        assert torch.equal(state.get("master", weight).to(weight.dtype), weight), name
        if name in before["state"] and is_untouched(name):
            torch.testing.assert_close(state, before["state"][name], rtol=0, atol=0)
        elif "master" in state and "q_proj.weight" in name and run.precision != "fp32" and not run.has_qk_norm:
            assert not torch.equal(state["master"], weight.float())  # it was never rounded
        elif "exp_avg_sq" in state and "_norm" in name:
            assert state["exp_avg_sq"].mean() > 0
    for name, gathered in after.get("zero_to_fp32", {}).items():
        assert torch.equal(gathered.to(saved.dtype), saved.get_parameter(name)), name
        if name in before["zero_to_fp32"] and is_untouched(name):
            assert torch.equal(gathered, before["zero_to_fp32"][name]), name
    return gap


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("deepspeed"), 2, *IN_CI)


@pytest.fixture
def stage_3(runs, tmp_path):
    """The Trainer's checkpoint, without gathered weights."""
    return shutil.copytree(runs / "zero3-bf16/first" / f"checkpoint-{SAVED}", tmp_path / "checkpoint")


@pytest.fixture
def stage_2(runs, tmp_path):
    """What engine.save_checkpoint wrote, with the config and the tokenizer."""
    folder = shutil.copytree(runs / "zero2-fp16/first" / f"checkpoint-{SAVED}", tmp_path / "stage-2")
    weights = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(runs / "zero2-fp16/base", folder, ignore=weights, dirs_exist_ok=True)


@pytest.mark.parametrize("name", IN_CI)
def test_a_run_is_rescued(runs, name):
    assert_rescued(runs / name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "names"),
    [
        (2, [name for name in RUNS if name not in IN_CI + IN_FP32]),
        (1, ["zero1", "zero3-bf16"]),
        (3, [*IN_CI, "zero2-bf16", "bf16-optimizer", "round-robin", "muon2", "8-bit"]),
    ],
)
def test_every_kind_of_run_is_rescued(tmp_path, ranks, names):
    launch(tmp_path, ranks, *names)
    for name in names:
        print(f"{name}, {ranks} ranks: the loss is at most {assert_rescued(tmp_path / name):.4f} higher")


@pytest.mark.slow
def test_zero_and_ddp_give_the_same_losses_after_a_rescue(tmp_path):
    launch(tmp_path, 2, *IN_FP32)
    for name in IN_FP32:
        print(f"{name}: the loss is at most {assert_rescued(tmp_path / name):.4f} higher")
    ddp, *stages = (torch.load(tmp_path / name / "seen.pt")["after"]["losses"] for name in IN_FP32)
    for losses in stages:
        assert losses == pytest.approx(ddp, abs=5e-5)


def deepspeeds_files(folder):
    return {path.name: path.read_bytes() for path in (folder / TAG).iterdir()}


def edit(folder, pattern, change):
    """Change the content of the files of the save that match."""
    for path in sorted((folder / TAG).glob(pattern)):
        content = read_pickle(path)
        change(content)
        write_pickle(content, folder / "edited")
        (folder / "edited").replace(path)


def test_another_process_writes_the_same_bytes_without_deepspeed(runs, stage_3, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    (stage_3 / "zero_to_fp32.py").write_text("raise SystemExit('This must not run.')")
    report = tiny.convert(stage_3, out)
    assert deepspeeds_files(out) == deepspeeds_files(runs / "zero3-bf16/out")
    assert {"optimizer", "master_weights", "schedule"} <= set(report.resume.parts)
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    assert not list(out.glob("*.tmp"))


@pytest.mark.slow
def test_a_kill_leaves_the_source_whole_and_the_same_partitions_come_after(runs, stage_3, out):
    before = tiny.contents(stage_3)
    calls = killing.run("convert", stage_3, out, tokens=tiny.TOKENS)
    for moment in random.Random(0).sample(range(1, calls), 8):
        shutil.rmtree(out)
        killing.run("convert", stage_3, out, kill_at=moment, tokens=tiny.TOKENS)
        assert not out.exists() or deepspeeds_files(out) == deepspeeds_files(runs / "zero3-bf16/out")
        killing.run("convert", stage_3, out, overwrite=out.exists(), tokens=tiny.TOKENS)
        assert deepspeeds_files(out) == deepspeeds_files(runs / "zero3-bf16/out")
        assert tiny.contents(stage_3) == before


def test_the_fit_starts_from_the_masters(runs, tmp_path, out):
    """It gives what DeepSpeed's own gathered fp32 weights give."""
    seen = torch.load(runs / "zero3-bf16/seen.pt")
    model = tiny.load(runs / "zero3-bf16/base")
    model.load_state_dict(seen["before"]["zero_to_fp32"])
    model.save_pretrained(tmp_path / "gathered")
    tiny.convert(tmp_path / "gathered", out, tokenizer=runs / "zero3-bf16/base")
    for name, weight in tiny.tensors(out).items():
        if "layers.1." in name:  # the first is frozen, and has no masters
            torch.testing.assert_close(seen["after"]["state"][name]["master"], weight, rtol=0, atol=1e-6)


def test_each_sub_group_counts_its_own_steps(runs):
    path = runs / "zero3-bf16/out" / TAG / "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"
    optimizer = read_pickle(path)["optimizer_state_dict"]["optimizer_state_dict"]
    assert len(optimizer["state"]) > len(optimizer["param_groups"])
    assert len({id(state["step"]) for state in optimizer["state"].values()}) == len(optimizer["state"])


def test_a_saves_own_folder_is_taken(runs, stage_2, out):
    """That is how to choose an earlier step than `latest`."""
    tiny.convert(stage_2 / TAG, out, config=stage_2, tokenizer=stage_2)
    assert (out / "latest").read_text() == "."
    whole = tiny.contents(runs / "zero2-fp16/out" / TAG)
    assert whole.items() <= tiny.contents(out).items()


def test_several_tags_are_a_run_and_a_lower_rate_reaches_every_rank(stage_2, out):
    (stage_2 / TAG).with_name("global_step10").mkdir()
    result = qkconvert.rescue(stage_2, out, learning_rate=1e-6, tokens=tiny.TOKENS)
    assert (result.out, (out / "latest").read_text()) == (str(out / TAG), TAG)
    for path in (out / TAG).glob("*optim_states.pt"):
        groups = read_pickle(path)["optimizer_state_dict"]["base_optimizer_state"]["param_groups"]
        assert 0 < groups[0]["lr"] <= 1.001e-6


def test_an_average_in_the_client_state_gets_the_new_weights(stage_3, out):
    name = "model.layers.0.self_attn.q_proj.weight"
    setting("*model*", ema={name: open_checkpoint(stage_3).tensors[name].load()})(stage_3)
    tiny.convert(stage_3, out)
    for path in (out / TAG).glob("*model_states.pt"):
        assert torch.equal(read_pickle(path)["ema"][name].load().bfloat16(), tiny.tensors(out)[name])


def with_json_as_a_path(folder):
    edit(folder, "*model_states.pt", lambda content: content.update(ds_config="ds.json"))


def test_round_robin_is_told_from_the_order(runs, stage_2, out):
    with_json_as_a_path(stage_2)
    tiny.convert(stage_2, out)
    ours, right = deepspeeds_files(out), deepspeeds_files(runs / "zero2-fp16/out")
    assert [name for name in right if ours[name] != right[name]] == ["mp_rank_00_model_states.pt"]


def test_an_unknown_sub_group_size_is_asked_for(runs, stage_3, out, refused):
    with_json_as_a_path(stage_3)
    assert "Copy the run's JSON into that folder as ds_config.json" in refused(stage_3, "--out", out)
    (stage_3 / "ds_config.json").write_text(json.dumps({"zero_optimization": RUNS["zero3-bf16"].zero}))
    tiny.convert(stage_3, out)
    ours, right = deepspeeds_files(out), deepspeeds_files(runs / "zero3-bf16/out")
    assert all(ours[name] == right[name] for name in right if "optim" in name)


def test_a_switch_is_read_as_deepspeed_reads_it(runs, stage_2, out):
    setting("*model_states.pt", ds_config={"zero_optimization": {"round_robin_gradients": "true"}})(stage_2)
    tiny.convert(stage_2, out)
    ours, right = deepspeeds_files(out), deepspeeds_files(runs / "zero2-fp16/out")
    assert all(ours[name] == right[name] for name in right if "optim" in name)


def test_an_order_that_does_not_place_the_gains_is_refused(stage_2, out, refused):
    def reverse(content):
        content["module"] = dict(reversed(content["module"].items()))

    edit(stage_2, "*model_states.pt", reverse)
    assert "an order of the script's own" in refused(stage_2, "--out", out)


def adding(file):
    def spoil(folder):
        (folder / TAG / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / TAG / file).touch()

    return spoil


def removing(pattern):
    return lambda folder: [path.unlink() for path in (folder / TAG).glob(pattern)]


def setting(pattern, **entries):
    return lambda folder: edit(folder, pattern, lambda content: content.update(entries))


def in_the_optimizer(pattern, change):
    def spoil(folder):
        edit(folder, pattern, lambda content: change(content["optimizer_state_dict"]["optimizer_state_dict"]))

    return spoil


def truncated(folder):
    [path] = (folder / TAG).glob("*rank_1*optim*")
    path.write_bytes(path.read_bytes()[:9000])


def with_another_save(folder):
    (folder / "latest").unlink()
    shutil.copytree(folder / TAG, folder / "global_step5")


def with_a_short_master(content):
    masters = content["optimizer_state_dict"]["fp32_flat_groups"]
    masters[0] = masters[0].flat(0, masters[0].numel - 1)


FAULTS = {
    "tensor parallelism (mp_rank_01": adding("mp_rank_01_model_states.pt"),
    "with tensor parallelism,": setting("*model_states.pt", mp_world_size=2),
    "pipeline parallelism (layer_01": adding("layer_01-model_00-model_states.pt"),
    "with pipeline parallelism,": setting("*model_states.pt", checkpoint_parallel_dimensions={"pp_degree": 2}),
    "expert parallelism": adding("layer_0_expert_1_mp_rank_00_model_states.pt"),
    "NVMe": adding("offloaded_tensors/rank0/1.tensor.swp"),
    "universal checkpoint": adding("zero/optimizer_state.pt"),
    "optim_states.pt for rank 1": removing("*rank_1*optim*"),
    "model_states.pt for rank 0": removing("*rank_0_mp*model*"),
    "no model_states file": removing("*model*"),
    "which hold the weights in stage 3": removing("*optim*"),
    "model_states.pt are from different steps": setting("*rank_1*model*", global_steps=5),
    "optim_states.pt are from different steps": in_the_optimizer(
        "*rank_1*optim*", lambda o: o["state"][0].update(step=5)
    ),
    "truncated": truncated,
    "is a copy of": lambda folder: shutil.copyfile(*sorted((folder / TAG).glob("*optim*"))[:2]),
    "other sizes": lambda folder: edit(folder, "*rank_1*optim*", with_a_short_master),
    "unfamiliar contents": setting("*optim*", optimizer_state_dict={}),
    "no value for each weight": in_the_optimizer("*optim*", lambda o: o["state"][0].update(factor=torch.ones(3, 3))),
    "not a copy of the model": setting("*model*", ema={"unnamed": torch.ones(48, 33)}),
    "names 'global_step5', which is not there": lambda folder: (folder / "latest").write_text("global_step5"),
    "2 of DeepSpeed's saves": with_another_save,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_what_cannot_be_written_again_is_refused_by_name(stage_3, out, refused, cause):
    FAULTS[cause](stage_3)
    assert cause in refused(stage_3, "--out", out)


def test_a_ranks_file_of_another_stage_is_named(stage_2, stage_3, out, refused):
    for into, other in ((stage_3, stage_2), (stage_2, stage_3)):
        own, foreign = (next((folder / TAG).glob("*rank_0*optim*")) for folder in (into, other))
        original = own.read_bytes()
        shutil.copyfile(foreign, own)
        assert "different stages of ZeRO" in refused(into, "--out", out)
        own.write_bytes(original)


def test_the_trainers_checkpoint_is_asked_for_in_place_of_its_part(stage_3, out, refused):
    assert "Pass the folder above it" in refused(
        stage_3 / TAG, "--out", out, "--config", stage_3, "--tokenizer", stage_3
    )


def test_gathered_weights_of_another_step_are_refused(runs, stage_3, out, refused):
    shutil.copy(runs / "zero3-bf16/base/model.safetensors", stage_3)
    assert "whose weights differ" in refused(stage_3, "--out", out)


def test_verify_reads_the_outputs_ordinary_files(runs, stage_3, out):
    shutil.copytree(runs / "zero3-bf16/out", out)
    assert qkconvert.verify(stage_3, out).passed
    model = tiny.load(out, dtype="auto")
    with torch.no_grad():
        model.model.norm.weight.neg_()
    model.save_pretrained(out)
    assert not qkconvert.verify(stage_3, out).passed
