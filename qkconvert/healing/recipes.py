"""Find and read a healing recipe: one shipped here by name, or the user's own YAML file."""

import io
import os
from pathlib import Path
from typing import Any

import yaml

from ..data.reading.decoding import decode
from ..errors import InputError, did_you_mean, first_line
from ..options import Recipe
from ..results.record import refuse_newer

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the repository's recipes/ inside the package.
FOLDER = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"
MAX_BYTES = 2**16
MAX_DEPTH = 8
MAX_BATCH_WINDOWS = 4096  # not in `Recipe`, which must open any stored one
_UNSET = ("", "~", "null")
_SHAPE = "Write one `key: value` on each line, as the shipped recipes do."


def shipped_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.yaml"))


def load_recipe(recipe: str | os.PathLike[str] | None, **flags: Any) -> Recipe:
    """The recipe of that name or file, or the default one. Flags that aren't None override it."""
    values = {} if recipe is None else _read(os.fspath(recipe))
    refuse_newer(values.get("format_version"), str(recipe))
    from_file = Recipe.checked(f"The recipe {recipe}", **values)
    if from_file.batch_windows > MAX_BATCH_WINDOWS:
        cause = f"The recipe {recipe}: batch_windows is past the limit of {MAX_BATCH_WINDOWS:,}."
        raise InputError(cause, "Lower it, and raise seq_len if a step needs more tokens.")
    given = {key: value for key, value in flags.items() if value is not None}
    return Recipe.checked(**from_file.stated() | given)


def _read(name: str) -> dict[str, Any]:
    path = os.path.expanduser(name)  # noqa: PTH111 - Path.expanduser raises for an unknown user
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for a name that is too long
        if name.lower() not in shipped_names():
            remedy = f"{did_you_mean(name, shipped_names())}Pass a YAML file, or one of {', '.join(shipped_names())}."
            raise InputError(f"There is no recipe '{name}'.", remedy)
        path = str(FOLDER / f"{name.lower()}.yaml")
    try:
        with Path(path).open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Can't read the recipe {name}: {first_line(error)}.", "Check its permissions.") from error
    if len(raw) > MAX_BYTES:
        raise InputError(f"The recipe {name} is larger than the limit of {MAX_BYTES // 1024} KB.", _SHAPE)
    text = "".join(decode(io.BytesIO(raw), f"The recipe {name}"))
    try:
        return _parse(text, name)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"The recipe {name} is not valid YAML: {first_line(error)}.", _SHAPE) from error


def _parse(text: str, name: str) -> dict[str, Any]:
    depth = 0
    for event in yaml.parse(text):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
            raise InputError(f"The recipe {name} uses aliases, or nests deeper than {MAX_DEPTH} levels.", _SHAPE)
    root = yaml.compose(text, yaml.BaseLoader)
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"The recipe {name} holds no settings.", _SHAPE)
    values: dict[str, Any] = {}
    for key_node, value_node in root.value:
        key = str(key_node.value).strip().lower().replace("-", "_").replace(" ", "_")
        if key in values:
            raise InputError(f"The recipe {name} sets {key} twice.", "Keep one of the two.")
        # Values stay text for pydantic to read, as YAML would take 010 for eight and 1e-3 for a word.
        values[key] = yaml.BaseLoader("").construct_object(value_node, deep=True)
    if str(values.get("format_version")).strip().isdecimal():
        values["format_version"] = int(values["format_version"])
    return {key: value for key, value in values.items() if key not in Recipe.model_fields or value not in _UNSET}
