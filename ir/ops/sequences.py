"""Sequences and optionals.

A sequence is run-length encoded, as pairs of a type and a count. An optional has the type of its
content, or is an empty sequence.
"""

from collections.abc import Iterable

from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.ir.ops.base import Conflict, Context, Op, View, normal_axis, register, replaced
from liverange.ir.ops.slicing import Concat, Split
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import MAX_VALUES, TensorType, Undetermined

Run = tuple[TensorType, Dim]


def sequence_of(dtype: DType, runs: Iterable[Run]) -> TensorType:
    """A sequence with no empty run, and with equal neighbours joined."""
    joined: list[Run] = []
    for kind, count in runs:
        if joined and joined[-1][0] == kind:
            joined[-1] = (kind, joined[-1][1] + count)
        elif count != 0:
            joined.append((kind, count))
    return TensorType(dtype, None, members=tuple(joined))


def _runs(sequence: TensorType) -> tuple[Run, ...]:
    if sequence.members is not None:
        return sequence.members
    if sequence.known_shape is not None:
        raise Conflict(f"{sequence} is a tensor, not a sequence")
    raise Undetermined


def _length(runs: Iterable[Run]) -> Dim:
    return sum(count for _, count in runs)


def _cut(runs: tuple[Run, ...], position: Dim) -> tuple[list[Run], list[Run]]:
    """The runs before a position, which counts from the end if negative, and those from it on."""
    left = position + _length(runs) * dims.is_less(position, 0)
    before, after = [], []
    for kind, count in runs:
        taken = dims.minimum(dims.maximum(left, 0), count)
        before.append((kind, taken))
        after.append((kind, count - taken))
        left = left - count
    return before, after


def _position(given: TensorType) -> Dim | None:
    return given.sizes()[0] if given.value else None


def _taking_one(ctx: Context, runs: tuple[Run, ...], position: Dim) -> list[Dim]:
    """For each run, 1 if it holds the member at this position and 0 if not."""
    length = _length(runs)
    reach = dims.maximum(position + 1, -position)
    ctx.require_at_least(length, reach, f"position {position} is outside {length} tensors")
    if len(runs) == 1:
        return [1]
    start = position + length * dims.is_less(position, 0)
    before, through = _cut(runs, start)[0], _cut(runs, start + 1)[0]
    return [b - a for (_, a), (_, b) in zip(before, through)]


def _any_of(ctx: Context, kinds: list[TensorType], dtype: DType) -> TensorType:
    """A type that covers all of these."""
    if len(set(kinds)) == 1:
        return kinds[0]
    if any(kind.known_shape is None for kind in kinds) or len({k.rank for k in kinds}) != 1:
        return TensorType(dtype, None)
    columns = zip(*(kind.shape for kind in kinds))
    return kinds[0].like(
        c[0] if len(set(c)) == 1 else ctx.unknown(dims.maximum(*c)) for c in columns
    )


@register()
class SequenceEmpty(Op):
    def infer(self, ctx: Context) -> TensorType:
        return sequence_of(dtypes.dtype(self.attrs.get("dtype", 1)), ())


@register()
class SequenceConstruct(Op):
    def infer(self, ctx: Context, *inputs: TensorType) -> TensorType:
        return sequence_of(inputs[0].dtype, ((x, 1) for x in inputs))


@register()
class SequenceLength(Op):
    def infer(self, ctx: Context, sequence: TensorType) -> TensorType:
        length = None if sequence.members is None else _length(sequence.members)
        return TensorType(dtypes.INT64, ()).with_values([length])


@register()
class SequenceInsert(Op):
    def infer(
        self, ctx: Context, sequence: TensorType, x: TensorType, at: TensorType | None = None
    ) -> TensorType:
        runs = _runs(sequence)
        if at is None:
            return sequence_of(x.dtype, (*runs, (x, 1)))
        position = _position(at)
        if position is None:  # The order is lost, so each member may be any.
            member = _any_of(ctx, [x, *(kind for kind, _ in runs)], x.dtype)
            return sequence_of(x.dtype, [(member, _length(runs) + 1)])
        before, after = _cut(runs, position)
        return sequence_of(x.dtype, (*before, (x, 1), *after))


@register()
class SequenceErase(Op):
    def infer(self, ctx: Context, sequence: TensorType, at: TensorType | None = None) -> TensorType:
        runs, position = _runs(sequence), -1 if at is None else _position(at)
        if position is None:
            member = _any_of(ctx, [kind for kind, _ in runs], sequence.dtype)
            return sequence_of(sequence.dtype, [(member, dims.maximum(_length(runs) - 1, 0))])
        taken = _taking_one(ctx, runs, position)
        return sequence_of(sequence.dtype, ((k, n - gone) for (k, n), gone in zip(runs, taken)))


