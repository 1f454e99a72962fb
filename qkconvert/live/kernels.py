"""Work beside a library, such as Liger, that has put its own kernels in the place of transformers' classes.

It replaces them in transformers' modules, for the whole process. The run's model keeps them, and what we build doesn't.
"""

import functools
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType, ModuleType
from typing import Any
from unittest import mock

from torch import nn

_SAME_ARITHMETIC = ("liger_kernel.",)  # whose modules compute what those that they replace do


def is_kernel(value: Any) -> bool:
    """Whether a class or a function is one of those libraries'."""
    return str(getattr(value, "__module__", "")).startswith(_SAME_ARITHMETIC)


@contextmanager
def stock_classes() -> Iterator[None]:
    """Within this, the modeling files of transformers are as they were published."""
    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("transformers.models.") and ".modeling_" in name:
                for owner, attribute, original in _replaced_in(module):
                    patches.enter_context(mock.patch.object(owner, attribute, original))
        yield


def keep_kernel_forward(module: nn.Module) -> None:
    """Call before its class changes. The old class's forward may fuse the loss, which the run's memory needs."""
    if is_kernel(forward := type(module).forward) and "forward" not in vars(module):
        module.forward = MethodType(forward, module)


def _replaced_in(module: ModuleType) -> Iterator[tuple[Any, str, Any]]:
    for name, value in list(vars(module).items()):
        if is_kernel(value) and hasattr(_published(module), name):
            yield module, name, getattr(_published(module), name)
        elif isinstance(value, type) and is_kernel(vars(value).get("forward")) and not is_kernel(value):
            yield value, "forward", getattr(_published(module), name).forward


@functools.cache
def _published(module: ModuleType) -> ModuleType:
    """Nothing keeps what was replaced, so the file is run once more."""
    assert module.__spec__ and module.__spec__.loader
    fresh = importlib.util.module_from_spec(module.__spec__)
    module.__spec__.loader.exec_module(fresh)
    return fresh
