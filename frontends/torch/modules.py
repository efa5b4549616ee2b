"""A model's repeated blocks, and the modules that a user names."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch

from liverange.support.errors import unknown_name

nn = torch.nn
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def repeated_blocks(module: Any, prefix: str = "") -> list[str]:
    """The outermost modules that stand beside another of their class, such as a decoder's layers.

    Stages that all differ in size, as a ResNet's do, give way to the blocks within them.
    """
    children = [(name, child) for name, child in module.named_children() if _is_composite(child)]
    counts = Counter(type(child) for _, child in children)
    sizes = Counter(parameter_shapes(child) for _, child in children if counts[type(child)] > 1)
    alike = {shapes[0] for shapes, count in sizes.items() if count > 1}
    found: list[str] = []
    for name, child in children:
        is_repeated = counts[type(child)] > 1 or isinstance(module, nn.ModuleList)
        is_repeated &= _is_callable(child)
        is_plain = isinstance(child, nn.Sequential) or not isinstance(module, _CONTAINERS)
        if is_repeated and type(child) in alike and not is_plain:
            found.append(prefix + name)
        else:
            inner = repeated_blocks(child, f"{prefix}{name}.")
            found += [prefix + name] if is_repeated and not inner else inner
    return found


def parameter_shapes(module: Any) -> tuple[Any, ...]:
    shapes = ((n, tuple(p.shape), p.dtype, p.requires_grad) for n, p in module.named_parameters())
    return type(module), *shapes


def main_dtype(module: Any) -> str:
    """That of most of its parameters' values."""
    counts = Counter[str]()
    for parameter in module.parameters():
        if parameter.is_floating_point() and not nn.parameter.is_lazy(parameter):
            counts[str(parameter.dtype).removeprefix("torch.")] += parameter.numel()
    return max(counts, key=counts.__getitem__, default="float32")


def settings(module: Any) -> dict[tuple[str, str], Hashable]:
    """The plain attributes of a module and its submodules, such as an attention's window."""
    return {
        (name, key): value
        for name, inner in module.named_modules()
        for key, value in vars(inner).items()
        if value is None or isinstance(value, bool | int | str)
    }


def matching(model: Any, patterns: Sequence[str], flag: str) -> list[str]:
    """The outermost modules with one of these names or classes. `*` stands for any text."""
    modules = {name: module for name, module in model.named_modules() if name}
    found: list[str] = []
    for pattern in patterns:
        named = [
            name
            for name, module in modules.items()
            if fnmatchcase(name, pattern) or type(module).__name__ == pattern
        ]
        if not named:
            classes = dict.fromkeys(type(module).__name__ for module in modules.values())
            option = flag.removeprefix("--")
            raise unknown_name(f"module in {flag}:", pattern, [*modules, *classes], option)
        found += named
    return [name for name in modules if name in found and not set(_parents(name)) & set(found)]


def callable_parts(model: Any, names: Sequence[str]) -> list[str]:
    """These modules, with its members in the place of a list, which is never called."""
    found = []
    for name in names:
        module = model.get_submodule(name)
        members = [f"{name}.{member}" for member, _ in module.named_children()]
        found += [name] if _is_callable(module) else callable_parts(model, members)
    return found


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


def _is_composite(module: Any) -> bool:
    return next(module.children(), None) is not None and next(module.parameters(), None) is not None


def _is_callable(module: Any) -> bool:
    return type(module).forward is not nn.Module.forward
