"""Stream a dataset from the Hugging Face Hub."""

import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from ...errors import InputError, first_line
from .columns import columns_to_read
from .file import DATA_SUFFIXES
from .rows import Record, Row, to_rows

_DATASET = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:]+)?", re.ASCII)
_FILE_SUFFIXES = {*DATA_SUFFIXES, ".gz", ".zip", ".zst", ".tar", ".arrow", ".xlsx", ".xls", ".docx", ".pdf", ".py"}
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def looks_like_dataset(data: str) -> bool:
    return bool(_DATASET.fullmatch(data)) and Path(data.partition(":")[0]).suffix.lower() not in _FILE_SUFFIXES


def read_dataset(data: str) -> Generator[Row, None, None]:
    yield from to_rows(_records(data))


def _records(data: str) -> Iterator[Record]:
    name, _, config = data.partition(":")
    try:
        for number, record in enumerate(_training_split(name, config or None), 1):
            yield f"{data}, row {number}", record
    except InputError:
        raise
    except Exception as error:  # the libraries below `datasets` share no base class
        raise _explain(error, name) from error


def _training_split(name: str, config: str | None) -> Any:
    import datasets

    splits = datasets.load_dataset(name, config, streaming=True)
    split = splits["train" if "train" in splits else next(iter(splits))]
    if not split.column_names:
        return split
    return split.select_columns(columns_to_read(split.column_names, name))  # leaves images and audio undecoded


def _explain(error: Exception, name: str) -> InputError:
    """`datasets` tells most of these cases apart only by its wording."""
    message = str(error)
    if "gated dataset" in message or "gated repo" in message:
        terms = f"Accept its terms at https://huggingface.co/datasets/{name}, then {_LOG_IN}."
        return InputError(f"The dataset {name} is gated.", terms)
    if listed := re.search(r"(?:available configs|Available): \[(.+)\]", message):
        configs = re.findall(r"'([^']+)'", listed[1])
        shown = ", ".join(configs[:20]) + (", ..." if len(configs) > 20 else "")
        return InputError(f"The dataset {name} needs one of its configs: {shown}.", f"Write {name}:CONFIG.")
    if isinstance(error, ConnectionError | TimeoutError) or type(error).__module__.startswith("httpx"):
        cause = f"There is no file or folder {name}, and the Hub can't be reached to read it as a dataset."
        return InputError(cause, "Check the connection and HF_HUB_OFFLINE, or give a local file.")
    if type(error).__name__ == "DatasetNotFoundError":
        cause = f"There is no file, folder or Hub dataset {name}."
        return InputError(cause, f"Check the spelling; for a private dataset, {_LOG_IN}.")
    cause = f"Can't read the dataset {name}: {first_line(error)}."
    return InputError(cause, "Export its text to JSONL or Parquet and give that file.")
