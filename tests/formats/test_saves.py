"""Distributed checkpoints and torch.save dicts under a script's own keys."""

import os
import pickle
import shutil

import accelerate
import loops
import pytest
import resuming
import tiny
import torch
import torch.distributed.checkpoint as dcp
from torch.optim.swa_utils import AveragedModel

import qkconvert
from qkconvert.formats.distributed import Layout, write_sharded
from qkconvert.lazy import Lazy

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
Q, UP = "model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def convert(source_of, tmp_path, out):
    """Convert the folder `saved`, which has no config or tokenizer."""
    borrowed = {"config": source_of(), "tokenizer": source_of()}
    return lambda to=out, **options: tiny.convert(tmp_path / "saved", to, **borrowed | options)


def saved_by(kind, folder, model=None):
    loop = kind(model or tiny.model())
    loop.train(2)
    loop.save(folder)
    return loop


@pytest.mark.parametrize("kind", [loops.Loop, loops.Flat, loops.Apart, loops.OneFile, loops.Numbered])
def test_a_loop_resumes(tmp_path, kind):
    report, _ = loops.rescue_and_compare(kind, tiny.model("qwen2", tie_word_embeddings=True), tmp_path)
    assert (report.resume.saved_by, report.resume.step) == ("script", loops.SAVED)
    assert (report.resume.parts, report.resume.lost) == (["step", "optimizer", "schedule", "data_loader"], [])


@pytest.mark.parametrize("family", ["mixtral", "phi3"])
def test_fused_weights_resume(tmp_path, convert, out, source_of, family):
    saved_by(loops.Loop, tmp_path / "saved", tiny.model(family))
    convert(config=source_of(family))
    converted = tiny.load(out)
    resumed = loops.Loop(type(converted)(converted.config))
    resumed.load(out)
    torch.testing.assert_close(resumed.model.state_dict(), converted.state_dict(), rtol=0, atol=0)


def test_the_healed_weights_are_the_ones_that_resume(tmp_path):
    recipe = tiny.STORED / "v1/recipe.yaml"
    report, _ = loops.rescue_and_compare(loops.Loop, tiny.model(), tmp_path, recipe=recipe)
    assert report.healing


def test_tensors_that_were_cut_by_rows_and_columns_are_joined(tmp_path, convert, out):
    class Quarters(dcp.DefaultSavePlanner):
        """As under tensor parallelism."""

        def create_local_plan(self):
            plan = super().create_local_plan()
            (whole,) = [item for item in plan.items if item.index.fqn == UP]
            plan.items.remove(whole)
            for offsets in map(torch.Size, [(0, 0), (24, 16), (24, 0), (0, 16)]):
                chunk = dcp.ChunkStorageMetadata(offsets, torch.Size([24, 16]))
                data = dcp.planner.TensorWriteData(chunk, whole.tensor_data.properties, whole.tensor_data.size)
                index = dcp.metadata.MetadataIndex(UP, offsets)
                plan.items.append(dcp.WriteItem(index, dcp.planner.WriteItemType.SHARD, tensor_data=data))
            return plan

        def lookup_object(self, index):
            if index.fqn != UP:
                return super().lookup_object(index)
            row, column = index.offset
            return weights[UP][row : row + 24, column : column + 16]

    weights = tiny.model().state_dict()
    dcp.save(weights, checkpoint_id=tmp_path / "saved", planner=Quarters())
    convert()
    assert torch.equal(tiny.tensors(out)[UP], weights[UP])
    loaded = {UP: torch.empty(48, 32)}
    dcp.load(loaded, checkpoint_id=out)
    assert torch.equal(loaded[UP], weights[UP])


def test_running_again_gives_the_same_bytes(tmp_path, convert, out):
    saved_by(loops.Flat, tmp_path / "saved")
    convert()
    first = tiny.contents(out)
    convert(overwrite=True)
    assert tiny.contents(out) == first


def test_fp32_weights_beside_a_bf16_export_keep_their_precision(tmp_path, convert, out):
    loop = saved_by(loops.OneFile, tmp_path / "saved")
    before = torch.load(tmp_path / "saved/ckpt.pt")["model"]
    loop.model.bfloat16().save_pretrained(tmp_path / "saved")
    convert()
    after = torch.load(out / "ckpt.pt")["model"]
    assert {tensor.dtype for tensor in after.values()} == {torch.float32}
    assert torch.equal(after[UP], before[UP])
    assert torch.equal(after[Q], tiny.tensors(out)[Q].float())


