"""Open two models that are to be compared, such as a converted model and its source."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint.adapter import open_adapter
from ..checkpoint.checkpoint import Checkpoint, Name, Role, open_checkpoint
from ..checkpoint.remembered import remembered_sources
from ..checkpoint.tokenizer import tokenizer_files
from ..errors import InputError
from ..location import locate
from ..results.record import Report
from .comparison import changed_settings, changed_tensors, recorded_cooling
from .distance import check_comparable


def open_source_of(converted: Checkpoint, record: Report | None, source: Name, **opening: Any) -> Checkpoint:
    """A tokenizer or a config that the conversion borrowed is borrowed again, unless `opening` names another."""
    role: Role = "either" if recorded_cooling(converted) else "source"
    return open_checkpoint(source, role, **_with_borrowed(converted, record, opening)).as_source_of(converted)


class Pair(NamedTuple):
    first: Checkpoint
    second: Checkpoint
    is_conversion: bool  # the second was converted from the first, and has had no training but healing


def open_pair(first: Name, second: Name, **opening: Any) -> Pair:
    """Any two models, with their weights fetched. A second one that has no tokenizer takes the first's."""
    has_tokenizer = tokenizer_files(locate(second), trust_remote_code=False) or open_adapter(locate(second), False)
    tokenizer = None if has_tokenizer else opening.get("tokenizer") or first
    other = open_checkpoint(second, "any", tokenizer=tokenizer, trust_remote_code=opening["trust_remote_code"])
    is_converted = other.architecture.is_target and not other.adapter
    record = other.record() if is_converted else None
    one = open_checkpoint(first, "any", **_with_borrowed(other, record, opening))
    check_comparable(one, other)

    is_convertible = one.architecture.family.target or one.architecture.is_target
    if is_converted and is_convertible:
        source, other = one.as_source_of(other).downloaded(), other.downloaded()
        is_source = source.describe().digest == record.source.digest if record else _looks_converted(source, other)
        if is_source:
            return Pair(source, other, is_conversion=True)
    return Pair(one.downloaded(), other.downloaded(), is_conversion=False)


def _looks_converted(source: Checkpoint, other: Checkpoint) -> bool:
    """For a model without a record, such as one that was patched and saved."""
    if source.architecture.is_target and recorded_cooling(other) in (None, recorded_cooling(source)):
        return False
    try:
        changed_settings(source, other)
    except InputError:  # they differ in shape
        return False
    return next(changed_tensors(source, other), None) is None


def _with_borrowed(converted: Checkpoint, record: Report | None, opening: dict[str, Any]) -> dict[str, Any]:
    opening = dict(opening)
    for part in ("tokenizer", "config"):
        if opening.get(part) is None and record and getattr(record.source, part):
            opening[part] = next(iter(_places(converted, record, part)), None)
    return opening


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
