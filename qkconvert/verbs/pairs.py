"""Open the source that a converted model is to be compared with."""

import os
from pathlib import Path
from typing import Any

from ..checkpoint.folder import Checkpoint, Name, open_checkpoint
from ..engine.comparison import recorded_cooling
from ..errors import InputError
from ..output.sources import remembered_sources
from ..results.record import Report


def open_source_of(converted: Checkpoint, record: Report | None, source: Name, **opening: Any) -> Checkpoint:
    """A tokenizer or a config that the conversion borrowed is borrowed again, unless `opening` names another."""
    for part in ("tokenizer", "config"):
        if opening.get(part) is None and record and getattr(record.source, part):
            opening[part] = next(iter(_places(converted, record, part)), None)
    opened = open_checkpoint(source, "either" if recorded_cooling(converted) else "source", **opening)
    return opened.as_source_of(converted)


def open_recorded_source(converted: Checkpoint, record: Report, **opening: Any) -> Checkpoint:
    """The source that the record names: on the hub, or the first folder found that has its q and k weights."""
    source = record.source
    if source.revision:
        return open_source_of(converted, record, source.name, revision=source.revision, **opening)
    problem = InputError(f"No folder {source.name} is known on this machine.")
    for place in _places(converted, record, "name"):
        try:
            found = open_source_of(converted, record, place, **opening)
            if found.describe().digest == source.digest:
                return found
            problem = InputError(f"{place} is not the model that {converted.name} was converted from.")
        except InputError as error:
            problem = error
    raise problem


def _places(converted: Checkpoint, record: Report, field: str) -> list[str]:
    """Where the model that a field of the record's source names may be, the likeliest first."""
    name = getattr(record.source, field)
    if "/" in name and not Path(name).is_absolute():
        return [name]  # a hub id
    places = [getattr(source, field) for source in remembered_sources(record)]
    places.append(os.path.abspath(name))  # noqa: PTH100 - a record of 0.3.0 or earlier has the whole path
    places.append(str(converted.given.folder.parent / Path(name).name))
    return [place for place in dict.fromkeys(places) if place and os.path.isdir(place)]  # noqa: PTH112 - never raises
