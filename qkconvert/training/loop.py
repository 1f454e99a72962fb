"""The training loop. accelerate does all that concerns devices and processes."""

import contextlib
import math
import random
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as sharded

from ..checkpoint.staging import replacing
from ..options import Recipe
from ..progress import progress, warn
from .lessons import Lessons
from .student import Head, hold_ballast_gains, is_gain

_WARM_UP_SHARE = 0.05
# All processes gather, and each gets whole tensors, whichever way the model is wrapped or sharded.
_WHOLE = sharded.StateDictOptions(full_state_dict=True, ignore_frozen_params=True, strict=False)


@dataclass
class History:
    step: int = 0
    kl_by_step: dict[int, float] = field(default_factory=dict)
    best_step: int = 0
    best: dict[str, Tensor] = field(default_factory=dict)  # the trainable tensors at that step


class Trainer:
    def __init__(self, accelerator: Accelerator, trunk: nn.Module, head: Head, recipe: Recipe, folder: Path) -> None:
        self.accelerator, self.head, self.recipe = accelerator, head, recipe
        self.lessons, self._saved = Lessons(folder, accelerator), folder / "trainer.pt"
        trainable = [(name, p) for name, p in trunk.named_parameters() if p.requires_grad]
        self._peak_rates = recipe.learning_rate, recipe.gain_learning_rate
        groups = [{"params": [p for name, p in trainable if is_gain(name) == gains]} for gains in (False, True)]
        # The loss is tiny, and so are its gradients: Adam's usual epsilon would damp them.
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-10)
        self.trunk, self.optimizer = accelerator.prepare(trunk.eval(), optimizer)

    def train(self, windows: int, held_out: int) -> History:
        """Train on that many lessons, carrying on from any saved state."""
        recipe, accelerator = self.recipe, self.accelerator
        step_tokens = recipe.batch_windows * recipe.seq_len
        steps = math.ceil(recipe.tokens / step_tokens)
        order = _epochs(windows, steps * recipe.batch_windows, recipe.seed)
        evaluated = {math.ceil(steps * (i + 1) / recipe.evaluations) for i in range(min(steps, recipe.evaluations))}
        history = self._load() if self._saved.exists() else History()
        if not history.kl_by_step:
            self._evaluate(history, held_out)

        with progress("Healing", steps, history.step, visible=accelerator.is_main_process) as advance:
            while history.step < steps:
                started, first = time.monotonic(), history.step * recipe.batch_windows
                loss = self._step(order[first : first + recipe.batch_windows], _rate_factor(history.step, steps))
                if not math.isfinite(loss):
                    warn("Training diverged, so the best earlier weights are kept. Lower the recipe's learning_rate.")
                    break
                history.step += 1
                speed = step_tokens / (time.monotonic() - started)
                accelerator.log({"loss": loss, "tokens_per_second": speed}, step=history.step)
                if history.step in evaluated:
                    self._evaluate(history, held_out)
                if history.step % recipe.save_every == 0 or history.step == steps:
                    self._save(history)
                latest = history.kl_by_step[max(history.kl_by_step)]
                advance(f"loss {loss:.4f}  held-out KL {latest:.4f}  {speed:,.0f} tokens/s")
        return history

    def _step(self, batch: list[int], rate_factor: float) -> float:
        accelerator = self.accelerator
        turns = self._deal(batch, self.recipe.micro_batch_windows)
        total = torch.zeros((), device=accelerator.device)
        self.trunk.train()
        for turn, (numbers, weight) in enumerate(turns, 1):
            with contextlib.nullcontext() if turn == len(turns) else accelerator.no_sync(self.trunk):
                loss = self._kl("train", numbers) * weight
                accelerator.backward(loss)
            total += loss.detach()
        hold_ballast_gains(self.trunk)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * rate_factor
        self.optimizer.step()
        self.optimizer.zero_grad()
        return accelerator.reduce(total, "mean").item()

    def _deal(self, numbers: list[int], size: int) -> list[tuple[list[int], float]]:
        """This process's micro-batches, weighted so that the mean over processes is the mean over windows.

        All take equally many turns, as collectives need. One with nothing left runs a window at weight zero.
        """
        rank, world = self.accelerator.process_index, self.accelerator.num_processes
        hands = (numbers[first : first + size * world][rank::world] for first in range(0, len(numbers), size * world))
        return [(hand or numbers[:1], len(hand) * world / len(numbers)) for hand in hands]

    def _kl(self, name: str, numbers: list[int]) -> Tensor:
        ids, teacher = self.lessons.read(name, numbers)
        return self.head.kl(teacher, self.trunk(input_ids=ids, use_cache=False).last_hidden_state)

    @torch.no_grad()
    def _evaluate(self, history: History, windows: int) -> None:
        accelerator = self.accelerator
        self.trunk.eval()
        parts = [self._kl("held-out", numbers) * weight for numbers, weight in self._deal(list(range(windows)), 1)]
        kl = accelerator.reduce(torch.stack(parts).sum(), "mean").item()
        if not math.isfinite(kl) and history.kl_by_step:
            return
        accelerator.log({"held_out_kl": kl}, step=history.step)
        if not history.kl_by_step or kl < history.kl_by_step[history.best_step]:
            history.best_step, history.best = history.step, self._trained()
        history.kl_by_step[history.step] = kl

    def _trained(self) -> dict[str, Tensor]:
        tensors: dict[str, Any] = sharded.get_model_state_dict(self.trunk, options=_WHOLE)
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}

    def _save(self, history: History) -> None:
        optimizer = sharded.get_optimizer_state_dict(self.trunk, self.optimizer.optimizer, options=_WHOLE)
        state = {"history": asdict(history), "trained": self._trained(), "optimizer": optimizer}
        if self.accelerator.is_main_process:
            with replacing(self._saved) as scratch, scratch.open("wb") as file:
                torch.save(state, file)

    def _load(self) -> History:
        state = torch.load(self._saved, map_location="cpu", weights_only=True)
        sharded.set_model_state_dict(self.trunk, state["trained"], options=_WHOLE)
        sharded.set_optimizer_state_dict(self.trunk, self.optimizer.optimizer, state["optimizer"], options=_WHOLE)
        return History(**state["history"])


def _epochs(windows: int, count: int, seed: int) -> list[int]:
    rng = random.Random(seed)
    return [number for _ in range(0, count, windows) for number in rng.sample(range(windows), windows)]


def _rate_factor(step: int, steps: int) -> float:
    """A short linear warm-up, then a linear decay to nothing."""
    warm_up = math.ceil(_WARM_UP_SHARE * steps)
    return min((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1))
