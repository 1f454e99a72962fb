"""Open the source that a converted model is to be compared with."""

from typing import Any

from ..checkpoint.folder import Checkpoint, Name, open_checkpoint
from ..engine.comparison import recorded_cooling
from ..results.record import Report


def open_source_of(converted: Checkpoint, record: Report | None, source: Name, **opening: Any) -> Checkpoint:
    """A tokenizer or a config that the conversion borrowed is borrowed again, unless `opening` names another."""
    borrowed = record.source.model_dump(include={"tokenizer", "config"}) if record else {}
    given = {key: value for key, value in opening.items() if value is not None}
    return open_checkpoint(source, "either" if recorded_cooling(converted) else "source", **borrowed | given)
