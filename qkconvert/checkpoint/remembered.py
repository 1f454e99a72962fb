"""Remember where each conversion's source lies on this machine, since its record has only the base name.

The notes are kept in Hugging Face's cache of assets, and may be deleted at any time.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from ..files import replacing
from ..results.record import Report, Source


def remember_source(report: Report) -> None:
    note = report.source.model_dump_json()
    with suppress(OSError):  # without it, `heal` asks for --teacher
        folder = _notes_folder(report)
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / f"{_digest(note)}.json") as scratch:
            scratch.write_text(note, encoding="utf-8")


def remembered_sources(record: Report) -> list[Source]:
    """Each copy of the source that gave this record here, with its real paths, latest first."""
    sources = []
    with suppress(OSError):
        for note in sorted(_notes_folder(record).glob("*.json"), key=os.path.getmtime, reverse=True):
            with suppress(ValueError):
                sources.append(Source.model_validate_json(note.read_bytes()))
    return sources


def _notes_folder(report: Report) -> Path:
    """Named by the conversion, so that it is found wherever the output is moved. KL depends on every weight."""
    conversion = _digest(f"{report.source.digest} {report.fidelity.kl!r}")
    return Path(constants.HF_ASSETS_CACHE).expanduser() / "qkconvert" / "sources" / conversion


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
