"""Inert records of the Python objects in a pickle. They are read and written back, and their classes never imported."""

from dataclasses import dataclass, field, replace
from typing import Any

# torch saves a tensor subclass as a call of this on (rebuild function, class, its arguments, attributes).
TENSOR_SUBCLASS = "torch._tensor._rebuild_from_type_v2"


@dataclass(frozen=True)
class Global:
    """A class or function that a pickle names."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass
class Record:
    """An object as a pickle describes it: what makes it, and what is then put into it."""

    maker: Global
    args: tuple[Any, ...] = ()  # an enum has its value here
    state: Any = None  # what __setstate__ is given, which is usually the attributes
    is_called: bool = False  # made by maker(*args), not by maker.__new__(maker, *args)
    items: list[Any] = field(default_factory=list)  # of a subclass of list
    entries: dict[Any, Any] = field(default_factory=dict)  # of a subclass of dict

    def __hash__(self) -> int:
        return hash(self.maker)

    @property
    def kind(self) -> str:
        """The full name of the object's class, such as "argparse.Namespace"."""
        return str(self.args[1] if self.is_tensor else self.maker)

    @property
    def fields(self) -> dict[str, Any]:
        """The object's attributes, from its __dict__ and its slots."""
        found: dict[str, Any] = {}
        for part in self._state_parts():
            if isinstance(part, dict):
                found |= part
        return found

    def with_fields(self, **changes: Any) -> "Record":
        """A copy in which some of the existing attributes have other values."""
        if unknown := changes.keys() - self.fields.keys():
            raise KeyError(f"{self.kind} has no {sorted(unknown)}")
        parts = []
        for part in self._state_parts():
            if isinstance(part, dict):
                part = {key: changes.get(key, value) for key, value in part.items()}
            parts.append(part)
        state = tuple(parts) if isinstance(self._state, tuple) else parts[0]
        return replace(self, args=(*self.args[:3], state)) if self.is_tensor else replace(self, state=state)

    @property
    def is_tensor(self) -> bool:
        return str(self.maker) == TENSOR_SUBCLASS

    @property
    def _state(self) -> Any:
        return self.args[3] if self.is_tensor else self.state

    def _state_parts(self) -> tuple[Any, ...]:
        return self._state if isinstance(self._state, tuple) else (self._state,)

    # The unpickler fills an object in through these three.

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, items: list[Any]) -> None:
        self.items += items

    def __reduce__(self) -> tuple[Any, ...]:
        """For `copy`, which would otherwise go through __setstate__."""
        return Record, (self.maker, self.args, self.state, self.is_called, self.items, self.entries)