@register()
class SequenceAt(Op):
    def infer(self, ctx: Context, sequence: TensorType, at: TensorType) -> TensorType:
        if sequence.members is None and sequence.known_shape is None:
            return sequence
        runs, position = _runs(sequence), _position(at)
        if position is None:
            return _any_of(ctx, [kind for kind, _ in runs], sequence.dtype)
        weighted = zip(runs, _taking_one(ctx, runs, position))
        options = [(kind, chosen) for (kind, _), chosen in weighted if chosen != 0]
        if len(options) == 1:
            return options[0][0]
        if len({None if k.known_shape is None else k.rank for k, _ in options} - {None}) != 1:
            return TensorType(sequence.dtype, None)
        return options[0][0].like(_chosen_size(options, axis) for axis in range(options[0][0].rank))


def _chosen_size(options: list[Run], axis: int) -> Dim:
    sizes = [kind.shape[axis] for kind, _ in options]
    if len(set(sizes)) == 1:
        return sizes[0]
    return dims.maximum(sum(size * chosen for size, (_, chosen) in zip(sizes, options)), 0)


@register()
class SplitToSequence(Op):
    def infer(self, ctx: Context, x: TensorType, split: TensorType | None = None) -> TensorType:
        try:
            return sequence_of(x.dtype, self._parts(ctx, x, split))
        except Undetermined:
            return TensorType(x.dtype, None)

    def _parts(self, ctx: Context, x: TensorType, split: TensorType | None) -> list[Run]:
        axis = normal_axis(self.attrs.get("axis", 0), x.rank)
        whole = x.shape[axis]

        def part(*size: Dim) -> TensorType:
            return x.like(replaced(x.shape, axis, *size))

        # The specification ignores `keepdims` beside a split. onnxruntime does not for a scalar 1.
        if split is None or (split.known_shape == () and split.value == (1,)):
            each = part(1) if self.attrs.get("keepdims", 1) else part()
            if not x.value or not isinstance(whole, int):
                return [(each, whole)]
            return [(each.with_values(x.array().take([i], axis)), 1) for i in range(whole)]
        if split.rank:
            return self._listed(ctx, x, axis, split)
        size = _position(split)
        if size is None:
            return [(part(ctx.unknown(whole)), ctx.unknown(whole))]
        rest = whole % size
        return [(part(size), whole // size), (part(rest), dims.minimum(rest, 1))]

    def _listed(self, ctx: Context, x: TensorType, axis: int, split: TensorType) -> list[Run]:
        if split.small_shape is None:
            return [(x.like(replaced(x.shape, axis, ctx.unknown(x.shape[axis]))), split.size)]
        if split.size == 0:
            return []
        return [(kind, 1) for kind in Split(axis=axis).infer(ctx, x, split)]


@register()
class ConcatFromSequence(Op):
    def infer(self, ctx: Context, sequence: TensorType) -> TensorType:
        try:
            return self._joined(ctx, _runs(sequence))
        except Undetermined:
            return TensorType(sequence.dtype, None)

    def _joined(self, ctx: Context, runs: tuple[Run, ...]) -> TensorType:
        if not runs:
            raise Undetermined
        stacked = self.attrs.get("new_axis", 0)
        axis = normal_axis(self.attrs["axis"], runs[0][0].rank + stacked)
        blocks = []
        for kind, count in runs:
            if stacked:
                shape = (*kind.shape[:axis], 1, *kind.shape[axis:])
                kind = kind.like(shape).with_values(kind.value)
            if kind.value and isinstance(count, int) and count <= MAX_VALUES:
                blocks += [kind] * count
            else:
                blocks.append(kind.like(replaced(kind.shape, axis, kind.shape[axis] * count)))
        return Concat(axis=axis).infer(ctx, *blocks)


@register()
class Optional(Op):
    view = View.FLAT

    def infer(self, ctx: Context, x: TensorType | None = None) -> TensorType:
        return sequence_of(self.attrs["type"].dtype, ()) if x is None else x


@register()
class OptionalGetElement(Op):
    view = View.FLAT

    def infer(self, ctx: Context, x: TensorType) -> TensorType:
        return x


@register()
class OptionalHasElement(Op):
    def infer(self, ctx: Context, x: TensorType | None = None) -> TensorType:
        # An optional input is planned as if it were given, but the caller may leave it out.
        return TensorType(dtypes.BOOL, ()).with_values([0] if x is None else None)
