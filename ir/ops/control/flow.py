"""Operators that run subgraphs: If, Loop, Scan and SequenceMap.

Such a node lists the outer tensors that its subgraphs read after its own inputs, so ordinary
lifetimes keep them alive. `Node.bodies` holds each subgraph as it is at its most demanding.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from liverange.ir import dtypes
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.base import (
    Conflict,
    Context,
    Inferred,
    Op,
    normal_axis,
    register,
    replaced,
    variant,
)
from liverange.ir.ops.control.bodies import Body, Types, adopt, either, output_types, truth
from liverange.ir.ops.control.trips import run_loop
from liverange.ir.symbolic.dims import Dim, Expr
from liverange.ir.tensors import MAX_VALUES, Tensor, TensorType, Undetermined
from liverange.support.errors import ShapeError
from liverange.support.notes import Note


class ControlFlow(Op):
    """`captures` counts the inputs that are there only because a subgraph reads them."""

    random = True  # A subgraph may hold a random operator, so the node is never folded.

    def own(self, inputs: Sequence[Any]) -> list[Any]:
        return list(inputs[: len(inputs) - self.attrs.get("captures", 0)])


def ignoring_captures(rule: type[Op]) -> type[Op]:
    """The rule of an operator with subgraphs, shown only its own inputs if it knows of no more."""
    if issubclass(rule, ControlFlow):
        return rule

    def infer(self: ControlFlow, ctx: Context, /, *inputs: Any) -> Inferred:
        return rule.infer(self, ctx, *self.own(inputs))

    return variant(
        rule.__name__, (rule, ControlFlow), name=rule.name, domain=rule.domain, infer=infer
    )


@register()
class If(ControlFlow):
    """A condition on shapes is decided, now or at each binding. Otherwise the larger counts."""

    returns_body_outputs = True

    def infer(self, ctx: Context, /, *inputs: Any, **_: Any) -> Types:
        condition = truth(inputs[0])
        branches: list[Body] = [self.attrs["then_branch"], self.attrs["else_branch"]]
        if isinstance(condition, int):
            return adopt(ctx, branches[0 if condition else 1].build(()))
        then, otherwise = _build_both(branches)
        if isinstance(then, ShapeError):
            return self._only(ctx, otherwise, then, condition)
        if isinstance(otherwise, ShapeError):
            return self._only(ctx, then, otherwise, None if condition is None else 1 - condition)
        if len(then.outputs) != len(otherwise.outputs):
            raise Conflict("its branches have different numbers of outputs")
        if condition is None:
            ctx.bodies += (then, otherwise)
            ctx.warnings += (*then.warnings, *otherwise.warnings)
        else:
            adopt(ctx, then, unless=condition)
            adopt(ctx, otherwise, unless=1 - condition)
        pairs = zip(output_types(then), output_types(otherwise))
        return tuple(either(ctx, a, b, condition) for a, b in pairs)

    def _only(
        self, ctx: Context, branch: Graph | ShapeError, error: ShapeError, fails: Dim | None
    ) -> Types:
        """The other branch cannot run at these shapes, and is taken where `fails` is 1."""
        if isinstance(branch, ShapeError):
            raise error
        cause = str(error).partition(". Its inputs")[0]
        if fails is None:
            words = f"one branch of {ctx.node!r} cannot run and is left out: {cause}."
            ctx.warnings.append(Note("branch-cannot-run", words))
        else:
            ctx.require_zero([fails], f"it takes a branch with a {cause}")
        return adopt(ctx, branch)

    def runs_body(self, node: Node, index: int) -> Dim:
        condition = truth(node.reads[0].type)
        if isinstance(condition, Expr) and len(node.bodies) == 2:
            return 1 - condition if index else condition
        return 1

    def counts_worst_case(self, node: Node) -> bool:
        return len(node.bodies) == 2 and truth(node.reads[0].type) is None


def _build_both(branches: Iterable[Body]) -> list[Graph | ShapeError]:
    built: list[Graph | ShapeError] = []
    for branch in branches:
        try:
            built.append(branch.build(()))
        except ShapeError as error:
            built.append(error)
    return built


@register()
class Loop(ControlFlow):
    def infer(self, ctx: Context, /, *inputs: Any, **_: Any) -> Types:
        own = self.own(inputs)
        limit, condition, *state = own + [None] * (2 - len(own))
        return run_loop(ctx, self.attrs["body"], limit, condition, state)

    def returned(self, node: Node, body: Graph) -> dict[Tensor, Tensor]:
        """A sequence that each trip appends to is not copied: the loop's result gains a tensor."""
        found = {}
        for given, result, outer in zip(body.inputs[2:], body.outputs[1:], node.outputs):
            producer = body.producers.get(result)
            appends = producer and producer.op.name == "SequenceInsert"
            if outer and producer and appends and producer.inputs[0] is given:
                found[result] = outer
        return found


