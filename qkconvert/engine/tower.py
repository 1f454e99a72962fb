"""A vision-language model's vision tower and projector, with weights only for the block that is running."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, NotFinite, first_line
from ..families.architecture import Architecture
from ..lazy import Tensors


def assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Make it that parameter, whatever shape the old one had."""
    path, _, last = name.rpartition(".")
    setattr(model.get_submodule(path), last, nn.Parameter(tensor, requires_grad=False))


class Tower:
    """That part of `frame`. A text model's is empty."""

    def __init__(self, model: nn.Module, architecture: Architecture, tensors: Tensors, device: torch.device) -> None:
        self._without_layers, self._tensors, self._device = model, tensors, device
        self._names = [name for name, _ in model.named_parameters() if architecture.is_in_tower(name)]
        modules = {f"{path}.": module for path, module in model.named_modules() if architecture.is_in_tower(f"{path}.")}
        lists = [path for path, module in modules.items() if isinstance(module, nn.ModuleList)]
        self._blocks = {
            f"{path}{index}.": block
            for path in lists
            if not any(path.startswith(other) and path != other for other in lists)
            for index, block in enumerate(modules[path].children())
        }
        for config in (module.config for module in modules.values() if getattr(module, "_supports_sdpa", False)):
            if config is not model.config:
                config._attn_implementation_internal = "sdpa"
        self._drop(self._names)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Within this, the frame can take images."""
        with ExitStack() as stack:
            for path, block in self._blocks.items():
                names = [name for name in self._names if name.startswith(path)]
                stack.enter_context(block.register_forward_pre_hook(partial(self._load, names)))
                stack.enter_context(block.register_forward_hook(partial(self._drop, names)))
            stack.callback(self._drop, self._names)
            self._load([name for name in self._names if not name.startswith(tuple(self._blocks))])
            try:
                yield
            except ValueError as error:  # such as another number of image tokens than the tower gives
                cause = f"The model can't take what its processor makes of an image: {first_line(error)}."
                raise InputError(cause, "Use the processor files that the model was trained with.") from error

    def _load(self, names: list[str], *_: Any) -> None:
        for name in names:
            tensor = self._tensors[name].load().to(self._device).float()
            if not tensor.sum().isfinite():
                raise NotFinite(f"{name} holds NaN or infinity.", "Use a checkpoint that runs with finite values.")
            assign(self._without_layers, name, tensor)

    def _drop(self, names: list[str], *_: Any) -> None:
        """What stands in takes no memory, and has the shape and the device that the class may ask for."""
        blank = torch.tensor(torch.nan, device=self._device)
        for name in names:
            assign(self._without_layers, name, blank.expand_as(self._without_layers.get_parameter(name)))
