"""A trained model's run goes on for 20 steps after a conversion, as it would have without one."""

import subprocess
import sys

import accelerate
import loops
import pytest
import resuming
import tiny
import torch
from torch.optim.swa_utils import AveragedModel

pytestmark = pytest.mark.slow


class Accelerated(loops.Loop):
    """With two optimizers and an EMA."""

    def __init__(self, model):
        super().__init__(model)
        matrices, others = self.optimizer.param_groups
        self.optimizer, self.second = torch.optim.AdamW([others]), torch.optim.AdamW([matrices])
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 40)
        self.optimizer.register_step_post_hook(lambda *_: (self.second.step(), self.second.zero_grad()))
        self.accelerator = accelerate.Accelerator(cpu=True)
        self.accelerator.prepare(model, self.optimizer, self.second, self.scheduler)
        self.accelerator.register_for_checkpointing(self, AveragedModel(model))

    def state_dict(self):
        return self.counters()

    def load_state_dict(self, saved):
        self.restore(saved)

    def save(self, folder):
        self.accelerator.save_state(folder)

    def load(self, folder):
        self.accelerator.load_state(folder)


@pytest.mark.parametrize("kind", [loops.OneFile, Accelerated])
def test_a_loop(tmp_path, kind):
    _, excess = loops.rescue_and_compare(kind, tiny.load(tiny.TRAINED), tmp_path, steps=20)
    print(f"{kind.__name__}: at most {excess:.4f} above the untouched run's loss")
    assert excess < 0.05


def test_the_trainer(tmp_path):
    resuming.compare_losses(tmp_path)


@pytest.mark.parametrize("script", [["loops.py"], ["resumed_fsdp.py", "--losses"]])
def test_fsdp_on_two_processes(tmp_path, script):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launch, tiny.SUPPORT / script[0], tmp_path, *script[1:]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-6000:]
    print(done.stdout)
