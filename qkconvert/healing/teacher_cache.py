"""The teacher's answers, cached on disk so that only the student is ever in memory."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from accelerate import Accelerator
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ..files import replacing
from ..progress import progress
from ..text.windows import Window
from .sampling import rewrite, windows_per_batch
from .student import Head
from .teacher import Teacher

TOKENS_PER_PASS = 2**18  # bounds the scratch space, and the work that a kill can lose


class TeacherCache:
    """Numbered windows, each with the source's final hidden states. All processes share the folder."""

    def __init__(self, folder: Path, accelerator: Accelerator) -> None:
        self._folder, self._accelerator = folder, accelerator

    def read(self, name: str, numbers: Sequence[int]) -> tuple[Tensor, Tensor]:
        cached = [load_file(self._path(name, number), backend="pread") for number in numbers]
        ids, hidden = (torch.stack([x[key] for x in cached]).to(self._accelerator.device) for key in ("ids", "hidden"))
        return ids, hidden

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
        return [Window(ids, "generated") for path in paths for ids in load_file(path, backend="pread")["ids"]]

    @torch.no_grad()
    def prepare(self, teacher: Teacher, sets: dict[str, dict[int, Window]]) -> None:
        """Each process runs the teacher on its share of the windows that are not cached yet."""
        everything = [(self._path(name, i), window) for name, windows in sets.items() for i, window in windows.items()]
        share = everything[self._accelerator.process_index :: self._accelerator.num_processes]
        missing = [(path, window) for path, window in share if not path.exists()]
        size = max(1, TOKENS_PER_PASS // len(everything[0][1].ids))
        passes = [missing[i : i + size] for i in range(0, len(missing), size)]
        scratch = self._folder / f"teacher-{self._accelerator.process_index}"
        for work in passes:
            scratch.mkdir(exist_ok=True)
            hidden_states = teacher.hidden_states(
                [window for _, window in work], scratch, self._accelerator.is_main_process
            )
            for (path, window), hidden in zip(work, hidden_states, strict=True):
                with replacing(path) as file:  # normalized states are small, so fp16's finer steps are safe
                    save_file({"ids": window.ids.contiguous(), "hidden": hidden.half().cpu()}, file)
            shutil.rmtree(scratch)
        self._accelerator.wait_for_everyone()

    def _path(self, name: str, number: int) -> Path:
        return self._folder / f"{name}-{number}.safetensors"
