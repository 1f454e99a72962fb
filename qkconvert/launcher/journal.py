"""What the launcher and the processes under it tell each other: its settings one way, and their events the other."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, NamedTuple

VARIABLE = "PYTHON_QKCONVERT_WATCH"  # DeepSpeed's runner passes on only a few prefixes, such as this one

Kind = Literal[
    "attached",  # to a training, which the detail names
    "not attached",  # the detail says why, as it does for the next two
    "not measured",
    "not armed",
    "measured",
    "saved",  # the detail is the checkpoint
    "stopped on one node",  # for a restart, after a sharded run's rescue
    "stopped on several nodes",
]
STOPS: tuple[Kind, ...] = ("stopped on one node", "stopped on several nodes")


class Event(NamedTuple):
    kind: Kind
    detail: str = ""


@dataclass(frozen=True)
class Journal:
    path: str  # of the events
    every: int
    rescue: bool

    @classmethod
    def inherited(cls) -> "Journal | None":
        """That of the launcher above this process, if there is one."""
        return cls(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def as_variable(self) -> str:
        return json.dumps(asdict(self))

    def add(self, event: Event) -> None:
        with suppress(OSError), Path(self.path).open("a", encoding="utf-8") as file:  # another node has no such folder
            file.write(json.dumps(event) + "\n")

    def details(self, *kinds: Kind) -> list[str]:
        """Of the events of those kinds, oldest first."""
        return [event.detail for event in self._events(*kinds)]

    def is_stopped(self) -> bool:
        """For a rescue, and not started again by the command itself, as `torchrun --max-restarts` would."""
        events = self._events("attached", *STOPS)
        return bool(events) and events[-1].kind in STOPS

    def _events(self, *kinds: Kind) -> list[Event]:
        with suppress(FileNotFoundError):
            events = (Event(*json.loads(line)) for line in Path(self.path).read_text("utf-8").splitlines())
            return [event for event in events if event.kind in kinds]
        return []

    def checkpoint_to_resume(self) -> str | None:
        """After a rescue has stopped the command's one training. With several, a restart would repeat the others."""
        if self.details("stopped on one node") and len(set(self.details("attached"))) == 1:
            return self.details("saved")[-1]
        return None


def tell_launcher(kind: Kind, detail: str = "") -> None:
    if journal := Journal.inherited():
        journal.add(Event(kind, detail))
