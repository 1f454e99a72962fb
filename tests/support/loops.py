"""Hand-written training loops, each with its own way to save. Run by torchrun, they are sharded with FSDP 2.

Each trains, saves, is converted, and resumes beside the run that was left alone.
"""

import sys
from pathlib import Path

import resuming
import tiny
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import finish
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

SAVED = 4


class Loop:
    """Saves under keys of its own choosing."""

    options = StateDictOptions()

    def __init__(self, model):
        self.model, self.step = model.train(), 0
        if dist.is_initialized():
            for module in (*model.model.layers, model):
                fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wide] for wide in (True, False))
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, lr=1e-3)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 40)
        self.loader = torch.Generator().manual_seed(0)

    def train(self, steps):
        """Returns each step's learning rate and loss."""
        rates, losses = [], []
        for _ in range(steps):
            batches = resuming.IDS[torch.randint(len(resuming.IDS), (2, 4), generator=self.loader)]
            ids = batches[dist.get_rank() if dist.is_initialized() else 0]
            loss = self.model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            self.step += 1
            rates.append(self.scheduler.get_last_lr())
            losses.append(loss.item())
        return rates, losses

    def state(self):
        weights, moments = get_state_dict(self.model, self.optimizer, options=self.options)
        return self.arranged(weights, {"adam": moments} | self.counters())

    def counters(self):
        return {"step": self.step, "lr_scheduler": self.scheduler.state_dict(), "loader": self.loader.get_state()}

    def arranged(self, weights, rest):
        return {"app": {"net": weights} | rest}

    def parts(self, state):
        return state["app"]["net"], state["app"]

    def save(self, folder):
        dcp.save(self.state(), checkpoint_id=folder)

    def read(self, folder):
        state = self.state()
        dcp.load(state, checkpoint_id=folder)
        return state

    def load(self, folder):
        weights, rest = self.parts(self.read(folder))
        given = {"model_state_dict": weights, "optim_state_dict": rest["adam"], "options": self.options}
        set_state_dict(self.model, self.optimizer, **given)
        self.restore(rest)

    def restore(self, rest):
        self.step = rest["step"]
        self.scheduler.load_state_dict(rest["lr_scheduler"])
        self.loader.set_state(rest["loader"])


class Flat(Loop):
    """As torchtitan's checkpointer saves: the weights among the top-level keys, and the optimizer flattened."""

    options = StateDictOptions(flatten_optimizer_state_dict=True)

    def arranged(self, weights, rest):
        return weights | rest

    def parts(self, state):
        return {key: value for key, value in state.items() if "." in key}, state


class Apart(Loop):
    """The model and the rest in a distributed checkpoint each."""

    def save(self, folder):
        _, rest = self.parts(self.state())
        dcp.save(rest.pop("net"), checkpoint_id=folder / "model")
        dcp.save(rest, checkpoint_id=folder / "training")

    def read(self, folder):
        _, rest = self.parts(self.state())
        weights = rest.pop("net")
        dcp.load(weights, checkpoint_id=folder / "model")
        dcp.load(rest, checkpoint_id=folder / "training")
        return self.arranged(weights, rest)


class OneFile(Loop):
    """As nanoGPT saves."""

    def save(self, folder):
        folder.mkdir()
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        torch.save(state | self.counters(), folder / "ckpt.pt")

    def read(self, folder):
        return torch.load(folder / "ckpt.pt")

    def load(self, folder):
        state = self.read(folder)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.restore(state)


class Numbered(OneFile):
    """A distributed checkpoint of the plain state_dicts, whose parameters have numbers."""

    def state(self):
        get_state_dict(self.model, self.optimizer)  # which gives a new optimizer its state
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()} | self.counters()

    save, read = Loop.save, Loop.read


def on_one_rank(work):
    if not dist.is_initialized():
        return work()
    dist.barrier()
    result = work() if dist.get_rank() == 0 else None
    dist.barrier()
    return result


def rescue_and_compare(kind, model, folder, steps=3, **options):
    """Returns the report, and the most by which a loss lies above the untouched run's."""
    on_one_rank(
        lambda: (model.config.save_pretrained(folder / "base"), tiny.tokenizer().save_pretrained(folder / "base"))
    )
    first = kind(model)
    first.train(SAVED)
    first.save(folder / "saved")
    before = resuming.moments(first.model, first.optimizer)
    rates, losses = first.train(steps)
    options |= {"config": folder / "base", "tokenizer": folder / "base"}
    report = on_one_rank(lambda: tiny.convert(folder / "saved", folder / "out", **options))

    converted = tiny.load(folder / "out")
    second = kind(type(converted)(converted.config))  # so that the right weights can come only from resuming
    second.load(folder / "out")
    assert second.step == SAVED
    resuming.assert_carried(before, resuming.moments(second.model, second.optimizer))
    weights = {name: resuming.whole(parameter.detach()) for name, parameter in second.model.named_parameters()}
    torch.testing.assert_close(weights, dict(converted.named_parameters()), rtol=0, atol=0)
    resumed_rates, resumed_losses = second.train(steps)
    assert resumed_rates == rates
    return report, max(resumed - loss for resumed, loss in zip(resumed_losses, losses, strict=True))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for kind in (Loop, Flat, Apart):
        trained = tiny.load(tiny.TRAINED)
        _, excess = rescue_and_compare(kind, trained, Path(sys.argv[1], kind.__name__), steps=20)
        print(f"{kind.__name__}: at most {excess:.4f} above the untouched run's loss")
        assert excess < 0.05
    finish()
