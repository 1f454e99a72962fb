"""Training scripts with the optimizers and groups that people use, and a real run of each that is rescued."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import resuming
import tiny
import torch
import transformers
from torch.optim import AdamW

SAVED, STEPS = 60, 80
TEXT = (Path(tiny.qkconvert.__file__).parent / "data/samples/prose.txt").read_text("utf-8")
ROWS = torch.tensor(tiny.tokenizer()(TEXT).input_ids)[: 32 * 16 * STEPS].view(-1, 32)


def Muon(*arguments, **options):
    if not hasattr(torch.optim, "Muon"):
        pytest.skip("torch has Muon from 2.9")
    return torch.optim.Muon(*arguments, **options)


def model(family="llama", dtype=torch.float32, seed=0, **overrides):
    """Untrained. Its q is large enough to be quantized, and its k is not."""
    torch.manual_seed(seed)
    config = tiny.config(family, **{"hidden_size": 64, "initializer_range": 0.02} | overrides)
    return transformers.AutoModelForCausalLM.from_config(config, **tiny.KERNELS).to(dtype)


def matrices(model):
    return [p for p in model.model.layers.parameters() if p.ndim == 2]


def not_matrices(model):
    return [p for p in model.parameters() if not any(p is matrix for matrix in matrices(model))]


def usual(model):
    """The two groups that nearly every script has."""
    trained = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]


def slower_embeddings(model):
    embeddings = [model.lm_head.weight, model.model.embed_tokens.weight]
    groups = [{"params": matrices(model)}, {"params": embeddings, "lr": 1e-3}, usual(model)[1]]
    return AdamW(groups, lr=3e-3)


def sorted_by_name(model):
    parameters = [p for _, p in sorted(model.named_parameters())]
    return AdamW([{"params": [p for p in parameters if p.ndim == ndim]} for ndim in (2, 1)], lr=3e-3, weight_decay=0)


class MasterAdam(torch.optim.Optimizer):
    """Adam for bf16 weights, with an fp32 copy of them under a key that no rule knows."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 3e-3})

    def load_state_dict(self, saved):
        """torch's own would round the copy to bf16."""
        super().load_state_dict(saved)
        parameters = [p for group in self.param_groups for p in group["params"]]
        self.state.update({parameters[index]: state for index, state in saved["state"].items()})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state, grad = self.state[p], p.grad.float()
                if not state:
                    state.update(step=0, full=p.float().clone(), exp_avg=0 * grad, exp_avg_sq=0 * grad)
                state["step"] += 1
                first = state["exp_avg"].lerp_(grad, 0.1) / (1 - 0.9 ** state["step"])
                second = state["exp_avg_sq"].lerp_(grad**2, 0.01) / (1 - 0.99 ** state["step"])
                p.copy_(state["full"].sub_(group["lr"] * first / (second.sqrt() + 1e-8)))


class MuonWithAdam(torch.optim.Optimizer):
    """One optimizer with a group for each, which both keep their state here."""

    def __init__(self, model):
        self.parts = Muon(matrices(model), lr=0.01), AdamW(not_matrices(model), lr=3e-3, weight_decay=0)
        super().__init__([part.param_groups[0] for part in self.parts], {})

    def step(self, closure=None):
        for part, group in zip(self.parts, self.param_groups, strict=True):
            part.param_groups, part.state = [group], self.state
            part.step()


def library(module, name, **settings):
    return lambda model: getattr(pytest.importorskip(module), name)(usual(model), **settings)


