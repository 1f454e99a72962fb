"""Short training runs of tiny models, to convert and resume."""

from argparse import Namespace

import numpy as np
import tiny
import torch
import transformers
from huggingface_hub import HfApi
from transformers import Trainer, TrainingArguments

import qkconvert

SAVED, STEPS = 3, 5
IDS = torch.randint(2, 258, (40, 24), generator=torch.Generator().manual_seed(0))

# The Trainer can't load a random state of its own that was saved under another major version of numpy.
_REBUILD_ARRAY = np.zeros(0).__reduce__()[0]
torch.serialization.add_safe_globals(
    [(_REBUILD_ARRAY, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
)
# An older Trainer on several CPU processes loads its optimizer to "cpu:0", which torch doesn't know.
torch.serialization.register_package(11, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None)


def trainer(model, folder, cls=Trainer, **arguments):
    settings = {"max_steps": STEPS, "save_steps": SAVED, "per_device_train_batch_size": 2, "logging_steps": 1}
    settings |= {"learning_rate": 1e-3, "weight_decay": 0.1, "use_cpu": True, "disable_tqdm": True}
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS]
    built = cls(model, TrainingArguments(folder, **settings | arguments), train_dataset=rows, eval_dataset=rows[:2])
    built.processing_class = tiny.tokenizer()
    built.remove_callback(transformers.PrinterCallback)
    return built


def pushed(output_dir):
    """The files that the Trainer's push_to_hub would send, by the hub client's own listing."""
    skipped = ["_*", "checkpoint-*"]
    return [add.path_in_repo for add in HfApi()._prepare_upload_folder_additions(output_dir, "", None, skipped)]


def logged(trained, key):
    return [entry[key] for entry in trained.state.log_history if key in entry]


def step(model, optimizer, ids=tiny.IDS):
    model(ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def moments(model, optimizer):
    """Each parameter's state, in full and by name."""
    return {
        name: {key: whole(t) for key, t in state.items()}
        for name, parameter in model.named_parameters()
        if (state := optimizer.state.get(parameter))
    }


class Witness(transformers.TrainerCallback):
    """How a run stands in the step after its checkpoint, whether it got there or resumed from there."""

    def on_step_begin(self, args, state, control, model, optimizer, **_):
        if state.global_step == SAVED:
            self.moments = moments(model, optimizer)
            self.weights = {name: whole(parameter.detach()) for name, parameter in model.named_parameters()}
            self.hook = model.register_forward_pre_hook(self.see_batch, with_kwargs=True)

    def see_batch(self, model, arguments, batch):
        self.batch, self.random_state = batch["input_ids"], torch.get_rng_state()
        self.hook.remove()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()


def assert_carried(before, after):
    """For two results of `moments`."""
    assert {name for name in after if "_norm." in name}
    for name, state in after.items():
        assert state["step"] == before["model.norm.weight"]["step"]
        if name in before and ("q_proj" in name or "k_proj" in name):
            assert not torch.equal(state["exp_avg"], before[name]["exp_avg"])
        elif name in before:
            torch.testing.assert_close(state, before[name], rtol=0, atol=0)
        else:
            assert not state["exp_avg"].any()
            assert state["exp_avg_sq"].mean() > 0
    assert before.keys() <= after.keys()


def resume_and_compare(model, folder, cls=Trainer, convert=tiny.convert, **arguments):
    """Train, convert the checkpoint, and resume from that. The second run must be like the first."""
    first, before, after = trainer(model, folder / "first", cls, **arguments), Witness(), Witness()
    first.add_callback(before)
    first.train()
    report = convert(folder / "first" / f"checkpoint-{SAVED}", folder / "out")
    second = trainer(tiny.load(folder / "out"), folder / "second", cls, **arguments)
    with torch.no_grad():  # so that the right weights can come only from resuming
        second.model.model.layers[0].self_attn.v_proj.weight.zero_()
    second.add_callback(after)
    second.train(resume_from_checkpoint=str(folder / "out"))
    assert_carried(before.moments, after.moments)
    assert logged(second, "learning_rate") == logged(first, "learning_rate")
    assert torch.equal(after.batch, before.batch)
    assert torch.equal(after.random_state, before.random_state)
    torch.testing.assert_close(after.weights, dict(tiny.load(folder / "out").named_parameters()), rtol=0, atol=0)
    return report, second


def run_printed(lines, old_folder, **arguments):
    """Run a Trainer's script with the printed lines in the place of its own. Returns the steps that it took."""

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            taken.append(state.global_step)

    taken, first = [], next(i for i, line in enumerate(lines) if line.startswith("trainer."))
    names = {"qkconvert": qkconvert, "training_args": Namespace(output_dir=old_folder)}
    names["AutoModelForCausalLM"] = transformers.AutoModelForCausalLM
    exec("\n".join(lines[:first]), names)
    names["trainer"] = trainer(names["model"], names["training_args"].output_dir, **arguments)
    names["trainer"].add_callback(Steps())
    exec("\n".join(lines[first:]), names)
    return taken


def compare_losses(folder, cls=Trainer, convert=tiny.convert):
    """A trained model's next 20 losses, with and without a conversion."""
    settings = {"max_steps": SAVED + 20, "per_device_train_batch_size": 4}
    first = trainer(tiny.load(tiny.TRAINED), folder / "first", cls, **settings)
    first.train()
    convert(folder / "first" / f"checkpoint-{SAVED}", folder / "out")
    second = trainer(tiny.load(folder / "out"), folder / "second", cls, **settings)
    second.train(resume_from_checkpoint=str(folder / "out"))
    assert logged(second, "learning_rate") == logged(first, "learning_rate")
    pairs = list(zip(logged(first, "loss"), logged(second, "loss"), strict=True))[SAVED:]
    excess = max(resumed - alone for alone, resumed in pairs)
    print(f"{folder.name}: at most {excess:.4f} above the untouched run's loss")
    assert excess < 0.05


@torch.no_grad()
def exploded():
    model = tiny.load(tiny.TRAINED)
    model.model.layers[1].self_attn.q_proj.weight[:32] *= 300
    return model


def poison_weights(folder):
    tiny.edit_tensors(folder, lambda stored: stored["model.layers.2.mlp.up_proj.weight"][-1].fill_(torch.nan))
