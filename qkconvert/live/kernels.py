"""Work beside a library, such as Liger, that has put its own kernels in the place of transformers' classes.

It replaces them in transformers' modules, for the whole process. The run's model keeps them, and what we build doesn't.
"""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType, ModuleType
from typing import Any
from unittest import mock

from torch import nn

_SAME_ARITHMETIC = ("liger_kernel.",)  # whose modules compute what those that they replace do
_SET_ASIDE: dict[tuple[Any, str], Any] = {}  # the kernel of each owner and attribute, within `stock_classes`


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
                    patches.enter_context(mock.patch.dict(_SET_ASIDE, {(owner, attribute): vars(owner)[attribute]}))
                    patches.enter_context(mock.patch.object(owner, attribute, original))
        yield


def keep_kernel_forward(module: nn.Module, twin: nn.Module) -> None:
    """Call before it takes its twin's class and config. Its forward may fuse the loss, which the run's memory needs."""
    forward: Any = vars(module).get("forward") or _SET_ASIDE.get((type(module), "forward"))
    kernel = inspect.unwrap(forward)  # mixed precision wraps it
    if not is_kernel(kernel):
        return
    if "forward" not in vars(module) and type(module) is not type(twin):
        module.forward = MethodType(forward, module)
    if "config" in vars(twin):
        for key in kernel.__code__.co_names:  # it reads keys that only the old family has
            if key in vars(module.config) and not hasattr(twin.config, key):
                setattr(twin.config, key, getattr(module.config, key))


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