def test_the_wrappers_inside_a_name_are_kept(tmp_path, convert, out):
    def compiled(model):
        for number, layer in enumerate(model.model.layers):
            wrapper = model.model.layers[number] = torch.nn.Module()
            wrapper._orig_mod = layer
        return model

    model = tiny.model()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    resuming.step(model, optimizer)
    (tmp_path / "saved").mkdir()
    torch.save([compiled(model).state_dict(), optimizer.state_dict()], tmp_path / "saved/last.pth")
    convert()
    compiled(tiny.load(out)).load_state_dict(torch.load(out / "last.pth")[0], strict=True)


def test_state_from_another_step_than_the_model_is_refused(tmp_path, convert):
    loop = saved_by(loops.Loop, tmp_path / "saved")
    loop.train(1)
    loop.model.save_pretrained(tmp_path / "saved")
    with pytest.raises(qkconvert.InputError, match=r"\['app'\]\['net'\] holds other weights than the model's own"):
        convert()


def test_a_scripts_notes_and_other_files_are_kept(tmp_path, convert, out):
    saved_by(loops.OneFile, tmp_path / "saved")
    torch.save(torch.get_rng_state(), tmp_path / "saved/rng_rank0.pt")
    (tmp_path / "saved/meta.json").write_text('{"tokens_seen": 4096}')
    (tmp_path / "saved/train.txt").write_text("private text")
    assert {"random_state", "other"} <= set(convert().resume.parts)
    before, after = tiny.contents(tmp_path / "saved"), tiny.contents(out)
    assert {name for name in before if after.get(name) == before[name]} == {"rng_rank0.pt", "meta.json"}


def test_a_final_model_is_not_mixed_up_with_the_checkpoints_beside_it(tmp_path, convert):
    loop = saved_by(loops.Loop, tmp_path / "saved/step-2")
    with pytest.raises(qkconvert.InputError, match="qkconvert rescue"):
        convert()
    loop.model.save_pretrained(tmp_path / "saved")
    assert convert().resume is None


def test_several_optimizers_and_models_under_accelerate(tmp_path, convert, out, source_of):
    def prepared(model):
        inner = [p for p in model.model.layers.parameters() if p.ndim == 2]
        outer = [p for p in model.parameters() if all(p is not matrix for matrix in inner)]
        optimizers = [torch.optim.AdamW(group, weight_decay=0) for group in (inner, outer)]
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.prepare(model, *optimizers, probe := torch.nn.Linear(3, 1))
        return accelerator, optimizers, probe

    def moments(model, optimizers):
        return {name: state for each in optimizers for name, state in resuming.moments(model, each).items()}

    accelerator, optimizers, probe = prepared(model := tiny.model())
    model(tiny.IDS, labels=tiny.IDS).loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    accelerator.save_state(tmp_path / "saved")
    assert convert().resume.parts == ["optimizer", "random_state", "other_models"]
    accelerator, resumed, other_probe = prepared(converted := tiny.load(out))
    accelerator.load_state(out)
    resuming.assert_carried(moments(model, optimizers), moments(converted, resumed))
    assert torch.equal(other_probe.weight, probe.weight)
    tiny.convert(source_of(), tmp_path / "plain")
    assert tiny.contents(out / "_model").keys() <= tiny.contents(tmp_path / "plain").keys()  # safe to upload whole
    assert torch.equal(tiny.logits(tiny.load(out / "_model")), tiny.logits(converted))


class Shadows:
    """An EMA as diffusers and torch-ema keep one: a list in the order of the parameters."""

    def __init__(self, model):
        self.saved = {"decay": 0.999, "shadow_params": [parameter.detach().clone() for parameter in model.parameters()]}

    def state_dict(self):
        return self.saved

    def load_state_dict(self, saved):
        self.saved = saved


def test_averages_that_accelerate_saved_get_the_new_q_and_k(tmp_path, convert, out):
    def prepared(model):
        accelerator = accelerate.Accelerator(cpu=True)
        _, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), weight_decay=0))
        averages = AveragedModel(model), Shadows(model)
        accelerator.register_for_checkpointing(*averages)
        return accelerator, optimizer, *averages

    accelerator, optimizer, average, _ = prepared(model := tiny.model())
    resuming.step(model, optimizer)
    accelerator.save_state(tmp_path / "saved")
    assert "weight_copies" in convert().resume.parts
    converted = tiny.load(out)
    accelerator, _, resumed, shadows = prepared(type(converted)(converted.config))
    accelerator.load_state(out)
    assert torch.equal(resumed.module.get_parameter(UP), average.module.get_parameter(UP))
    assert tiny.kl(average.module, resumed.module) < 0.1
    torch.testing.assert_close(shadows.saved["shadow_params"], list(resumed.module.parameters()), rtol=0, atol=0)


