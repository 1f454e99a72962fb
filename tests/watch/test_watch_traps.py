"""What a script written for the source gets wrong on the converted model."""

import shutil

import peft
import pytest
import tiny
import torch
import torch.distributed.checkpoint as dcp
import transformers
from test_watch_trainer import ROWS, assert_same_run, trained, trainer_of

import qkconvert
from qkconvert.watch.traps import refuse_mismatched_checkpoint

SAVING = {"save_strategy": "steps", "save_steps": 2}


def output_biases(model):
    return torch.cat([bias for name, bias in model.named_parameters() if "o_proj" in name and "bias" in name])


@pytest.mark.parametrize(
    ("named", "style"), [("LlamaForCausalLM", "qwen3"), ("LlamaForCausalLM", "cosine"), ("Qwen3ForCausalLM", "cosine")]
)
def test_a_class_that_drops_the_norms(converted_of, tmp_path, named, style):
    config = transformers.AutoConfig.from_pretrained(converted_of(style=style))  # as axolotl passes it
    config.mlp_bias = False
    model = getattr(transformers, named).from_pretrained(converted_of(style=style), config=config)
    with pytest.raises(qkconvert.InputError, match=f"loaded as {named}.*AutoModelForCausalLM"):
        trained(model, tmp_path)
    with pytest.raises(qkconvert.InputError, match=f"loaded as {named}"):
        qkconvert.LogitWatch().start(model, torch.optim.SGD(model.parameters()))
    assert trained(tiny.load(converted_of(style=style)), tmp_path).state.global_step == 4


@pytest.fixture(scope="module")
def run(source_of, tmp_path_factory):
    """A source's run, and beside its last checkpoint a converted one at the same step."""
    folder = tmp_path_factory.mktemp("run")
    trained(tiny.load(source_of()), folder, every=None, max_steps=2, **SAVING)
    tiny.tokenizer().save_pretrained(folder / "checkpoint-2")
    bare = shutil.copytree(folder / "checkpoint-2", folder / "bare", ignore=shutil.ignore_patterns("*.pt", "*.pth"))
    (bare / "trainer_state.json").unlink()
    tiny.convert(bare, folder / "rescued")
    for copy in ("bare", "rescued"):
        shutil.copy(folder / "checkpoint-2" / "trainer_state.json", folder / copy)
    return folder


@pytest.mark.parametrize("checkpoint", [True, "checkpoint-2", "bare"], ids=["last", "with-optimizer", "without"])
def test_resuming_from_the_sources_checkpoint(run, checkpoint):
    trainer = trainer_of(tiny.load(run / "rescued"), run)
    with pytest.raises(qkconvert.InputError, match="old q and k under the new norms"):
        trainer.train(resume_from_checkpoint=checkpoint is True or str(run / checkpoint))


def test_the_rescued_run_resumes_from_any_of_its_own_checkpoints(run, tmp_path):
    whole = trained(tiny.load(run / "rescued"), tmp_path, resume=run / "rescued", max_steps=6, **SAVING)
    for start in (run / "rescued", tmp_path / "checkpoint-4"):
        assert_same_run(whole, trained(tiny.load(start), tmp_path, resume=tmp_path / "checkpoint-4", max_steps=6))


def test_resuming_the_sources_model_from_the_rescue(run, tmp_path):
    with pytest.raises(qkconvert.InputError, match=r"Load the model from .*rescued too"):
        trained(tiny.load(run / "bare"), tmp_path, resume=run / "rescued")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "save",
    [
        lambda model, folder: model.save_pretrained(folder, max_shard_size="20KB"),
        lambda model, folder: torch.save(model.state_dict(), folder / "pytorch_model_fsdp.bin"),
        lambda model, folder: dcp.save({"model": model.state_dict()}, checkpoint_id=folder / "pytorch_model_fsdp_0"),
    ],
    ids=["shards", "fsdp-full", "fsdp-sharded"],
)
def test_each_form_of_checkpoint_is_told_apart(converted_of, tmp_path, save):
    model = tiny.load(converted_of())
    for name, saved in (("old", tiny.model()), ("new", model)):
        (tmp_path / name).mkdir()
        save(saved, tmp_path / name)
    refuse_mismatched_checkpoint(model, tmp_path / "new")
    with pytest.raises(qkconvert.InputError, match="before the conversion"):
        refuse_mismatched_checkpoint(model, tmp_path / "old")


def test_resuming_from_the_sources_adapter(source_of, converted_of, tmp_path):
    def adapted(folder):
        return peft.get_peft_model(tiny.load(folder), peft.LoraConfig())

    trained(adapted(source_of()), tmp_path / "old", **SAVING)
    with pytest.raises(qkconvert.InputError, match="before the conversion"):
        trained(adapted(converted_of()), tmp_path, resume=tmp_path / "old" / "checkpoint-2")
    whole = trained(adapted(converted_of()), tmp_path, **SAVING)
    assert_same_run(whole, trained(adapted(converted_of()), tmp_path, resume=tmp_path / "checkpoint-2"))


@pytest.mark.parametrize("style", ["qwen3", "cosine"])
def test_gains_under_weight_decay(converted_of, tmp_path, capsys, style):
    model = tiny.load(converted_of(style=style))
    trained(model, tmp_path, weight_decay=0.1, max_steps=1)
    assert "weight decay" not in capsys.readouterr().err
    trainer = trainer_of(model, tmp_path, max_steps=1)
    trainer.optimizer = torch.optim.AdamW(model.parameters())
    trainer.train()
    assert capsys.readouterr().err.count("under weight decay") == 1


def test_a_qwen2s_output_bias_is_as_if_frozen(converted_of, tmp_path):
    frozen = tiny.load(converted_of("qwen2"))
    for layer in frozen.model.layers:
        layer.self_attn.o_proj.bias.requires_grad_(False)
    held = trained(tiny.load(converted_of("qwen2")), tmp_path).model
    assert not output_biases(held).any()
    torch.testing.assert_close(held.state_dict(), trained(frozen, tmp_path, every=None).model.state_dict())


def test_its_optimizer_state_loads_with_or_without_the_callback(converted_of, tmp_path):
    trained(tiny.load(converted_of("qwen2")), tmp_path, **SAVING)
    checkpoint = tmp_path / "checkpoint-2"
    assert not output_biases(trained(tiny.load(checkpoint), tmp_path, resume=checkpoint).model).any()
    assert output_biases(trained(tiny.load(checkpoint), tmp_path, every=None, resume=checkpoint).model).any()


def test_a_plain_loop_holds_it_against_stored_moments(converted_of):
    model = tiny.load(converted_of("qwen2"))
    optimizer, batch = torch.optim.AdamW(model.parameters()), {key: ids[None] for key, ids in ROWS[0].items()}
    model(**batch).loss.backward()
    watch = qkconvert.LogitWatch().start(model, optimizer)
    optimizer.step()
    watch.step(1, batch)
    assert not output_biases(model).any()


@pytest.mark.parametrize(
    ("family", "untrained", "moves"), [("llama", False, True), ("llama", True, True), ("qwen2", True, False)]
)
def test_a_real_output_bias_goes_on_training(tmp_path, family, untrained, moves):
    source = tiny.save(tmp_path / "source", family, **{"attention_bias": True} if family == "llama" else {})
    if untrained:
        tiny.edit_tensors(source, lambda stored: [stored[name].zero_() for name in stored if name.endswith("bias")])
    tiny.convert(source, tmp_path / "out")
    model = tiny.load(tmp_path / "out")
    before = output_biases(model)
    assert bool((output_biases(trained(model, tmp_path / "run").model) != before).any()) == moves
