"""Stream a dataset from the Hugging Face Hub, or from the folder that `save_to_disk` wrote."""

import re
from collections.abc import Iterator

from ...errors import InputError, first_line
from .columns import ColumnChooser, RawRow, columns_to_read

_LOG_IN = "run `hf auth login` or set HF_TOKEN."
_CONFIGS = re.compile(
    r"""
    (?: available[ ]configs | Available ) :[ ] \[     # Available: ['en', 'fr']
    ( (?: '[^']+' (?:,[ ])? ){1,20} )
    """,
    re.VERBOSE,
)


def dataset_records(data: str, saved: bool = False, columns: ColumnChooser = columns_to_read) -> Iterator[RawRow]:
    import datasets

    name, _, config = data.partition(":")
    try:
        found = datasets.load_from_disk(data) if saved else datasets.load_dataset(name, config or None, streaming=True)
        split = found.get("train", next(iter(found.values()))) if isinstance(found, dict) else found
        if split.column_names:  # leave images and audio undecoded
            split = split.select_columns(columns(split.column_names, name)).with_format(None)
        for number, record in enumerate(split, 1):
            yield RawRow(f"{data}, row {number}", record)
    except InputError:
        raise
    except Exception as error:  # the libraries below `datasets` share no base class
        raise InputError(_explain(error, name)) from error


def _explain(error: Exception, name: str) -> str:
    """The cause and its remedy. `datasets` tells most of these cases apart only by its wording."""
    if re.search("gated (dataset|repo)", str(error)):
        return f"The dataset {name} is gated. Accept its terms on its Hub page, then {_LOG_IN}"
    if listed := _CONFIGS.search(str(error)):
        return f"The dataset {name} needs one of its configs: {listed[1]}. Write {name}:CONFIG."
    if isinstance(error, ConnectionError | TimeoutError) or type(error).__module__.startswith("httpx"):
        return f"There is no file or folder {name}, and the Hub can't be reached. Check the network and HF_HUB_OFFLINE."
    if type(error).__name__ == "DatasetNotFoundError":
        return f"There is no file, folder or Hub dataset {name}. Check the spelling; for a private dataset, {_LOG_IN}"
    return f"Can't read the dataset {name}: {first_line(error)}. Export its text to JSONL or Parquet."
