"""Graphs of einsums, elementwise functions and reductions over named axes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from liverange.frontends.einsum import functions, ops
from liverange.frontends.einsum.axes import MAX_AXES, Axes, Operand
from liverange.frontends.einsum.ops import axis_names
from liverange.ir.builder import GraphBuilder
from liverange.ir.dtypes import DType
from liverange.ir.graph import Constraint, Graph, Node
from liverange.ir.symbolic.dims import Dim, less_equal, minimum, product
from liverange.ir.tensors import Role, Tensor, TensorType
from liverange.support.errors import GraphError, LimitError, ShapeError, UsageError, unknown_name
from liverange.support.notes import Note

MAX_OPERANDS = 100

_Results = Mapping[str, tuple[tuple[str, ...], DType]]


class EinsumBuilder:
    """Collects operations in the order that they run. Axes are written as `"batch seq d"`.

    >>> g = EinsumBuilder("layer", dtype="bf16")
    >>> g.dims(batch=8)
    >>> g.axes(d=768, f="4*d")
    >>> h = g.einsum(g.input("x", "batch d"), g.weight("w", "d f"), to="batch f")
    >>> g.build(g.map("gelu", h, into=h, name="y")).outputs
    (y: bfloat16[batch, 3072],)
    """

    def __init__(self, name: str = "einsum", *, dtype: DType | str = "float32") -> None:
        """`dtype` is that of inputs, weights and kernels' results that name none."""
        self._graph, self._axes = GraphBuilder(name), Axes()
        self._dtype = functions.sized_dtype(dtype)
        self._overwritten: dict[Tensor, str] = {}

    def dims(self, /, **defaults: int | str | None) -> None:
        """Declare axes whose sizes a plan can bind, each with its default or None."""
        for name, default in defaults.items():
            self._axes.add_dimension(name, default)

    def axes(self, /, **sizes: int | str) -> None:
        """Declare axes of a fixed size, or of one that follows from earlier axes (`"4*d"`)."""
        for name, size in sizes.items():
            self._axes.add_axis(name, size)

    def input(self, name: str, axes: str, dtype: DType | str | None = None) -> Operand:
        return self._declare(name, axes, dtype, Role.INPUT)

    def weight(self, name: str, axes: str, dtype: DType | str | None = None) -> Operand:
        return self._declare(name, axes, dtype, Role.WEIGHT)

    def einsum(
        self, *operands: Operand, to: str, name: str = "", dtype: DType | str | None = None
    ) -> Operand:
        """The product of the operands, summed over every axis that is not in `to`."""
        result = self._result("einsum", operands, self._axes.names(to), name, dtype)
        return self._add(ops.Contraction, operands, result)[0]

    def reduce(
        self,
        function: str,
        operand: Operand,
        *,
        to: str,
        name: str = "",
        dtype: DType | str | None = None,
    ) -> Operand:
        """`sum`, `prod`, `mean`, `max`, `min` or `logsumexp` over every axis not in `to`."""
        if function not in functions.REDUCTIONS:
            raise unknown_name("reduction", str(function), functions.REDUCTIONS)
        result = self._result(function, [operand], self._axes.names(to), name, dtype)
        return self._add(ops.named(ops.Function, function), [operand], result)[0]

    def map(
        self,
        function: str,
        *arguments: Operand | float,
        to: str | None = None,
        into: Operand | None = None,
        name: str = "",
        dtype: DType | str | None = None,
    ) -> Operand:
        """An elementwise function of operands and numbers, broadcast by the axes' names.

        `to` orders the result's axes. `into` is the operand whose storage the result takes.
        """
        _expect_arguments(function, arguments)
        numbers = {i: a for i, a in enumerate(arguments) if isinstance(a, int | float)}
        operands = self._readable([a for i, a in enumerate(arguments) if i not in numbers])
        place = None if into is None else _place_of(self._readable([into])[0], operands)
        axes = _broadcast(operands, place) if to is None else self._axes.names(to)
        if lost := [a for a in axis_names(*(x.subscripts for x in operands)) if a not in axes]:
            raise ShapeError(f"{function} cannot drop axis {lost[0]!r}. Reduce over it first.")
        if place is not None:
            _expect_same_order(operands[place].tensor, operands, axes)
            dtype = dtype or operands[place].tensor.dtype
        given = [a.tensor.dtype if isinstance(a, Operand) else a for a in arguments]
        dtype = dtype or functions.result_dtype(function, given)
        reuses = function != "softmax" and _reads_in_order(
            operands, axes, product(self._axes.shape(axes))
        )
        result = self._result(function, operands, axes, name, dtype)
        op = ops.named(ops.InPlaceFunction if reuses else ops.Function, function)
        return self._add(op, operands, result, place, numbers=tuple(numbers.items()))[0]

    def kernel(
        self,
        *operands: Operand,
        to: Mapping[str, str],
        dtypes: Mapping[str, DType | str] | None = None,
    ) -> tuple[Operand, ...]:
        """A fused kernel that holds nothing but its results. `to` has the axes of each by name."""
        if not isinstance(to, Mapping) or not to:
            raise UsageError("a kernel needs results. Write to={'name': 'its axes'}.")
        chosen = dtypes or {}
        if strange := [name for name in chosen if name not in to]:
            raise unknown_name("result", str(strange[0]), to)
        results = {
            name: (self._axes.names(axes), functions.sized_dtype(chosen.get(name, self._dtype)))
            for name, axes in to.items()
        }
        return self._add(ops.Opaque, self._readable(operands), results)

    def build(self, *outputs: Operand) -> Graph:
        """The finished graph, in which the outputs live to the end."""
        if not outputs or not self._graph.nodes:
            raise GraphError("the graph computes nothing. Add an operation, and name an output.")
        graph = self._graph.build(*dict.fromkeys(x.tensor for x in self._readable(outputs)))
        used = {name: n for name, n in self._axes.defaults.items() if name in graph.symbols}
        return replace(graph, dims=used, warnings=(*graph.warnings, *_whole_einsums(graph)))

    def _declare(self, name: str, axes: str, dtype: DType | str | None, role: Role) -> Operand:
        names = self._axes.names(axes)
        kind = TensorType(functions.sized_dtype(dtype or self._dtype), self._axes.shape(names))
        return Operand(self._graph.declare(self._new(name), kind, role), names, self._axes)

    def _new(self, name: str) -> str:
        if not name or not isinstance(name, str):
            raise UsageError(f"{name!r} cannot name a tensor. Give a string that is not empty.")
        if name in self._graph.tensors:
            raise GraphError(f"tensor {name!r} is defined twice. Give one of them another name.")
        return name

    def _readable(self, given: Sequence[object]) -> list[Operand]:
        if len(given) > MAX_OPERANDS:
            raise LimitError(f"an operation may have up to {MAX_OPERANDS} operands. Split it.")
        operands = []
        for operand in given:
            if not isinstance(operand, Operand) or operand.axes is not self._axes:
                raise UsageError(f"{operand!r:.60} is not a tensor of this graph. Pass one.")
            if operand.tensor in self._overwritten:
                raise GraphError(
                    f"{operand.tensor.name!r} is read after {self._overwritten[operand.tensor]!r} "
                    "took its place. Read it earlier, or do not compute in place."
                )
            operands.append(operand)
        return operands

    def _result(
        self,
        function: str,
        operands: Sequence[Operand],
        axes: tuple[str, ...],
        name: str,
        dtype: DType | str | None,
    ) -> _Results:
        if not self._readable(operands):
            raise UsageError(f"{function} needs a tensor to read. Give it one.")
        present = axis_names(*(x.subscripts for x in operands))
        if len(present) > MAX_AXES:
            raise LimitError(f"an operation may have up to {MAX_AXES} axes. Split it.")
        extra = [axis for axis in axes if axis not in present]
        if extra and function not in functions.ELEMENTWISE:
            raise ShapeError(
                f"no operand has the result's axis {extra[0]!r}. Choose from: {', '.join(present)}."
            )
        dtype = dtype or functions.result_dtype(function, [x.tensor.dtype for x in operands])
        name = name or f"{function}_{len(self._graph.nodes)}"
        return {name: (axes, functions.sized_dtype(dtype))}

    def _add(
        self,
        family: type[ops.Indexed],
        operands: Sequence[Operand],
        results: _Results,
        place: int | None = None,
        **attrs: object,
    ) -> tuple[Operand, ...]:
        names = [self._new(name) for name in results]
        axes = tuple(names for names, _ in results.values())
        types = tuple(TensorType(dtype, self._axes.shape(a)) for a, dtype in results.values())
        reads = [x.tensor for x in operands]
        if place is not None and reads[place].dtype.bits != types[0].dtype.bits:
            raise ShapeError(
                f"{types[0].dtype} cannot take the place of {reads[place]}: the widths differ."
            )
        op = family(
            operands=tuple(x.subscripts for x in operands), results=axes, types=types, **attrs
        )
        node = self._graph.add(op, reads, names, name=names[0], overwrites=place)
        if place is not None:
            self._overwritten[reads[place]] = node.name
        self._require_filled(node)
        return tuple(Operand(tensor, a, self._axes) for tensor, a in zip(node.writes, axes))

    def _require_filled(self, node: Node) -> None:
        """An axis such as `seq - 4` rules out some values of the dimensions."""
        for size in (size for tensor in (*node.reads, *node.writes) for size in tensor.shape):
            if not less_equal(1, size):
                zeros = (minimum(size - 1, 0),)
                rule = Constraint(zeros, f"an axis of size {size} would be empty", node)
                self._graph.constraints.setdefault(zeros, rule)


