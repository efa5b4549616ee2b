"""One graph under one target, to be asked about at many dimensions."""

from collections.abc import Mapping

from liverange.analysis.binding import Binding, Dims, may_be_empty, resolve_dims, ties_in
from liverange.analysis.lifetimes import Lifetimes
from liverange.analysis.orders import SIZED_ORDERS, Order, reordered
from liverange.analysis.storage import Storage
from liverange.analysis.target import Target
from liverange.analysis.usage import Usage
from liverange.ir.dims import Dim
from liverange.ir.errors import UsageError
from liverange.ir.graph import Graph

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
        if not time_limit >= 0:
            raise UsageError(f"the time limit must be 0 seconds or more, not {time_limit}.")
        self.graph, self.target, self.time_limit = graph, target, time_limit
        self.order = target.order if order is None else order
        self._lifetimes: dict[Graph, Lifetimes] = {}
        self._emptied: dict[tuple[str, ...], Graph] = {}

    def resolve(self, dims: Dims) -> dict[str, Dim]:
        return resolve_dims({**self.graph.dims, **dims}, self.graph.symbols)

    def binding(self, dims: Dims) -> Binding:
        values, ties = self.resolve(dims), ties_in(dims, self.graph.symbols)
        return Binding(self._graph_for(values), values, ties)

    def usage(self, dims: Dims) -> Usage:
        """Raises a `ShapeError` if the graph does not allow these dimensions."""
        binding = self.binding(dims)
        binding.check()
        usage = self._in_order(self._sharpened(binding))
        if self.order in SIZED_ORDERS:
            return Usage(reordered(usage, self.order, self.time_limit), usage.binding)
        return usage

    def unchecked(self, dims: Dims) -> Usage:
        """A quick answer for a search: in the graph's order where ours depends on sizes."""
        return self._in_order(self.binding(dims))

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

    def _sharpened(self, binding: Binding) -> Binding:
        """Some shapes follow only from numbers. Infer again with them, if that leaves less open."""
        origin = self.graph.origin
        own = {n: v for n, v in binding.values.items() if n in self.graph.dimensions}
        if binding.accuracy == "exact" or binding.open or origin is None or not own:
            return binding
        concrete = Binding(origin.reload(own, {}), binding.values, binding.ties)
        if _vagueness(concrete) >= _vagueness(binding):
            return binding
        concrete.check()
        return concrete


def _vagueness(binding: Binding) -> tuple[int, int]:
    unsized = sum(tensor.type.nbytes is None for tensor in binding.graph.tensors())
    return unsized, len(binding.data_dependent)
