"""Runs the JSON of an exported graph, and drops each value after its last use as fx's code does."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch._export.serde import serialize

from liverange.frontends.torch import source_locations
from liverange.frontends.torch.archives import Json
from liverange.frontends.torch.data_dependent import cond
from liverange.frontends.torch.fake_tensor import CPU, running
from liverange.frontends.torch.source_locations import here
from liverange.support.errors import UsageError

_ON_SIZES = """add sub mul floordiv truediv mod pow neg pos eq ne lt le gt ge and_ or_ lshift rshift
    getitem"""
_ENUMS = {
    "as_scalar_type": serialize._SERIALIZE_TO_TORCH_DTYPE,
    "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT,
    "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
}
_NO_MEMORY = ("_assert_tensor_metadata", "_assert_async", "sym_constrain_range")


def dtype_of(described: Json) -> Any:
    return _ENUMS["as_scalar_type"][described["dtype"]]


def run_graph(graph: Json, inputs: Sequence[Any]) -> list[Any]:
    values: dict[str, Any] = {}
    _bind(graph["inputs"], inputs, values)
    last = {name: i for i, node in enumerate(graph["nodes"]) for name in _names(node)}
    dying: dict[int, list[str]] = {}
    for name in last.keys() - set(_names(graph["outputs"])):
        dying.setdefault(last[name], []).append(name)
    for index, node in enumerate(graph["nodes"]):
        _run_node(node, values)
        for name in dying.get(index, ()):
            values.pop(name, None)
    return [_value(output, values) for output in graph["outputs"]]


def _run_node(node: Json, values: dict[str, Any]) -> None:
    if any(name in node["target"] for name in _NO_MEMORY):
        return
    given = [(a.get("kind") == 2, a["name"], _value(a["arg"], values)) for a in node["inputs"]]
    args = [value for is_keyword, _, value in given if not is_keyword]
    kwargs = {name: value for is_keyword, name, value in given if is_keyword}
    scope = node["metadata"].get("nn_module_stack", "").rpartition(";")[2].split(",")[1:2]
    is_inside = scope and scope[0] and not scope[0].startswith("_empty") and running.inside
    line = re.findall(r'([^"/\\]+)", line (\d+)', node["metadata"].get("stack_trace", ""))
    place = ":".join(line[0]) if line else f"node {node.get('name')}"
    with (
        running.inside(scope[0]) if is_inside else nullcontext(),
        source_locations.standing_at(place),
    ):
        result = _function(node["target"])(*args, **kwargs)
    outputs = node["outputs"]
    is_one = len(outputs) == 1 and (
        not isinstance(result, list | tuple) or "as_tensors" in outputs[0]
    )
    _bind(outputs, [result] if is_one else result or (), values)


def _bind(described: Sequence[Json], results: Sequence[Any], values: dict[str, Any]) -> None:
    for argument, result in zip(described, results):
        values.update(zip(_names(argument), result if "as_tensors" in argument else [result]))


def _names(described: Any) -> Iterator[str]:
    """Of the values that a node or an argument mentions. A body has names of its own."""
    if isinstance(described, list):
        for member in described:
            yield from _names(member)
    elif isinstance(described, dict):
        if described.keys() <= {"name", "as_name"}:
            yield from described.values()
        for key in described.keys() - {"as_graph", "metadata"}:
            yield from _names(described[key])


def _value(argument: Any, values: dict[str, Any]) -> Any:
    if isinstance(argument, list):
        return [_value(member, values) for member in argument]
    if not isinstance(argument, dict):
        return argument
    ((kind, content),) = argument.items()
    if kind in ("name", "as_name"):
        return values[content]
    if kind in _ENUMS:
        return _ENUMS[kind][content]
    readers: dict[str, Callable[[], Any]] = {
        "as_none": lambda: None,
        "as_device": lambda: CPU,
        "as_float": lambda: float(content),
        "as_floats": lambda: list(map(float, content)),
        "as_complex": lambda: complex(content["real"], content["imag"]),
        "as_graph": lambda: lambda *inputs: run_graph(content["graph"], inputs),
    }
    if kind in ("as_custom_obj", "as_operator", "as_string_to_argument"):
        raise UsageError(f"the program has an argument {kind}, which cannot be planned.")
    return readers[kind]() if kind in readers else _value(content, values)


def _with_grad(enabled: bool, body: Callable[..., Any], *inputs: Any) -> Any:
    with torch.set_grad_enabled(enabled and torch.is_grad_enabled()):
        return body(*inputs)


def _with_autocast(
    device: str, dtype: Any, enabled: bool, cached: bool, body: Callable[..., Any], *inputs: Any
) -> Any:
    with torch.autocast(device, dtype, enabled, cached):
        return body(*inputs)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ON_SIZES.split()},
    **{f"math.{name}": getattr(math, name) for name in ("trunc", "floor", "ceil")},
    **{
        f"torch.sym_{name}": getattr(torch, f"sym_{name}")
        for name in ("min", "max", "int", "float", "not", "ite")
    },
    "torch._sym_sqrt": math.sqrt,
    "torch.ops.higher_order.cond": cond,
    "torch.ops.higher_order.wrap_with_autocast": _with_autocast,
    "torch.ops.higher_order.wrap_with_set_grad_enabled": _with_grad,
}


def _function(target: str) -> Callable[..., Any]:
    """Only arithmetic on sizes, and operators that meet fake tensors, can be named."""
    if target in _FUNCTIONS:
        return _FUNCTIONS[target]
    found: Any = torch.ops if re.fullmatch(r"torch\.ops(\.\w+){3}", target) else None
    for part in target.split(".")[2:]:
        found = getattr(found, part, None)
    if not isinstance(found, torch._ops.OpOverload) or not _is_dispatched(found):
        raise UsageError(
            f"the program calls {target:.100} at {here()}, which cannot be planned from an "
            "export. Give the module as FILE.py:FUNCTION, with the library that defines it."
        )
    function: Callable[..., Any] = found
    return function


def _is_dispatched(op: Any) -> bool:
    """The others are TorchScript's own, such as `aten::save`, and would really run."""
    return bool(op._defined_in_python or torch._C._dispatch_has_kernel(op.name()))