def _expect_arguments(function: str, arguments: Sequence[object]) -> None:
    if function not in functions.ELEMENTWISE:
        raise unknown_name("elementwise function", str(function), functions.ELEMENTWISE)
    count = functions.ELEMENTWISE[function]
    if len(arguments) != count:
        plural = "s" * (count > 1)
        raise UsageError(f"{function} takes {count} argument{plural}, not {len(arguments)}.")


def _place_of(into: Operand, operands: Sequence[Operand]) -> int:
    for index, operand in enumerate(operands):
        if operand.tensor is into.tensor:
            return index
    raise GraphError(f"{into.tensor.name!r} is not an operand. Only an operand can be overwritten.")


def _broadcast(operands: Sequence[Operand], place: int | None) -> tuple[str, ...]:
    """The axes of the operand that is overwritten, or has the most, and then the others'."""
    terms = [x.subscripts for x in operands]
    lead = max(map(axis_names, terms), key=len, default=()) if place is None else terms[place]
    return axis_names(lead, *terms)


def _reads_in_order(operands: Sequence[Operand], axes: tuple[str, ...], size: Dim) -> bool:
    """Whether every operand as large as the result can be overwritten while it is being read."""
    return all(x.subscripts == axes or x.tensor.type.size != size for x in operands)


def _expect_same_order(target: Tensor, operands: Sequence[Operand], axes: tuple[str, ...]) -> None:
    for operand in operands:
        if operand.tensor is target and operand.subscripts != axes:
            raise ShapeError(
                f"a result over [{', '.join(axes)}] cannot take the place of {target.name!r}, "
                f"which is read as [{', '.join(map(str, operand.subscripts))}]. Give them the same "
                "axes in the same order."
            )


def _whole_einsums(graph: Graph) -> list[str]:
    wide = [n.name for n in graph.nodes if isinstance(n.op, ops.Contraction) and len(n.reads) > 2]
    if not wide:
        return []
    more = f", like {len(wide) - 1:,} more," if len(wide) > 1 else ""
    return [
        Note(
            "whole-einsum",
            f"einsum {wide[0]!r}{more} is planned as one kernel with no intermediates. Libraries "
            "contract two operands at a time: `liverange compare` shows what that needs.",
        )
    ]
