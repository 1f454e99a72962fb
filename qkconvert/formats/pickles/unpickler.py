"""Unpickle without importing or calling anything that the pickle names."""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import IO, Any

import torch

from ...records import Global, Record

Builders = Mapping[str, Callable[..., Any]]  # by the name that a pickle calls: our own code, which runs in its place

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_PLAIN_DATA: Builders = {
    "collections.OrderedDict": OrderedDict,
    "__builtin__.set": set,
    "__builtin__.frozenset": frozenset,
    "__builtin__.bytes": lambda: b"",
    "_codecs.encode": lambda text, encoding: text.encode("latin-1"),  # how protocol 2 spells bytes
    "torch.Size": torch.Size,
}


class InertUnpickler(pickle.Unpickler):
    """Gives plain data as it is, a `Global` for each class or function, and a `Record` for each other object."""

    def __init__(self, file: IO[bytes], builders: Builders | None = None) -> None:
        super().__init__(file, encoding="utf-8")
        self._builders = {**_PLAIN_DATA, **(builders or {})}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        named = Global(module, name)
        return _Named(name, (), {"named": named, "build": self._builders.get(str(named)), "__new__": _new})

    def load(self) -> Any:
        return _with_globals(super().load(), {})


class _Named(type):
    """A `Global` while it is being unpickled, since pickle's NEWOBJ takes nothing but a class."""

    named: Global
    build: Callable[..., Any] | None

    def __call__(cls, *args: Any) -> Any:
        return cls.build(*args) if cls.build else Record(cls.named, args, is_called=True)


def _new(cls: _Named, *args: Any) -> Record:
    return Record(cls.named, args)


def name_of(value: Any) -> str:
    """The full name of a class or function that a builder is given."""
    return str(value.named)


def _with_globals(value: Any, seen: dict[int, tuple[Any, Any]]) -> Any:
    """Replaces each `_Named`, in place where it can, so that what the pickle shares stays shared."""
    if isinstance(value, _Named):
        return value.named
    if id(value) in seen:
        return seen[id(value)][1]
    if type(value) is tuple:
        changed = tuple(_with_globals(item, seen) for item in value)
        seen[id(value)] = value, changed  # held, so that no later object takes its id
        return changed
    if isinstance(value, Record | dict | list):
        seen[id(value)] = value, value
    if isinstance(value, Record):
        _with_globals(vars(value), seen)
    elif isinstance(value, dict):
        pairs = [(_with_globals(key, seen), _with_globals(item, seen)) for key, item in value.items()]
        value.clear()
        value.update(pairs)
    elif isinstance(value, list):
        value[:] = [_with_globals(item, seen) for item in value]
    return value
