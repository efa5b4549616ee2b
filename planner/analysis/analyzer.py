"""One graph under one target, to be asked about at many dimensions."""

from collections.abc import Iterable, Mapping

from liverange.analysis.aliasing import Storage
from liverange.analysis.binding import (
    Binding,
    Dims,
    dim_flags,
    expect_dims,
    may_be_empty,
    resolve_dims,
    ties_in,
)
from liverange.analysis.layer_unfolding import UnequalLayers
from liverange.analysis.liveness import Lifetimes
from liverange.analysis.orders import SIZED_ORDERS, Order, read_order, reordered
from liverange.analysis.rounding import ShapeCheck, needs_concrete_shapes, sizes_differ
from liverange.analysis.target import Target
from liverange.analysis.usage import Usage
from liverange.ir.graph import Graph
from liverange.ir.symbolic.dims import Dim, Substitution, name_after, symbol
from liverange.support.errors import ShapeError, UsageError, unknown_name

DEFAULT_TIME_LIMIT = 10.0


class Analyzer:
    """Keeps what does not depend on the dimensions, so that sweeps and searches are quick."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        order: Order | None = None,
        time_limit: float = DEFAULT_TIME_LIMIT,
    ) -> None:
        self.target, self.time_limit = target, time_limit
        self.order = target.order if order is None else read_order(order)
        self._lifetimes: dict[Graph, Lifetimes] = {}
        self._emptied: dict[tuple[str, ...], Graph] = {}
        self._searched: dict[frozenset[tuple[str, Dim]], tuple[str, ...]] = {}
        """The best order found at each binding, by the nodes' names."""
        self.source = self.graph = graph
        self._retraced: dict[Graph, Analyzer] = {}
        if graph.unfolded and not (self.order == "file" and self._can_unfold(graph)):
            self.graph = graph.unfolded()

    def _can_unfold(self, folded: Graph) -> bool:
        lifetimes = self._lifetimes[folded] = Lifetimes(Storage(folded, self.target))
        try:
            return bool(lifetimes.trace)
        except UnequalLayers:
            return False

    def expect_dimensions(self, names: Iterable[str]) -> None:
        origin, symbols = self.graph.origin, self.graph.symbols
        if unknown := [name for name in map(self.own_name, names) if name not in symbols]:
            error = unknown_name("dimension", unknown[0], symbols, "dims")
            if origin and origin.inputs:
                raise UsageError(f"{error} Those that --input has fixed cannot be set again.")
            raise error

    def own_name(self, name: str) -> str:
        """A size with a very long name has a short one, and answers to both."""
        if name in self.graph.symbols or not isinstance(name, str):
            return name
        stem, _, label = name.rpartition("_")
        short = (name_after(stem, label), name_after(name, "size"))
        return next((s for s in short if len(s) < len(name) and s in self.graph.symbols), name)

    def _checked(self, dims: Dims) -> Dims:
        expect_dims(dims)
        self.expect_dimensions(dims)
        return {self.own_name(name): value for name, value in dims.items()}

    def resolve(self, dims: Dims) -> dict[str, Dim]:
        return resolve_dims({**self.graph.dims, **self._checked(dims)}, self.graph.symbols)

    def binding(self, dims: Dims) -> Binding:
        dims = self._checked(dims)
        values, ties = self.resolve(dims), ties_in(dims, self.graph.symbols)
        return Binding(self._graph_for(values), values, ties)

    def usage(self, dims: Dims, effort: float = 1) -> Usage:
        """Raises a `ShapeError` if the graph does not allow these dimensions.

        A later search for the best order gets the share `effort` of the time limit.
        """
        if (other := self._traced_at(dims)) is not self:
            return other.usage(dims, effort)
        usage = self._in_order(self._with_concrete_shapes(self.binding(dims)))
        return self._by_sizes(usage, effort) if self.order in SIZED_ORDERS else usage

    def _traced_at(self, dims: Dims) -> "Analyzer":
        """For a traced model, that of the graph which a trace at these dimensions gives."""
        if (origin := self.source.traced) is None:
            return self
        binding = self.binding(dims)
        if binding.open and not self.graph.has_formulas:
            raise UsageError(
                f"no formula holds for {self.graph.name}, so it is traced at the sizes asked. "
                f"Give them: {dim_flags(binding.open)}"
            )
        is_own = binding.open or origin.sizes == binding.values
        graph = self.source if is_own else origin.reload(binding.values, {})
        if graph is not self.source and graph not in self._retraced:
            self._retraced[graph] = Analyzer(graph, self.target, self.order, self.time_limit)
        return self._retraced.get(graph, self)

    def _by_sizes(self, usage: Usage, effort: float) -> Usage:
        """A search starts from the latest order, and from the one that these dimensions had.

        It ends by the clock, so dimensions are searched once: a size that fitted must fit again,
        and not with room for a larger one. The first search has all the time, whatever its effort.
        """
        index = {node.name: i for i, node in enumerate(usage.lifetimes.storage.nodes)}
        key = frozenset(usage.binding.values.items())
        earlier = (self._searched.get(key, ()), next(reversed(self._searched.values()), ()))
        starts = [[index[n] for n in names] for names in earlier if index.keys() == set(names)]
        seconds = self.time_limit * (effort if self._searched else 1)
        lifetimes = reordered(usage, self.order, 0 if key in self._searched else seconds, starts)
        self._searched[key] = tuple(node.name for node in lifetimes.steps)
        return Usage(lifetimes, usage.binding)

    def unchecked(self, dims: Dims) -> Usage:
        """A quick answer for a search: in the graph's order where ours depends on sizes."""
        analyzer = self if self.graph.has_formulas else self._traced_at(dims)
        return analyzer._in_order(analyzer.binding(dims))

    def leaving_open(self, dims: Dims, name: str) -> Usage:
        """As `unchecked`, with the sizes in terms of one dimension, whatever value it was given."""
        dims = self._checked(dims)
        given = {n: value for n, value in {**self.graph.dims, **dims}.items() if n != name}
        plain = {name: symbol(name, int(self.graph.symbols[name].low))}  # Data may decide it.
        tied = resolve_dims(given, self.graph.symbols)
        values = {n: Substitution(plain)(value) for n, value in tied.items()} | plain
        return self._in_order(Binding(self._graph_for(values), values))

    def _in_order(self, binding: Binding) -> Usage:
        graph = binding.graph
        lifetimes = self._lifetimes.get(graph) or Lifetimes(Storage(graph, self.target))
        if graph not in self._lifetimes and self.order not in ("file", *SIZED_ORDERS):
            lifetimes = reordered(Usage(lifetimes, binding), self.order, self.time_limit)
        if graph is self.graph or graph in self._emptied.values():
            self._lifetimes[graph] = lifetimes
        return Usage(lifetimes, binding)

    def _graph_for(self, values: Mapping[str, Dim]) -> Graph:
        empty = may_be_empty(self.graph, values)
        if not empty:
            return self.graph
        if self.graph.origin is None:
            raise UsageError(f"dimension {next(iter(empty))!r} must be at least 1.")
        if tuple(empty) not in self._emptied:
            self._emptied[tuple(empty)] = self.graph.origin.reload(empty, {})
        return self._emptied[tuple(empty)]

    def _with_concrete_shapes(self, binding: Binding) -> Binding:
        """Some shapes follow only from numbers. Infer again with them, if that is any better."""
        origin, symbols = self.graph.origin, self.graph.symbols
        own = {n: v for n, v in binding.values.items() if not symbols[n].unknown}
        if (
            origin is None
            or self.graph.traced
            or not own
            or any(map(binding.breaks, binding.limits))
        ):
            binding.check()
            return binding
        is_wrong = binding.violation() is not None
        holds = binding.assumptions_hold and not is_wrong
        is_doubted = (
            not holds or needs_concrete_shapes(binding.graph).replay(binding) is not ShapeCheck.SAME
        )
        if not is_doubted and (binding.open or binding.accuracy == "exact"):
            return binding
        try:
            concrete = Binding(origin.reload(own, {}), binding.values, binding.ties)
            concrete.check()
        except ShapeError:
            binding.check()  # Its message names the dimensions at fault.
            raise
        before, after = unknown_counts(binding), unknown_counts(concrete)
        differs = is_doubted and sizes_differ(binding, concrete)
        return concrete if is_wrong or differs or (after < before and not binding.open) else binding


def unknown_counts(binding: Binding) -> tuple[int, ...]:
    graph = binding.graph
    unsized = sum(tensor.type.nbytes is None for tensor in graph.tensors())
    return unsized, len(binding.data_dependent), len(graph.omissions), graph.counts_worst_case
