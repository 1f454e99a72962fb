"""Parameter names as a run saved them, with whatever DDP, FSDP or torch.compile added."""

from ..families.names import saved_beside
from ..formats.format import CannotCarry
from .groups import Names
from .param_mapping import ParamMapping


class SavedNames:
    def __init__(self, mapping: ParamMapping) -> None:
        self._mapping = mapping
        self._saved: dict[str, str] = {}  # by the source's own name

    def resolve(self, groups: Names) -> Names:
        """Return the source's own names. One from outside the model, such as a value head's, stays as it is."""
        resolved = [list(map(self._resolve, names)) for names in groups]
        if any(groups) and not self._saved:
            raise CannotCarry("it names none of the model's parameters")
        return resolved

    def for_target(self, name: str) -> str:
        """What the same run will call a parameter of the converted model."""
        mapping = self._mapping
        if name in self._saved or name not in mapping.target:
            return self._saved.get(name, name)
        for relative in [name, *mapping.layer_mates(name)] if mapping.layer_of(name) is not None else ():
            source = mapping.source_of(relative)
            if source in self._saved:
                return saved_beside(self._saved[source], source, name)
        return name

    def _resolve(self, saved: str) -> str:
        name, architecture = self._mapping.name_of(saved), self._mapping.source_architecture
        if name is None and architecture.owns(architecture.name_of(saved)):
            raise CannotCarry(f"it names {saved}, which the model doesn't have")
        if name is None:
            return saved
        if self._saved.get(name) == saved:
            raise CannotCarry(f"it holds {saved} twice")
        if name in self._saved:  # a tied weight's second name
            return saved
        self._saved[name] = saved
        return name
