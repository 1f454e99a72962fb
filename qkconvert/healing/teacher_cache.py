"""The teacher's hidden states, cached on disk so that only the student is ever in memory."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from accelerate import Accelerator
from safetensors.torch import save_file
from torch import Tensor, nn

from ..compat import next_states, read_safetensors
from ..data.windows import Window
from ..files import replacing
from ..progress import progress
from .student import Head
from .teacher import Teacher

TOKENS_PER_PASS = 2**18  # bounds the scratch space, and the work that a kill can lose
_PROMPT_TOKENS = 16
_PASSAGE_TOKENS = 128  # many short passages in a batch are far quicker to write than a few long ones
_PASSAGES_PER_BATCH = 64


class TeacherCache:
    """Numbered windows, each with the source's final hidden states. All processes share the folder."""

    def __init__(self, folder: Path, accelerator: Accelerator) -> None:
        self._folder, self._accelerator = folder, accelerator

    def read(self, name: str, numbers: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The windows' ids, and their hidden states."""
        cached = [read_safetensors(self._path(name, number)) for number in numbers]
        ids = torch.stack([window["ids"] for window in cached])
        hidden = torch.stack([window["hidden"] for window in cached])
        return ids.to(self._accelerator.device), hidden.to(self._accelerator.device)

    def generate(
        self, decoder: nn.Module, head: Head, prompts: list[Window], start: list[int], seed: int
    ) -> list[Window]:
        """Replace the windows by the student's own continuations of them."""
        if not prompts:
            return []
        size, world = windows_per_batch(len(prompts[0].ids)), self._accelerator.num_processes
        batches = [prompts[i : i + size] for i in range(0, len(prompts), size)]
        paths = [self._path("generated", number) for number in range(len(batches))]
        missing = [number for number, path in enumerate(paths) if not path.exists()]
        self._accelerator.wait_for_everyone()  # all must agree on what is missing before any of it appears
        rounds = range(0, len(missing), world)
        with progress("Generating text", len(rounds), visible=self._accelerator.is_main_process) as advance:
            for first in rounds:
                turn = first + self._accelerator.process_index
                number = missing[turn % len(missing)]  # a process with nothing to do must still take part
                ids = rewrite(decoder, head, batches[number], start, seed + number)
                if turn < len(missing):
                    with replacing(paths[number]) as scratch:
                        save_file({"ids": ids}, scratch)
                advance()
        self._accelerator.wait_for_everyone()
        generated = torch.cat([read_safetensors(path)["ids"] for path in paths])
        return [Window(ids, "generated") for ids in generated]

    @torch.no_grad()
    def prepare(self, teacher: Teacher, sets: dict[str, dict[int, Window]]) -> None:
        """Run the teacher on this process's share of the windows that are not cached yet."""
        accelerator = self._accelerator
        windows: dict[Path, Window] = {}
        for name, numbered in sets.items():
            windows |= {self._path(name, number): window for number, window in numbered.items()}
        share = list(windows)[accelerator.process_index :: accelerator.num_processes]
        missing = [path for path in share if not path.exists()]

        size = max(1, TOKENS_PER_PASS // len(next(iter(windows.values())).ids))
        scratch = self._folder / f"teacher-{accelerator.process_index}"
        for first in range(0, len(missing), size):
            paths = missing[first : first + size]
            scratch.mkdir(exist_ok=True)
            states = teacher.hidden_states([windows[path] for path in paths], scratch, accelerator.is_main_process)
            for path, hidden in zip(paths, states, strict=True):
                with replacing(path) as file:  # normalized states are small, so fp16's finer steps are safe
                    save_file({"ids": windows[path].ids.contiguous(), "hidden": hidden.half().cpu()}, file)
            shutil.rmtree(scratch)
        accelerator.wait_for_everyone()

    def _path(self, name: str, number: int) -> Path:
        return self._folder / f"{name}-{number}.safetensors"


def windows_per_batch(length: int) -> int:
    return max(1, _PASSAGES_PER_BATCH * _PASSAGE_TOKENS // length)


@torch.no_grad()
def rewrite(decoder: nn.Module, head: Head, windows: Sequence[Window], start: list[int], seed: int) -> Tensor:
    """Cut the windows into passages, keep the opening of each, and sample the rest: [windows, tokens].

    The number of forward passes depends only on the length, as FSDP needs, and no generation config applies.
    """
    body = torch.stack([window.ids[len(start) :] for window in windows])
    passages = -(-body.shape[1] // _PASSAGE_TOKENS)
    length = -(-body.shape[1] // passages)
    half = length // 2
    openings = body.unfold(1, min(_PROMPT_TOKENS, half), half)[:, ::2]  # of every second half of a passage
    prompts = openings[:, :passages].flatten(0, 1)
    opening = torch.tensor(start, dtype=torch.long)
    generator = torch.Generator().manual_seed(seed)
    pieces = [prompts]
    latest, cache = torch.cat([opening.expand(len(prompts), -1), prompts], 1), None
    for _ in range(length - prompts.shape[1]):
        hidden, cache = next_states(decoder, latest.to(head.weight.device), cache)
        log_probs = head.log_probs(hidden[:, -1])
        log_probs[:, start] = -torch.inf
        cumulative = log_probs.softmax(-1).cumsum(-1)
        draws = torch.rand(len(prompts), 1, generator=generator).to(cumulative.device) * cumulative[:, -1:]
        latest = torch.searchsorted(cumulative, draws).cpu()
        pieces.append(latest)
    written = torch.cat(pieces, 1).view(len(windows), -1)[:, : body.shape[1]]
    return torch.cat([opening.expand(len(windows), -1), written], 1)
