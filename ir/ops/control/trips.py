"""The shapes of ONNX's Loop: how often it runs, how its state grows, and which trip needs most.

A closed form in the trip's number is tried first, since it holds at every binding. Where there is
none, a loop whose course is certain is followed trip by trip.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from liverange.ir import dtypes
from liverange.ir.graph import Graph
from liverange.ir.ops.base import Conflict, Context
from liverange.ir.ops.control.bodies import Body, Types, adopt, margin_of, output_types, truth
from liverange.ir.ops.control.growth import Trip
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim, Expr
from liverange.ir.tensors import TensorType
from liverange.support.errors import ShapeError
from liverange.support.notes import Note

MAX_FOLLOWED_TRIPS = 1024

_ENDLESS = 2**62  # Exporters write a `while` as a loop of INT64_MAX trips.
_TRUE = TensorType(dtypes.BOOL, (), (1,))


@dataclass
class _Loop:
    ctx: Context
    body: Body
    limit: Dim | None
    """The most trips, or None without a known limit."""
    has_hidden_limit: bool
    condition: TensorType | None
    initial: Types

    def build(self, index: Dim, state: Sequence[TensorType], tag: str = "") -> Graph:
        counter = TensorType(dtypes.INT64, (), (index,))
        # A trip runs only while the condition is true.
        going = _TRUE if self.condition is None else self.condition.with_values([1])
        graph = self.body.build([counter, going, *state], tag)
        if len(graph.outputs) <= len(state):
            raise Conflict("its body must give the condition and every carried value")
        return graph

    def split(self, graph: Graph) -> tuple[TensorType, Types, Types]:
        """A trip's condition, next state, and rows for the stacked outputs."""
        condition, *rest = output_types(graph)
        return condition, tuple(rest[: len(self.initial)]), tuple(rest[len(self.initial) :])

    @property
    def starts(self) -> Dim | None:
        return 1 if self.condition is None else truth(self.condition)


def run_loop(
    ctx: Context,
    body: Body,
    limit: TensorType | None,
    condition: TensorType | None,
    state: Sequence[TensorType],
) -> Types:
    """The loop's outputs. The trips that need most become the node's bodies."""
    loop = _loop(ctx, body, limit, condition, state)
    trip = Trip(ctx, loop.limit)
    guess, graph = _closed_form(loop, trip)
    trips = _count_trips(loop, trip, graph)
    if trip.given_up and trips is not None and trips != loop.limit:
        # Knowing the last trip shows, say, that a slice at the counter is never empty.
        trip = Trip(ctx, trips)
        guess, graph = _closed_form(loop, trip)
    if trips == 0:
        rows = (trip.type_at(row, 0) for row in loop.split(graph)[2])
        return (*state, *(_stacked(row, 0) for row in rows))
    is_whole = not trip.given_up and all(kind.nbytes is not None for kind in guess)
    if is_whole and trips is not None and _ends_suffice(trip, graph):
        return _finish(loop, trip, guess, graph, trips)
    if followed := _follow(loop):
        return followed
    return _finish(
        loop, trip, guess, graph, _bounded(loop, trip, graph) if trips is None else trips
    )


def _loop(
    ctx: Context,
    body: Body,
    limit: TensorType | None,
    condition: TensorType | None,
    state: Sequence[TensorType],
) -> _Loop:
    most = limit.sizes()[0] if limit is not None and limit.value else None
    has_hidden_limit = limit is not None and most is None
    if most is not None:
        most = None if isinstance(most, int) and most >= _ENDLESS else dims.maximum(most, 0)
    # Float values would only cost passes over the body.
    initial = tuple(k.like() if k.value and k.dtype.kind == "float" else k for k in state)
    return _Loop(ctx, body, most, has_hidden_limit, condition, initial)


def _closed_form(loop: _Loop, trip: Trip) -> tuple[Types, Graph]:
    """The state at any trip, and the body for it."""
    graph = loop.build(trip.index, loop.initial)
    state = loop.initial
    first = (trip.type_at(kind, 0) for kind in loop.split(graph)[1])
    guess = tuple(map(trip.guess, state, first))
    while True:  # Each round gives up at least one size or value, so there are few.
        if guess != state:
            state, graph = guess, _try_guess(loop, trip, guess)
        guess = tuple(map(trip.weaken, state, loop.split(graph)[1]))
        if guess == state:
            return state, graph


def _try_guess(loop: _Loop, trip: Trip, guess: Types) -> Graph:
    try:
        return loop.build(trip.index, guess)
    except ShapeError:  # That may be the guess's fault. A body without shapes refutes it.
        return loop.build(trip.index, [TensorType(kind.dtype, None) for kind in guess])


def _count_trips(loop: _Loop, trip: Trip, graph: Graph) -> Dim | None:
    """How often the body runs, unless data decides."""
    if loop.starts == 0 or loop.limit == 0:
        return 0
    ends = _ends(loop, trip, graph)
    if loop.has_hidden_limit or loop.starts is None or ends is None:
        return None
    return loop.starts * dims.minimum(*ends) if ends else None


