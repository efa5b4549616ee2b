"""Runs a user's module without changing it.

For the time of a run, each submodule has a copy of its `__dict__` in which every tensor is fake.
Whatever the run sets, such as a cached table, a gradient or `training`, goes with that copy.
"""

import copy
from collections import OrderedDict, deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from liverange.frontends.torch.fake_tensor import tensors_in

_PLAIN = (bool, int, float, str, type(None))
_DEEPEST = 6


class ModuleSwap:
    """`replace` gives the tensor that stands for one, from it and its name."""

    def __init__(self, replace: Callable[[Any, str], Any]) -> None:
        self._replace = replace
        self._tensors: dict[int, Any] = {}
        self._originals: dict[int, tuple[Any, dict[str, Any]]] = {}

    def __enter__(self) -> "ModuleSwap":
        return self

    def __exit__(self, *_: object) -> None:
        for holder, original in self._originals.values():
            object.__setattr__(holder, "__dict__", original)
        self._tensors.clear()

    def module(self, module: Any, name: str, with_tensors: bool = True) -> None:
        """Its own attributes, and not its submodules'."""
        self._swap(module, name, _DEEPEST * with_tensors)

    def value(self, value: Any, name: str, depth: int = _DEEPEST) -> Any:
        if isinstance(value, _PLAIN) or not depth:
            return value
        if isinstance(value, torch.Tensor):
            if id(value) not in self._tensors:
                self._tensors[id(value)] = self._replace(value, name)
            return self._tensors[id(value)]
        if isinstance(value, dict):
            copied = copy.copy(value)
            for key, member in value.items():
                if (new := self.value(member, _below(name, key), depth - 1)) is not member:
                    copied[key] = new
            return copied
        if isinstance(value, list | tuple):
            members = [self.value(m, _below(name, i), depth - 1) for i, m in enumerate(value)]
            if isinstance(value, tuple) and all(a is b for a, b in zip(members, value)):
                return value
            return value._make(members) if hasattr(value, "_make") else type(value)(members)
        if isinstance(value, set | deque):
            return copy.copy(value)
        if not isinstance(value, ModuleType) and next(tensors_in(value, depth), None) is not None:
            self._swap(value, name, depth - 1)  # Such as a cache among the inputs.
        return value

    def _swap(self, holder: Any, name: str, depth: int) -> None:
        if id(holder) not in self._originals:
            original = vars(holder)
            self._originals[id(holder)] = holder, original
            copied = dict(original)
            for key, value in original.items() if depth else ():
                if type(value) in _CONTAINERS and (not value or key == "_modules"):
                    copied[key] = value.copy()
                elif not isinstance(value, _PLAIN):
                    below = name if key in _TABLES else _below(name, key)
                    copied[key] = self.value(value, below, depth)
            object.__setattr__(holder, "__dict__", copied)


_TABLES = ("_parameters", "_buffers")
_CONTAINERS = (dict, OrderedDict, set)


def _below(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)