@register()
class Scan(ControlFlow):
    """A loop over slices, whose state keeps its shape."""

    def infer(self, ctx: Context, /, *inputs: Any, **_: Any) -> Types:
        own = self.own(inputs)
        if self.opset >= 9:
            return self._scan(ctx, own)
        # The first version also takes sequence lengths, and runs once for each row of a batch.
        batch = own[1].shape[0]
        rows = self._scan(ctx, [kind.like(kind.shape[1:]) for kind in own[1:]])
        return tuple(kind.like((batch, *kind.shape)) for kind in rows)

    def _scan(self, ctx: Context, inputs: list[TensorType]) -> Types:
        count = self.attrs["num_scan_inputs"]
        state = [kind.like() for kind in inputs[:-count]]
        scanned = list(zip(inputs[-count:], self.attrs.get("scan_input_axes") or [0] * count))
        slices = [kind.like(replaced(kind.shape, axis)) for kind, axis in scanned]
        trips, *others = (kind.shape[axis] for kind, axis in scanned)
        for other in others:
            trips = ctx.same(trips, other, "its scanned inputs differ in length")
        rows = adopt(ctx, self.attrs["body"].build(state + slices))[len(state) :]
        axes = self.attrs.get("scan_output_axes") or [0] * len(rows)
        return (*state, *(_stacked(row, axis, trips) for row, axis in zip(rows, axes)))


def _stacked(row: TensorType, axis: int, count: Dim) -> TensorType:
    if row.known_shape is None:
        return row.like()
    axis = normal_axis(axis, row.rank + 1)
    return row.like((*row.shape[:axis], count, *row.shape[axis:]))


@register()
class SequenceMap(ControlFlow):
    """Its body is inferred once for each distinct row of members."""

    returns_body_outputs = True

    def infer(self, ctx: Context, /, *inputs: Any, **_: Any) -> Types:
        results: dict[Types, Types] = {}
        runs = []
        for row, count in _rows(self.own(inputs)):
            if row not in results:
                tag = f"@{len(results)}" if results else ""
                results[row] = adopt(ctx, self.attrs["body"].build(row, tag))
            runs.append((results[row], count))
        sequences = []
        for index in range(ctx.output_count):
            members = tuple((row[index], count) for row, count in runs)
            dtype = members[0][0].dtype if members else dtypes.UNKNOWN
            sequences.append(TensorType(dtype, None, members=members))
        return tuple(sequences)


def _rows(inputs: Sequence[TensorType]) -> list[tuple[Types, Dim]]:
    """The inputs of each run of the body, as runs of equal rows. A tensor goes into every row."""
    if inputs[0].members is None:
        raise Undetermined
    length = sum(count for _, count in inputs[0].members)
    columns = [((kind, length),) if kind.members is None else kind.members for kind in inputs]
    if all(len(column) == 1 for column in columns[1:]):
        rest = [column[0][0] for column in columns[1:]]
        return [((kind, *rest), count) for kind, count in columns[0]]
    return [(row, 1) for row in zip(*map(_one_by_one, columns))]


def _one_by_one(members: Iterable[tuple[TensorType, Dim]]) -> list[TensorType]:
    listed: list[TensorType] = []
    for kind, count in members:
        if not isinstance(count, int) or len(listed) + count > MAX_VALUES:
            raise Undetermined
        listed += [kind] * count
    return listed
