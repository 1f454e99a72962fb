"""Read the text that `--data` names: a file, a folder or a dataset on the Hugging Face Hub."""

from .rows import Row
from .source import read_rows

__all__ = ["Row", "read_rows"]