def _ends(loop: _Loop, trip: Trip, graph: Graph) -> list[Dim] | None:
    """The counts at which the limit and the condition stop the loop. None if data stops it."""
    ends = [] if loop.limit is None else [loop.limit]
    condition = loop.split(graph)[0]
    going = condition.value[0] if condition.value else None
    if going == 1:
        return ends
    # Without a first condition the specification ignores the body's, and ONNX Runtime does not.
    if going == 0 and loop.condition is not None:
        return [*ends, 1]
    margin = margin_of(going) if isinstance(going, Expr) else None
    if margin is None or loop.condition is None:
        return None
    start = trip.size_at(margin, 0)
    fall = margin - trip.size_at(margin, trip.index + 1)
    if not isinstance(fall, int) or fall <= 0:
        return None
    return [*ends, 1 + dims.maximum(dims.ceil_divide(start, fall), 0)]


def _bounded(loop: _Loop, trip: Trip, graph: Graph) -> Dim:
    """A symbol for a number of trips that data decides."""
    ends = _ends(loop, trip, graph) or ([] if loop.limit is None else [loop.limit])
    return loop.ctx.unknown(dims.minimum(*ends) if ends else None)


def _changing_sizes(trip: Trip, graph: Graph) -> list[Dim]:
    sizes = (kind.nbytes for kind in graph.types)
    return [size for size in sizes if size is not None and trip.decides(size)]


def _peaks_at_an_end(trip: Trip, graph: Graph) -> bool:
    """Sums of sizes are largest at an end if all sizes rise, all fall, or all are linear."""
    steps = [trip.size_at(size, trip.index + 1) - size for size in _changing_sizes(trip, graph)]
    return (
        all(dims.less_equal(0, step) for step in steps)
        or all(dims.less_equal(step, 0) for step in steps)
        or not any(map(trip.decides, steps))
    )


def _branches_by_trip(trip: Trip, graph: Graph) -> bool:
    for node in graph.nodes:
        conditions = node.reads[0].type.value if node.op.name == "If" else None
        if any(map(trip.decides, conditions or ())):
            return True
        if any(_branches_by_trip(trip, body) for body in node.bodies):
            return True
    return False


def _ends_suffice(trip: Trip, graph: Graph) -> bool:
    """Whether no trip needs more than the first or the last."""
    return _peaks_at_an_end(trip, graph) and not _branches_by_trip(trip, graph)


def _demanding_trips(
    loop: _Loop, trip: Trip, state: Types, graph: Graph, trips: Dim
) -> list[Graph]:
    """The body at the trips that need most. `graph` is the body at any trip."""
    sizes = (size for kind in graph.types for size in (*(kind.known_shape or ()), kind.nbytes))
    if not any(map(trip.decides, sizes)):
        return [graph]

    def body_at(index: Dim, tag: str) -> Graph:
        return loop.build(index, [trip.type_at(kind, index) for kind in state], tag)

    if _ends_suffice(trip, graph):
        return [body_at(0, "@first"), body_at(dims.maximum(trips - 1, 0), "@last")]
    if not _peaks_at_an_end(trip, graph):
        words = (
            f"sizes in the body of {loop.ctx.node!r} both rise and fall, so each is counted at "
            "the most that it can be in any trip."
        )
        loop.ctx.warnings.append(Note("sizes-rise-and-fall", words))
    # The trip stays a symbol with a bound, and the result says so.
    return [body_at(0, "@first"), graph]


def _finish(loop: _Loop, trip: Trip, state: Types, graph: Graph, trips: Dim) -> Types:
    graphs = _demanding_trips(loop, trip, state, graph, trips)
    for graph in graphs:
        adopt(loop.ctx, graph, unless=trips)
    # What differs from trip to trip can be asked only of the first and the last.
    loop.ctx.constraints[:] = [
        rule for rule in loop.ctx.constraints if not any(map(trip.decides, rule[0]))
    ]
    final = (trip.type_at(kind, trips) for kind in state)
    return (*final, *(_stacked(row, trips) for row in loop.split(graphs[0])[2]))


def _follow(loop: _Loop) -> Types | None:
    """The outputs after running through every trip, if it is certain how many there are."""
    limit = loop.limit
    if loop.has_hidden_limit or loop.starts != 1 or isinstance(limit, Expr):
        return None
    state, graphs = loop.initial, list[Graph]()
    going: Dim | None = 1
    while going == 1 and len(graphs) != limit:
        if len(graphs) >= MAX_FOLLOWED_TRIPS or not loop.body.can_repeat:
            return None
        graphs.append(loop.build(len(graphs), state, f"@{len(graphs)}"))
        condition, state, rows = loop.split(graphs[-1])
        going = truth(condition)
        if going != 1 and (going != 0 or loop.condition is None) and len(graphs) != limit:
            return None
    distinct = {tuple(t.type.nbytes for t in graph.tensors()): graph for graph in graphs}
    for graph in distinct.values():
        adopt(loop.ctx, graph)
    return (*state, *(_stacked(row, len(graphs)) for row in rows))


def _stacked(row: TensorType, trips: Dim) -> TensorType:
    return row.like(None if row.known_shape is None else (trips, *row.shape))
