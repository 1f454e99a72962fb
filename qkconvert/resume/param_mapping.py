"""Where each parameter of a converted model comes from."""

from functools import cached_property

from ..families.architecture import Architecture
from ..families.family import TensorTransform
from ..families.names import is_gain, is_qk_projection, parent


class ParamMapping:
    """Parameters are in the order of `parameters()`, where tied weights come once and experts are fused."""

    def __init__(self, source: Architecture, target: Architecture) -> None:
        self.source_architecture, self.target_architecture = source, target
        self.source = {name: parameter.shape for name, parameter in source.skeleton.named_parameters()}
        self.target = {name: parameter.shape for name, parameter in target.skeleton.named_parameters()}
        self.origins: dict[str, TensorTransform] = {}
        for name in self.source:
            self.origins |= source.derive(name) or {name: TensorTransform(name)}
        self.new = [name for name in self.target if name not in self.origins]  # the gains, and any biases

    @cached_property
    def touched(self) -> set[str]:
        """The source's parameters that a conversion may change."""
        derived = {how.source for name, how in self.origins.items() if how != TensorTransform(name)}
        in_layers = (name for name in self.source if self.layer_of(name) is not None)
        return derived | {name for name in in_layers if is_qk_projection(name) or is_gain(name)}

    def source_of(self, name: str) -> str:
        """The source's parameter that this one is made from or, if it is new, belongs with."""
        return self.origins[name if name in self.origins else parent(name)].source

    def name_of(self, saved: str) -> str | None:
        """The source's parameter that a saved name means, whichever wrapper added to it, and however it is tied."""
        return self._aliases.get(saved) or self._aliases.get(self.source_architecture.name_of(saved))

    def layer_of(self, name: str) -> int | None:
        """The decoder layer that a parameter of either model lies in."""
        return self._layers.get(name)

    def attention_of(self, name: str) -> str:
        """The path of the attention module in a parameter's layer."""
        return self.target_architecture.attention_path(self._layers[name])

    def layer_mates(self, name: str) -> list[str]:
        """The converted model's old parameters in the same layer."""
        return [other for other in self.origins if self._layers.get(other) == self._layers[name]]

    @cached_property
    def _layers(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for architecture in (self.source_architecture, self.target_architecture):
            for index, layer in enumerate(architecture.layers_of(architecture.skeleton)):
                found |= {architecture.layer_path(index) + name: index for name, _ in layer.named_parameters()}
        return found

    @cached_property
    def _aliases(self) -> dict[str, str]:
        skeleton = self.source_architecture.skeleton
        first_names = {parameter: name for name, parameter in skeleton.named_parameters()}
        return {name: first_names[parameter] for name, parameter in skeleton.named_parameters(remove_duplicate=False)}
