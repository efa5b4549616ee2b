"""An exported program, as a module that can be had at any of its dynamic dimensions."""

import ast
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from liverange.frontends.torch.archives import Archive, Json, archive_of, read_archive
from liverange.frontends.torch.interpreter import dtype_of, run_graph
from liverange.frontends.torch.request import Example, Request, Sizes
from liverange.frontends.torch.tracer import Local
from liverange.support.errors import FileError, ShapeError
from liverange.support.notes import Note

_ARITHMETIC: dict[str, Callable[..., int]] = {
    "Integer": int,
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "FloorDiv": lambda a, b: a // b,
}
_WEIGHTS = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}


def exported_subject(program: Any) -> "GivenProgram":
    path = program if isinstance(program, Path) else None
    archive = read_archive(path) if path else archive_of(program)
    try:
        return GivenProgram(archive, path)
    except (LookupError, TypeError, AttributeError, ValueError, SyntaxError) as error:
        raise FileError(
            f"{path or 'the program'} is not in the form that torch {torch.__version__} exports "
            f"({error!r:.100}). Export it again."
        ) from None


class GivenProgram(Local):
    """An export forgets its dimensions' names, so each is named after an axis that has it."""

    is_config, context = False, None
    notes = (
        Note(
            "exported",
            "an exported program has no Python variables, so each tensor goes at its last use.",
        ),
    )

    def __init__(self, archive: Archive, path: Path | None) -> None:
        self.path, self.name = path, path.name if path else "the exported program"
        self._archive, self._graph = archive, archive.module["graph"]
        specs = (next(iter(spec.items())) for spec in archive.module["signature"]["input_specs"])
        self._inputs = list(zip(specs, self._graph["inputs"], strict=True))
        self._symbols: dict[str, str] = {}
        self.sizes: dict[str, int] = {}
        for name, text, hint in sorted(
            self._axes(), key=lambda axis: not axis[1].startswith("Symbol")
        ):
            for symbol in (s for s in _symbols(text) if s not in self._symbols):
                at_0, at_1 = (_size(text, {**self._values(self.sizes), symbol: n}) for n in (0, 1))
                self._symbols[symbol] = name if at_1 - at_0 == 1 and not at_0 else f"{name}_units"
                self.sizes[self._symbols[symbol]] = (hint - at_0) // (at_1 - at_0)
        self.defaults = self.sizes

    def _axes(self) -> Iterator[tuple[str, str, int]]:
        given = [
            a["as_tensor"]["name"]
            for (k, _), a in self._inputs
            if k == "user_input" and "as_tensor" in a
        ]
        for name in given:
            for axis, size in enumerate(self._graph["tensor_values"][name]["sizes"]):
                if found := size.get("as_expr"):
                    label = "batch" if (name, axis) == (given[0], 0) else f"{name}_dim{axis}"
                    yield label, found["expr_str"], found["hint"]["as_int"]

    def _values(self, sizes: Sizes) -> dict[str, int]:
        return {symbol: sizes[name] for symbol, name in self._symbols.items()}

    def example(self, sizes: Sizes, request: Request) -> Example:
        self._expect_range(sizes)
        program, tied = _Program(self._graph), dict[object, Any]()
        given: dict[str, Any] = {}
        for (kind, spec), argument in self._inputs:
            name = argument.get("as_tensor", {}).get("name")
            tensor = name and self._tensor(self._graph["tensor_values"][name], sizes)
            if kind in _WEIGHTS:
                path = spec[_WEIGHTS[kind]]
                if kind == "parameter":
                    tensor = torch.nn.Parameter(
                        tensor, self._graph["tensor_values"][name]["requires_grad"]
                    )
                program.keep(path, tied.setdefault(self._archive.storages.get(path, path), tensor))
            elif name:
                given[name] = tensor
            program.sources.append((spec[_WEIGHTS[kind]] if kind in _WEIGHTS else "", name))
        kinds = (next(iter(spec)) for spec in self._archive.module["signature"]["output_specs"])
        program.returned = [kind in ("user_output", "loss_output") for kind in kinds]
        return Example(program, kwargs=given, is_exported=True)

    def _tensor(self, described: Json, sizes: Sizes) -> Any:
        values = self._values(sizes)
        shape = [
            size["as_int"] if "as_int" in size else _size(size["as_expr"]["expr_str"], values)
            for size in described["sizes"]
        ]
        hints = [
            s["as_int"] if "as_int" in s else s["as_expr"]["hint"]["as_int"]
            for s in described["strides"]
        ]
        order = sorted(range(len(shape)), key=lambda axis: -hints[axis])
        return torch.empty_permuted(shape, order, dtype=dtype_of(described), device="meta")

    def _expect_range(self, sizes: Sizes) -> None:
        for symbol, name in self._symbols.items():
            limits = self._archive.ranges.get(symbol, {})
            low, high = limits.get("min_val") or 0, limits.get("max_val") or math.inf
            if sizes[name] > high or (sizes[name] < low and low > 2):  # 2 stands for any size.
                ends = f"from {max(low, 1):,}" + (f" to {high:,}" if high < math.inf else "")
                raise ShapeError(
                    f"{self.name} was exported for {name} {ends}, not {sizes[name]:,}."
                )


class _Program(torch.nn.Module):
    def __init__(self, graph: Json) -> None:
        super().__init__()
        self._run = partial(run_graph, graph)
        self.sources: list[tuple[str, str | None]] = []
        """For each input of the graph: the path of its weight, or else its own name."""
        self.returned: list[bool] = []

    def keep(self, path: str, tensor: Any) -> None:
        *parents, name = path.split(".")
        holder = self
        for parent in parents:
            holder = holder._modules.setdefault(parent, torch.nn.Module())
        (holder._parameters if isinstance(tensor, torch.nn.Parameter) else holder._buffers)[
            name
        ] = tensor

    def forward(self, /, **given: Any) -> Any:
        weights = dict(self.named_parameters(remove_duplicate=False))
        weights.update(self.named_buffers(remove_duplicate=False))
        results = self._run(
            [weights[path] if path else given.get(name or "") for path, name in self.sources]
        )
        return [result for result, is_returned in zip(results, self.returned) if is_returned]


def _symbols(text: str) -> list[str]:
    calls = (node for node in ast.walk(ast.parse(text, mode="eval")) if isinstance(node, ast.Call))
    return [ast.literal_eval(c.args[0]) for c in calls if ast.unparse(c.func) == "Symbol"]


def _size(text: str, values: Mapping[str, int]) -> int:
    """From sympy's own spelling, such as `Mul(Integer(2), Symbol('s27', integer=True))`."""

    def value(node: Any) -> int:
        if not isinstance(node, ast.Call):
            return int(ast.literal_eval(node))
        if (name := ast.unparse(node.func)) == "Symbol":
            return values[ast.literal_eval(node.args[0])]
        return _ARITHMETIC[name](*map(value, node.args))

    return value(ast.parse(text, mode="eval").body)
