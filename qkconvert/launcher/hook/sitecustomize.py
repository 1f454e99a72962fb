"""Runs at the start of every Python under `qkconvert watch`, which puts this folder on PYTHONPATH.

It only waits for transformers' Trainer to be imported. Any Python may run it, so it needs nothing but the standard
library, and nothing of ours is imported until a Trainer trains.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any


class _TrainerFinder:
    """Finds one module as Python would, and adds a step to its loading."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == "transformers.trainer" else None
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_watch(module: Any) -> None:
                load(module)
                module.Trainer.train = _watched(module.Trainer.train)

            spec.loader.exec_module = load_and_watch
        return spec


def _watched(train: Any) -> Any:
    @functools.wraps(train)
    def watched_train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        try:
            attach = importlib.import_module("qkconvert.watch.attaching").attach
        except Exception as error:  # this Python may lack us, or have transformers 4
            _report(f"{sys.executable} can't import qkconvert ({error})")
        else:
            resume_from_checkpoint = attach(self, resume_from_checkpoint)
        return train(self, resume_from_checkpoint, *args, **kwargs)

    return watched_train


def _report(cause: str) -> None:
    print(f"Warning: this run is not watched, because {cause}.", file=sys.stderr)
    journal = Path(json.loads(os.environ["PYTHON_QKCONVERT_WATCH"])["path"])
    if journal.parent.is_dir():
        with journal.open("a", encoding="utf-8") as file:
            file.write(json.dumps(["not attached", cause]) + "\n")


def _run_the_users_own() -> None:
    """Python runs only the first sitecustomize on its path."""
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if "PYTHON_QKCONVERT_WATCH" in os.environ:
    sys.meta_path.insert(0, _TrainerFinder())
_run_the_users_own()
