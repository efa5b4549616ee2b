"""What the control-flow rules share: subgraphs, conditions, and types that may be one of two."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from liverange.ir import dtypes, scalars
from liverange.ir.graph import Graph
from liverange.ir.ops.base import Context
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim, Expr
from liverange.ir.symbolic.polynomial import lone_atom
from liverange.ir.tensors import TensorType

Types = tuple[TensorType, ...]
Members = tuple[tuple[TensorType, Dim], ...]


class Declared(NamedTuple):
    """An input as a subgraph states it, with None for each size that is no number."""

    dtype: dtypes.DType
    sizes: tuple[int | None, ...]


class Body(Protocol):
    """A subgraph whose shapes are not inferred yet. It knows the outer tensors that it reads."""

    @property
    def can_repeat(self) -> bool:
        """Whether there is time to build it again where that is not needed."""

    def declared_inputs(self) -> dict[str, Declared]: ...

    def build(self, inputs: Sequence[TensorType], tag: str = "") -> Graph:
        """The graph for these inputs. `tag` keeps its nodes' names apart from another build's."""


def output_types(graph: Graph) -> Types:
    return tuple(tensor.type for tensor in graph.outputs)


def adopt(ctx: Context, graph: Graph, unless: Dim = 1) -> Types:
    """Make a graph one of the node's bodies. Its demands hold except where `unless` is 0."""
    ctx.bodies.append(graph)
    ctx.warnings += graph.warnings
    excuse = () if dims.equal(unless, 0) is False else (unless,)
    for rule in graph.constraints if unless != 0 else ():
        reason = f"at {rule.node.name!r} in its body, {rule.reason}"
        ctx.constraints.append(((*rule.zeros, *excuse), reason))
    return output_types(graph)


def truth(condition: TensorType) -> Dim | None:
    """1, 0, or a size that is one of them if the condition is on shapes. None if on data."""
    value = condition.value[0] if condition.value else None
    if isinstance(value, Expr):
        return None if any(symbol.unknown for symbol in value.symbols) else value
    return int(bool(value)) if isinstance(value, int | float) else None


def margin_of(condition: Expr) -> Dim | None:
    """A size that is positive just where a comparison, which is 0 or 1, holds."""
    if margin := _unclamped(condition):
        return margin
    negated = _unclamped(1 - condition)
    return None if negated is None else 1 - negated


def _unclamped(size: Dim) -> Dim | None:
    """`x` from `min(max(x, 0), 1)`, of which either clamp may have been simplified away."""
    inner = size
    for kind, end in (("min", 1), ("max", 0)):
        outer = lone_atom(inner)
        if outer and outer.kind == kind and outer.args[1:] == (end,):
            inner = outer.args[0]
    return None if inner is size else inner


def either(ctx: Context, a: TensorType, b: TensorType, condition: Dim | None) -> TensorType:
    """The type that is `a` where the condition is 1 and `b` where it is 0."""
    if a == b:
        return a
    dtype = b.dtype if a.dtype == dtypes.UNKNOWN else a.dtype
    if a.members is not None and b.members is not None:
        chosen = _open_choice(ctx, a, b) if condition is None else condition
        runs = [(kind, count * chosen) for kind, count in a.members]
        runs += [(kind, count * (1 - chosen)) for kind, count in b.members]
        return TensorType(dtype, None, members=tuple(runs))
    if a.known_shape is not None and b.known_shape is not None and a.rank == b.rank:
        shape = (_either_size(ctx, x, y, condition) for x, y in zip(a.shape, b.shape))
        return _with_either_value(TensorType(dtype, tuple(shape)), a, b, condition)
    if a.nbytes is None or b.nbytes is None or condition is not None:
        return TensorType(dtype, None)  # With its dimensions bound, the condition is decided.
    # Without a rank no shape can be given, but the bytes can: as a single run of so many.
    storage = TensorType(dtypes.UINT8, (_either_size(ctx, a.nbytes, b.nbytes, None),))
    return TensorType(dtype, None, members=((storage, 1),))


def _open_choice(ctx: Context, a: TensorType, b: TensorType) -> Dim:
    """1 for `a` and 0 for `b`, through a symbol that at its bound chooses the larger."""
    chosen = ctx.unknown(1)
    if a.nbytes is None or b.nbytes is None:
        return chosen
    return dims.select(dims.is_less(a.nbytes, b.nbytes), 1 - chosen, chosen)


def _either_size(ctx: Context, a: Dim, b: Dim, condition: Dim | None) -> Dim:
    if dims.equal(a, b):
        return a
    if condition is None:
        return ctx.unknown(dims.maximum(a, b))
    margin = margin_of(condition) if isinstance(condition, Expr) else None
    if margin is not None:  # A branch that clamps a size reads better as what it is.
        if a - b in (margin, margin - 1):
            return dims.maximum(a, b)
        if b - a in (margin, margin - 1):
            return dims.minimum(a, b)
        if dims.maximum(margin, 0) in (a - b, b - a):
            return a
    chosen = dims.select(condition, a, b)
    # The polynomial alone does not show later rules that it is a size.
    least = 1 if dims.less_equal(1, a) and dims.less_equal(1, b) else 0
    return dims.maximum(chosen, least)


def _with_either_value(
    kind: TensorType, a: TensorType, b: TensorType, condition: Dim | None
) -> TensorType:
    if a.value is None or b.value is None or a.shape != b.shape:
        return kind
    return kind.with_values(scalars.select(condition, x, y) for x, y in zip(a.value, b.value))
