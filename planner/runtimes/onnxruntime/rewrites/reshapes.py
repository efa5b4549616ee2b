"""Reshapes to computed shapes that need no computing, and slices that make one Split."""

from collections.abc import Iterator

from liverange.ir.ops.base import replaced
from liverange.ir.tensors import Tensor, TensorType
from liverange.runtimes.onnxruntime.draft import Draft, Step
from liverange.runtimes.onnxruntime.known_shapes import is_fixed, same_shape
from liverange.runtimes.onnxruntime.rewrites.rules import on

_FIRST_OPSET_OF_SPLITS = 13


@on("Reshape")
def simplify_reshape(draft: Draft, step: Step) -> None:
    if not step.op.attrs.get("allowzero") and not _fix_shape(draft, step):
        _join_reshapes(draft, step)


def _fix_shape(draft: Draft, step: Step) -> bool:
    """A size that is copied from the same axis is written 0, and one other size -1."""
    concat = draft.maker(step.input(1), "Concat")
    if concat is None or draft.uses(concat.y) != 1:
        return False
    sizes: list[int] = []
    for part in concat.reads:
        if (values := draft.values(part)) is not None:
            sizes += values
        elif _copies_axis(draft, part, step.x, len(sizes)):
            sizes.append(0)
        elif _is_one_size(draft, part):
            sizes.append(-1)
        else:
            return False
    if sizes.count(-1) > 1:
        return False
    draft.set_input(step, 1, draft.vector(concat.y, "fixed", sizes))
    draft.prune(concat.y)
    return True


def _gathered(draft: Draft, part: Tensor) -> tuple[Tensor, Tensor] | None:
    """The `x` and `i` of `Unsqueeze(Gather(Shape(x), i))`."""
    unsqueeze = draft.maker(part, "Unsqueeze")
    gather = unsqueeze and draft.maker(unsqueeze.x, "Gather")
    shape = gather and draft.maker(gather.x, "Shape")
    if not gather or not shape or shape.op.attrs.get("start") or "end" in shape.op.attrs:
        return None
    return shape.x, gather.reads[1]


def _copies_axis(draft: Draft, part: Tensor, x: Tensor, axis: int) -> bool:
    found = _gathered(draft, part)
    if found is None or draft.scalar(found[1]) != axis:
        return False
    source = found[0]
    if source is x:
        return True
    if draft.shape(source) is not None and draft.shape(x) is not None:
        return same_shape(draft.shape(source), draft.shape(x))
    # A square projection of the source has the source's shape.
    add = draft.maker(x, "Add")
    product = add and draft.maker(add.x, "MatMul")
    if not add or not product or product.x is not source or source not in draft.makers:
        return False
    width = draft.shape(add.reads[1]) if add.reads[1] in draft.constants else None
    return width is not None and len(width) == 1 and draft.shape(product.reads[1]) == width * 2


def _is_one_size(draft: Draft, part: Tensor) -> bool:
    def is_single(tensor: Tensor) -> bool:
        shape = draft.shape(tensor)
        return shape is not None and set(shape) <= {1}

    found, unsqueeze = _gathered(draft, part), draft.maker(part, "Unsqueeze")
    if is_single(part) or (found and is_single(found[1])):
        return True
    arithmetic = unsqueeze and draft.maker(unsqueeze.x, "Mul", "Div")
    return bool(arithmetic and is_single(arithmetic.x))


def _join_reshapes(draft: Draft, step: Step) -> None:
    row = [step]
    while follower := draft.only_reader(row[-1].y, "Reshape", "Squeeze", "Unsqueeze"):
        is_plain = follower.x is row[-1].y and not follower.op.attrs.get("allowzero")
        if not is_plain or not is_fixed(draft.shape(follower.y)):
            break
        row.append(follower)
    if len(row) > 1 and all(sizes := fixed_sizes(draft, row[-1].y)):
        draft.fuse(row, step.op, [step.x, draft.vector(row[-1].y, "shape", sizes)])


def fixed_sizes(draft: Draft, tensor: Tensor) -> list[int]:
    return [size for size in draft.shape(tensor) or () if isinstance(size, int)]


def split_at_once(draft: Draft) -> None:
    """Slices and Gathers that share out one axis of a tensor between them become a Split."""
    if draft.opset < _FIRST_OPSET_OF_SPLITS or draft.kinds["Slice"] + draft.kinds["Gather"] < 2:
        return
    made = (step.y for step in draft.order() if len(step.writes) == 1 and step.kind != "Shape")
    for x in [*draft.graph.inputs, *draft.constants, *made]:
        takers = [s for s in draft.readers[x] if s.kind in ("Slice", "Gather") and s.x is x]
        pieces = [piece for step in takers for piece in _piece(draft, step)]
        if len(takers) > 1 and len(pieces) == len(takers):
            _split(draft, x, sorted(pieces, key=lambda piece: piece[1].start))


def _piece(draft: Draft, step: Step) -> Iterator[tuple[int, range, Step]]:
    """The axis and the stretch of it that a step takes, if those are fixed."""
    shape = draft.shape(step.x)
    if step.kind == "Gather":
        axis, start = step.op.attrs.get("axis", 0), draft.scalar(step.input(1))
        end = None if start in (None, -1) else start + 1
    else:
        start, end, axis = (draft.scalar(step.input(index)) for index in (1, 2, 3))
        if end is None or (step.input(4) and draft.scalar(step.input(4)) != 1):
            return
    if shape and start is not None and axis is not None and -len(shape) <= axis < len(shape):
        size = shape[axis]
        if isinstance(size, int) and (stretch := range(size)[start:end]):
            yield axis % len(shape), stretch, step


def _split(draft: Draft, x: Tensor, pieces: list[tuple[int, range, Step]]) -> None:
    axes, stretches, steps = zip(*pieces)
    axis, shape = axes[0], draft.shape(x) or ()
    starts, stops = [each.start for each in stretches], [each.stop for each in stretches]
    if len(set(axes)) > 1 or [*starts, shape[axis]] != [0, *stops] or x.type.known_shape is None:
        return
    outputs = [step.y for step in steps]
    for index, step in enumerate(steps):
        if step.kind == "Gather" and not step.reads[1].type.rank:
            kind: TensorType = x.type.like(replaced(x.shape, axis, 1))
            outputs[index] = draft.tensor(step.y, "unsqueezed", kind)
            axes_given = draft.vector(step.y, "axes", [axis])
            draft.add(draft.op("Squeeze"), [outputs[index], axes_given], step.y)
    sizes = draft.vector(x, "split", map(len, stretches))
    split = draft.fuse(steps, draft.op("Split", axis=axis), [x, sizes], outputs)
    split.place = min(step.place for step in steps)
