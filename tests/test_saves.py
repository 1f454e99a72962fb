"""Distributed checkpoints and torch.save dicts under a script's own keys."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import loops
import pytest
import resuming
import tiny
import torch
import torch.distributed.checkpoint as dcp

import qkconvert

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
    recipe = Path(__file__).parent / "stored/v1/recipe.yaml"
    report, _ = loops.rescue_and_compare(loops.Loop, tiny.model(), tmp_path, recipe=recipe)
    assert report.healing


@pytest.mark.slow
def test_sharded_loops_resume_on_two_processes(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(
        [*launch, loops.__file__, tmp_path], env=environment, capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stderr[-6000:]
    print(done.stdout)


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
    with pytest.raises(qkconvert.InputError, match=r"\['app'\]\['net'\] holds other weights than model.safetensors"):
        convert()


def test_a_final_model_is_not_mixed_up_with_the_checkpoints_beside_it(tmp_path, convert):
    loop = saved_by(loops.Loop, tmp_path / "saved/step-2")
    with pytest.raises(qkconvert.InputError, match="qkconvert rescue"):
        convert()
    loop.model.save_pretrained(tmp_path / "saved")
    assert convert().resume is None


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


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
    ],
)
def test_what_cannot_be_read_is_refused(tmp_path, convert, spoil, cause):
    saved_by(loops.Loop, tmp_path / "saved")
    spoil(tmp_path / "saved")
    with pytest.raises(qkconvert.InputError, match=cause):
        convert()
    assert not (tmp_path / "saved/sprung").exists()