@dataclass
class Script:
    optim: str | Callable = "adamw_torch"  # the Trainer's name for it, or what builds it
    trains: Callable = lambda name: True
    dtype: torch.dtype = torch.float32
    arguments: dict = field(default_factory=dict)
    needs: str = "torch"

    def freeze(self, model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(self.trains(name))
        return model

    def trainer(self, model, folder):
        pytest.importorskip(self.needs)
        settings = {"max_steps": STEPS, "save_steps": SAVED, "warmup_steps": 10, "learning_rate": 3e-3}
        settings |= {"per_device_train_batch_size": 16} | self.arguments
        if isinstance(self.optim, str):
            settings["optim"] = self.optim
        trainer = resuming.trainer(model, folder, **settings)
        trainer.train_dataset = [{"input_ids": ids, "labels": ids} for ids in ROWS]
        trainer.optimizer = None if isinstance(self.optim, str) else self.optim(model)
        return trainer


CONSTANT = {"lr_scheduler_type": "constant"}
SIGNS = {"learning_rate": 1e-3}
SCRIPTS = {
    "AdamW": Script(),
    "AMSGrad": Script(lambda model: AdamW(usual(model), lr=3e-3, amsgrad=True)),
    "NAdam": Script(lambda model: torch.optim.NAdam(usual(model), lr=3e-3, decoupled_weight_decay=True)),
    "Adamax": Script(lambda model: torch.optim.Adamax(model.parameters(), lr=3e-3)),
    "Adafactor": Script("adafactor"),
    "torch's Adafactor": Script(lambda model: torch.optim.Adafactor(usual(model), lr=0.03)),
    "8-bit AdamW": Script("adamw_bnb_8bit"),
    "32-bit paged AdamW": Script("paged_adamw_32bit"),
    "8-bit AdEMAMix": Script("ademamix_8bit"),
    "8-bit Lion": Script("lion_8bit", arguments=SIGNS),
    "8-bit RMSprop": Script("rmsprop_bnb_8bit", arguments=SIGNS),
    "torchao 8-bit": Script("adamw_torch_8bit", needs="torchao"),
    "torchao 4-bit": Script("adamw_torch_4bit", needs="torchao"),
    "StableAdamW": Script("stable_adamw"),
    "StableAdamW with Kahan terms": Script("stable_adamw", dtype=torch.bfloat16),
    "master weights": Script(lambda model: MasterAdam(usual(model)), dtype=torch.bfloat16),
    "schedule-free AdamW": Script("schedule_free_adamw", arguments=CONSTANT),
    "schedule-free SGD": Script("schedule_free_sgd", arguments=CONSTANT | {"learning_rate": 0.3, "weight_decay": 0}),
    "Muon alone": Script(lambda model: Muon(matrices(model), lr=0.01)),
    "Muon with Adam": Script(MuonWithAdam),
    "SGD": Script("sgd", arguments={"learning_rate": 0.3, "weight_decay": 0}),
    "SGD with momentum": Script(lambda model: torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)),
    "Lion": Script(library("lion_pytorch", "Lion", lr=1e-3)),
    "RMSprop": Script("rmsprop", arguments=SIGNS | {"weight_decay": 0}),
    "Adagrad": Script("adagrad", arguments={"learning_rate": 0.02, "weight_decay": 0}),
    "slower embeddings": Script(slower_embeddings),
    "sorted by name": Script(sorted_by_name),
    "only projections": Script(trains=lambda name: "_proj" in name),
    "layer norms frozen": Script(trains=lambda name: "layernorm" not in name),
}


def plain(value):
    """A state's entry as a tensor that can be compared."""
    if type(value).__module__.startswith("torchao"):
        return value.dequantize()
    return value.clone() if torch.is_tensor(value) else value


def states(model, *optimizers):
    found = {}
    for optimizer in optimizers:
        for name, parameter in model.named_parameters():
            if state := optimizer.state.get(parameter):
                found[name] = {key: plain(value) for key, value in state.items()}
    return found


def assert_untouched_kept(before, after):
    for name, state in before.items():
        assert after[name].keys() == state.keys()
        if "q_proj" not in name and "k_proj" not in name:
            for key, value in state.items():
                kept = after[name][key]
                assert torch.equal(kept, value) if torch.is_tensor(value) else kept == value, (name, key)


class Witness(transformers.TrainerCallback):
    """The optimizer's state as the first step after the checkpoint begins."""

    def on_step_begin(self, args, state, control, model, optimizer, **_):
        if state.global_step == SAVED:
            self.states = states(model, optimizer)


@dataclass
class Resumed:
    losses: torch.Tensor
    rates: list[float]
    states: dict
    model: torch.nn.Module


def resume(script, checkpoint, folder, printed=()):
    loaded = script.freeze(tiny.load(checkpoint, dtype=script.dtype))
    exec("\n".join(line for line in printed if line.startswith(("for ", " "))), {"model": loaded})
    trainer, witness = script.trainer(loaded, folder), Witness()
    trainer.add_callback(witness)
    trainer.train(resume_from_checkpoint=str(checkpoint))
    losses, rates = (resuming.logged(trainer, key)[SAVED:] for key in ("loss", "learning_rate"))
    return Resumed(torch.tensor(losses), rates, witness.states, loaded)


def rescue(script, folder, **options):
    """Train, and then resume twice: from the checkpoint as it is, and from its conversion."""
    trainer = script.trainer(script.freeze(model(dtype=script.dtype)), folder / "run")
    trainer.add_callback(_StopAtCheckpoint())
    trainer.train()
    checkpoint = folder / "run" / f"checkpoint-{SAVED}"
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    report = tiny.convert(checkpoint, folder / "out", data=folder / "text.txt", seq_len=32, **options)
    untouched = resume(script, checkpoint, folder / "untouched")
    return report, untouched, resume(script, folder / "out", folder / "rescued", report.resume.script)


class _StopAtCheckpoint(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        control.should_training_stop = True
