"""`--beside`: further models in one process, such as the decoder that goes with an encoder.

They share the dimensions and input shapes that are given, and each takes those that it has.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from liverange.analysis.binding import Dims, dim_flags
from liverange.analysis.usage import Usage
from liverange.commands.options.shared import GraphOptions
from liverange.frontends.loading import Model, load, model_name
from liverange.frontends.torch.loading import is_pytorch
from liverange.support.errors import UsageError, unknown_name
from liverange.support.notes import Note
from liverange.support.option_kinds import Kind
from liverange.support.units import format_size

Some = TypeVar("Some", bound=GraphOptions)


@dataclass(frozen=True)
class Models(Kind):
    metavar: str = field(default="MODEL", kw_only=True)
    repeats = True

    def read(self, flag: str, value: Any) -> tuple[Model, ...]:
        if any(map(is_pytorch, listed(value))):
            raise UsageError(f"{flag} takes ONNX models. Export this one first.")
        if "" in listed(value):  # A saved plan has that for a model that was not a file.
            raise UsageError(f"the plan had another model in its process. Give it with {flag}.")
        return listed(value)


def listed(models: Any) -> tuple[Model, ...]:
    return tuple(models) if isinstance(models, list | tuple) else (models,)


def split_options(options: Some, others: Sequence[Model]) -> list[Some]:
    """The options of each model, the first model's first."""
    if not others:
        return [options]
    dims, inputs, split = options.dims or {}, options.inputs or {}, []
    graphs = [load(model) for model in (options.model, *others)]
    _expect("input", inputs, [tensor.name for graph in graphs for tensor in graph.inputs])
    _expect("dimension", dims, [name for graph in graphs for name in graph.symbols])
    for graph in graphs:
        shapes = {t.name: inputs[t.name] for t in graph.inputs if t.name in inputs}
        graph = load(graph, inputs=shapes)
        own = {name: size for name, size in dims.items() if name in graph.symbols}
        split.append(replace(options, model=graph, inputs=None, dims=own))
    return split


def _expect(kind: str, given: Iterable[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            raise unknown_name(kind, name, dict.fromkeys(known))


class OtherModel:
    def __init__(self, options: GraphOptions) -> None:
        self._dims, self._analyzer = options.dims or {}, options.analyzer(None)
        self.name = model_name(self._analyzer.graph)

    def usage(self, dims: Dims, must_be_known: bool) -> Usage:
        """`dims` are those of the first model, which a sweep or a search may have changed."""
        shared = {n: size for n, size in dims.items() if n in self._analyzer.graph.symbols}
        usage = self._analyzer.usage({**self._dims, **shared})
        if must_be_known and usage.binding.open:
            flags = dim_flags(usage.binding.open)
            raise UsageError(f"{self.name} has dimensions of its own. Give them: {flags}", "dims")
        return usage

    def note(self, usage: Usage) -> Note:
        peak = f", whose own peak is {format_size(usage.peak)}" if usage.peak else ""
        if usage.binding.accuracy == "lower_bound":
            peak = ", some of whose sizes are not known. Analyze it alone to see which"
        return Note("other-model", f"the process also holds {self.name}{peak}.", "beside")
