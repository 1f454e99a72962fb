"""The training loop. accelerate does all that concerns devices and processes."""

import math
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as sharded

from ..data.windows import Window
from ..files import replacing
from ..options import Recipe
from ..output.staging import TRAINER_FILE
from ..progress import progress, warn
from .matching import AttentionMatching
from .muon import optimizer_for
from .schedule import Gaps, Step, schedule
from .student import Gains, Head
from .teacher import Teacher
from .teacher_cache import TeacherCache

# All processes gather, and each gets whole tensors, whichever way the model is wrapped or sharded.
_WHOLE = sharded.StateDictOptions(full_state_dict=True, ignore_frozen_params=True, strict=False)


@dataclass
class History:
    step: int = 0
    kl_by_step: dict[int, float] = field(default_factory=dict)
    best_step: int = 0
    best: dict[str, Tensor] = field(default_factory=dict)  # the trainable tensors at that step


class MicroBatch(NamedTuple):
    windows: list[int]
    weight: float


def load_state(folder: Path) -> dict[str, Any]:
    return torch.load(folder / TRAINER_FILE, map_location="cpu", weights_only=True)


class Trainer:
    def __init__(
        self, accelerator: Accelerator, decoder: nn.Module, head: Head, teacher: Teacher, recipe: Recipe, folder: Path
    ) -> None:
        self.accelerator = accelerator
        self.head = head
        self.teacher_cache = TeacherCache(folder, accelerator)
        self._teacher = teacher
        self._recipe = recipe
        self._saved = folder / TRAINER_FILE
        self._matching = AttentionMatching(decoder, teacher)
        optimizer = optimizer_for(decoder.named_parameters(), recipe, teacher.head_dim)
        self.decoder, self._optimizer = accelerator.prepare(decoder.eval(), optimizer)
        is_held = teacher.is_cooled or (recipe.hold_ceiling and teacher.has_ballast)  # fresh norms need room to grow
        self._gains = Gains(self.decoder, teacher.gain_offset, may_grow=not is_held)

    def train(self, windows: list[Window], held_out: list[Window]) -> History:
        """Train to the end of the recipe, carrying on from any saved state."""
        recipe, accelerator = self._recipe, self.accelerator
        steps = schedule(recipe, len(windows), self._teacher.longest_distance)
        kl_windows: dict[int, Window] = {}
        for step in steps:
            if not step.matches_attention:
                kl_windows |= {number: windows[number] for number in step.windows}
        self.teacher_cache.prepare(self._teacher, {"train": kl_windows, "held-out": dict(enumerate(held_out))})
        history = self._load() if self._saved.exists() else History()
        if not history.kl_by_step:
            self._evaluate(history, len(held_out))

        with progress("Healing", len(steps), history.step, visible=accelerator.is_main_process) as advance:
            for step in steps[history.step :]:
                started = time.monotonic()
                loss = self._step(step, windows)
                if not math.isfinite(loss):
                    warn("Training diverged, so the best earlier weights are kept. Lower the recipe's learning_rate.")
                    break
                history.step += 1
                speed = recipe.batch_windows * recipe.seq_len / (time.monotonic() - started)
                name = "attention_loss" if step.matches_attention else "kl_loss"
                accelerator.log({name: loss, "tokens_per_second": speed}, step=history.step)
                if step.is_evaluated:
                    self._evaluate(history, len(held_out))
                if history.step % recipe.save_every == 0 or step is steps[-1]:
                    self._save(history)
                latest = history.kl_by_step[max(history.kl_by_step)]
                advance(f"{name.replace('_', ' ')} {loss:.4f}  held-out KL {latest:.4f}  {speed:,.0f} tokens/s")
        return history

    def _step(self, step: Step, windows: list[Window]) -> float:
        accelerator = self.accelerator
        turns = self._micro_batches(step.windows, self._recipe.micro_batch_windows)
        total = torch.zeros((), device=accelerator.device)
        self.decoder.train()
        for turn, (numbers, weight) in enumerate(turns, 1):
            with (
                nullcontext() if turn == len(turns) else accelerator.no_sync(self.decoder),
                self._matching.on() if step.matches_attention else nullcontext(),
            ):
                if step.matches_attention:
                    ids = torch.stack([windows[number].ids for number in numbers])
                    loss = self._matching.loss(self._run(ids, step.gaps))
                else:
                    loss = self._kl("train", numbers)
                accelerator.backward(loss * weight)
            total += loss.detach() * weight
        self._gains.hold_ballast()
        if step.starts_phase:  # the other loss's gradients had another scale
            self._optimizer.state.clear()
        for group in self._optimizer.param_groups:
            group["lr"] = (self._recipe.learning_rate or 0) * group.get("rate_share", 1) * step.rate_factor
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._gains.hold_ceiling()
        return accelerator.reduce(total, "mean").item()

    def _micro_batches(self, numbers: list[int], size: int) -> list[MicroBatch]:
        """This process's micro-batches, weighted so that the mean over processes is the mean over windows.

        All take equally many turns, as collectives need. One with nothing left runs a window at weight zero.
        """
        rank, world = self.accelerator.process_index, self.accelerator.num_processes
        batches = []
        for first in range(0, len(numbers), size * world):
            mine = numbers[first : first + size * world][rank::world]
            batches.append(MicroBatch(mine or numbers[:1], weight=len(mine) * world / len(numbers)))
        return batches

    def _kl(self, name: str, numbers: list[int]) -> Tensor:
        ids, teacher = self.teacher_cache.read(name, numbers)
        return self.head.kl(teacher, self._run(ids))

    def _run(self, ids: Tensor, gaps: Gaps | None = None) -> Tensor:
        ids, spread = ids.to(self.accelerator.device), {}
        if gaps:  # without a mask, transformers takes a jump in position for a new document
            positions = ids.new_tensor(gaps.positions(ids.shape[1])).expand_as(ids)
            spread = {"position_ids": positions, "attention_mask": torch.ones_like(ids)}
        return self.decoder(input_ids=ids, use_cache=False, **spread).last_hidden_state

    @torch.no_grad()
    def held_out_kl(self, windows: int) -> float:
        self.decoder.eval()
        batches = self._micro_batches(list(range(windows)), size=1)
        parts = [self._kl("held-out", batch.windows) * batch.weight for batch in batches]
        return self.accelerator.reduce(torch.stack(parts).sum(), "mean").item()

    def _evaluate(self, history: History, windows: int) -> None:
        kl = self.held_out_kl(windows)
        if not math.isfinite(kl) and history.kl_by_step:
            return
        self.accelerator.log({"held_out_kl": kl}, step=history.step)
        if not history.kl_by_step or kl < history.kl_by_step[history.best_step]:
            history.best_step, history.best = history.step, self._trained()
        history.kl_by_step[history.step] = kl

    def _trained(self) -> dict[str, Tensor]:
        tensors: dict[str, Any] = sharded.get_model_state_dict(self.decoder, options=_WHOLE)
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}

    def _save(self, history: History) -> None:
        optimizer = sharded.get_optimizer_state_dict(self.decoder, self._optimizer.optimizer, options=_WHOLE)
        state = {"history": asdict(history), "trained": self._trained(), "optimizer": optimizer}
        if self.accelerator.is_main_process:
            with replacing(self._saved) as scratch, scratch.open("wb") as file:
                torch.save(state, file)

    def _load(self) -> History:
        state = load_state(self._saved.parent)
        sharded.set_model_state_dict(self.decoder, state["trained"], options=_WHOLE)
        sharded.set_optimizer_state_dict(self.decoder, self._optimizer.optimizer, state["optimizer"], options=_WHOLE)
        return History(**state["history"])
