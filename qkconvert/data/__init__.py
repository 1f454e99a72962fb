"""Read the text that `--data` names: a file, a folder or a dataset on the Hugging Face Hub."""

from qkconvert.data.rows import Row
from qkconvert.data.source import read_rows

__all__ = ["Row", "read_rows"]
