"""Rescue a run that FSDP or DeepSpeed has sharded: save it, convert that checkpoint, and put the result in its place.

Both fix their parameters when they wrap the model, so the run then stops, and its next start resumes from there.
"""

import copy
import json
from pathlib import Path
from typing import Any

from torch import nn

from ..data.rows import batch_rows
from ..errors import InputError
from ..families.architecture import Architecture
from ..live.checks import Preprocessors, refuse_adapted, refuse_unsupported
from ..live.internals import building_whole_models
from ..live.replicas import Processes, all_processes
from ..results.record import Report
from .batches import RecentBatches
from .parts import unwrapped
from .replacement import BATCHES_FILE, Replacement
from .rescue import OPTIONS


class CheckpointRescue:
    """Building one checks that it can be done."""

    def __init__(self, model: nn.Module, args: Any, preprocessors: Preprocessors | None) -> None:
        refuse_adapted(model)
        self._model = unwrapped(model)
        self._args = args
        refuse_unsupported(self._model, may_have_norms=True)
        if args.save_only_model:
            raise InputError("A sharded run is rescued through a whole checkpoint.", "Turn save_only_model off.")
        if preprocessors is None:
            remedy = "Give the Trainer one as processing_class."
            raise InputError("A sharded run is rescued through a checkpoint, which needs a tokenizer.", remedy)
        self._preprocessors = preprocessors

    def run(self, batches: RecentBatches, processes: Processes, step: int) -> Report:
        """Every process must call this together, once it has saved. A report with failures leaves the checkpoint."""
        report: Any = None
        with processes.together():
            pass  # every process has now written its part
        with processes.together():
            if processes.is_first:
                replacement = Replacement(Path(self._args.output_dir), step)
                with replacement.begun() as inputs:
                    self._write_inputs(batches, inputs)
                report = replacement.finish(self._args.device)
        return processes.from_first(report)

    @building_whole_models()
    def _write_inputs(self, batches: RecentBatches, folder: Path) -> None:
        """What a sharded checkpoint lacks."""
        config = config_to_save(self._model)
        config.save_pretrained(folder)
        (self._preprocessors.processor or self._preprocessors.tokenizer).save_pretrained(folder)
        if enough := batches.if_enough(Architecture(config), OPTIONS, self._preprocessors):
            rows = [json.dumps({"input_ids": row.ids.tolist()}) for row in batch_rows(enough)]
            (folder / BATCHES_FILE).write_text("\n".join(rows), encoding="utf-8")


def finish_stopped_rescue(args: Any, resumed_from: Path | None) -> None:
    """Every process must call this together, before the Trainer loads the checkpoint."""
    with all_processes() as processes, processes.together():
        if processes.is_first:
            Replacement.carry_on(Path(args.output_dir), resumed_from, args.device)


def config_to_save(model: nn.Module) -> Any:
    """The model's config, naming its own class and not the subclass that FSDP has put in its place."""
    config = copy.deepcopy(unwrapped(model).config)
    config.architectures = [type(unwrapped(model)).__name__.removeprefix("FSDP")]
    return config