def test_an_average_and_a_teacher_in_a_scripts_own_dict(tmp_path, convert, out):
    before = tiny.model().state_dict()
    saved_by(loops.OneFile, tmp_path / "saved")
    path = tmp_path / "saved/ckpt.pt"
    torch.save(torch.load(path) | {"slow": before, "teacher": before}, path)
    assert {"weight_copies", "other_models"} <= set(convert().resume.parts)
    after = torch.load(out / "ckpt.pt")
    torch.testing.assert_close(after["teacher"], before, rtol=0, atol=0)
    assert after["slow"].keys() >= dict(tiny.load(out).named_parameters()).keys()
    assert torch.equal(after["slow"][UP], before[UP])
    assert (after["slow"][Q] - after["model"][Q]).norm() < 0.1 * (before[Q] - after["model"][Q]).norm()


def test_what_may_be_the_old_q_is_never_passed_on(tmp_path, convert, out):
    loop = saved_by(loops.OneFile, tmp_path / "saved")
    torch.save({"unnamed": loop.model.get_parameter(Q)}, tmp_path / "saved/lookahead.pt")
    with pytest.raises(qkconvert.InputError, match=r"lookahead\.pt holds matrices of the shape of q"):
        convert()
    resume = convert(allow_state_loss=True).resume
    assert (resume.parts, resume.lost[0].part) == (["step", "optimizer", "schedule", "data_loader"], "weight_copies")
    assert not (out / "lookahead.pt").exists()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def saved_again(folder, moment=torch.clone, **options):
    shutil.rmtree(folder)
    model = tiny.model()
    states = {name: {"exp_avg": moment(p.detach())} for name, p in model.named_parameters()}
    optimizer = {"state": states, "param_groups": [{"lr": 0.1, "params": list(states)}]}
    dcp.save(
        {"model": model.state_dict(), "optimizer": optimizer}, storage_writer=dcp.FileSystemWriter(folder, **options)
    )


def as_safetensors(folder):
    saved_again(folder, serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS)


class Quantized(torch.Tensor):
    """Stands for torchao's state."""


def with_a_tensor_subclass(folder):
    saved_again(folder, lambda tensor: tensor.clone().as_subclass(Quantized))


def with_one_ranks_file_twice(folder):
    weights = {name: Lazy.of(tensor) for name, tensor in tiny.model().state_dict().items()}
    shutil.rmtree(folder)
    write_sharded({"model": weights}, folder, Layout(set(), chunks=2))
    shutil.copyfile(folder / "__0_0.distcp", folder / "__1_0.distcp")


def with_torchtitans_names(folder):
    for path in folder.iterdir():
        path.unlink()
    weights = {"tok_embeddings.weight": torch.ones(264, 32), "layers.0.attention.wq.weight": torch.ones(64, 32)}
    dcp.save(weights, checkpoint_id=folder)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: next(folder.glob("*.distcp")).unlink(), "missing or truncated"),
        (lambda folder: (folder / ".metadata").unlink(), "hidden .metadata"),
        (lambda folder: (folder / ".metadata").write_bytes(pickle.dumps(Trap(folder / "sprung"))), "unsafe"),
        (lambda folder: torch.save(tiny.model().state_dict(), folder / "best.pt"), "several models"),
        (with_torchtitans_names, "torchtitan's"),
        (as_safetensors, "is whole, but its tensors are stored as safetensors"),
        (with_a_tensor_subclass, "is whole, but holds tensors of test_saves.Quantized.*--allow-state-loss"),
        (with_one_ranks_file_twice, "__1_0.distcp is a copy of __0_0.distcp"),
    ],
)
def test_what_cannot_be_read_is_refused(tmp_path, convert, spoil, cause):
    saved_by(loops.Loop, tmp_path / "saved")
    spoil(tmp_path / "saved")
    with pytest.raises(qkconvert.InputError, match=cause):
        convert()
    assert not (tmp_path / "saved/sprung").exists()
