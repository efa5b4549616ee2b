"""Nodes that need not run: those that do nothing, repeat another, or depend on weights alone."""

import math
from typing import Any

from liverange.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, INT64
from liverange.ir.tensors import Tensor
from liverange.runtimes.onnxruntime.draft import Draft, Step
from liverange.runtimes.onnxruntime.known_shapes import as_written, is_fixed
from liverange.runtimes.onnxruntime.rewrites.rules import on

_TO_THE_END = 2**63 - 1
_MOST_SHARED_VALUES = 8
_SHARED_DTYPES = (FLOAT16, FLOAT32, FLOAT64, INT32, INT64)
_MOST_FOLDED_BYTES = 2**30


def lift_constants(draft: Draft) -> None:
    """A Constant node is a weight from the start."""
    for step in [step for step in draft.steps if step.kind == "Constant"]:
        draft.remove(step)
        draft.folded.append(step.node)
        draft.constants[step.y], draft.known[step.y] = None, as_written(step.y)


def _drop(draft: Draft, step: Step, source: Tensor) -> None:
    """With several inputs, the runtime can tell which to pass on only if a node makes it."""
    if len(step.inputs) == 1 or source in draft.makers:
        draft.bypass(step, source)


@on("Identity")
def drop_identity(draft: Draft, step: Step) -> None:
    maker = draft.makers.get(step.x)
    if step.y not in draft.outputs:
        draft.bypass(step, step.x)
    elif maker and draft.uses(step.x) == draft.uses(step.y) == 1:
        draft.remove(step)
        draft.set_output(maker, maker.outputs.index(step.x), step.y)


@on("Slice")
def drop_whole_slice(draft: Draft, step: Step) -> None:
    starts, ends = draft.ints(step, "starts", 1), draft.ints(step, "ends", 2)
    strides = draft.values(step.input(4)) if step.input(4) else (1,)
    if (set(starts or ()), set(ends or ()), set(strides or ())) == ({0}, {_TO_THE_END}, {1}):
        _drop(draft, step, step.x)


@on("Dropout")
def drop_dropout(draft: Draft, step: Step) -> None:
    if step.input(2) is None or draft.scalar(step.input(2)) == 0:
        _drop(draft, step, step.x)


@on("Expand")
def drop_idle_expand(draft: Draft, step: Step) -> None:
    shape, wanted = draft.shape(step.x), draft.values(step.input(1))
    fits = shape is not None and wanted and len(wanted) <= len(shape)
    if fits and all(
        new <= 1 or new == old for old, new in zip((shape or ())[::-1], (wanted or ())[::-1])
    ):
        _drop(draft, step, step.x)


@on("Cast")
def drop_idle_cast(draft: Draft, step: Step) -> None:
    readers = draft.readers[step.y]
    if step.x.dtype == step.y.dtype or (readers and all(r.kind == "Shape" for r in readers)):
        draft.bypass(step, step.x)


@on("Add", "Sub", "Mul", "Div")
def drop_idle_arithmetic(draft: Draft, step: Step) -> None:
    """Adding 0, or multiplying by 1."""
    sides = (step.reads, step.reads[::-1])[: 1 + (step.kind in ("Add", "Mul"))]
    for x, constant in sides:
        rank, is_neutral = draft.rank(x), draft.scalar(constant) == int(step.kind in ("Mul", "Div"))
        if (
            is_neutral
            and x not in draft.constants
            and rank is not None
            and constant.type.rank <= rank
        ):
            _drop(draft, step, x)
            return


@on("Div")
def divide_directly(draft: Draft, step: Step) -> None:
    """`1 / a * b` is `b / a`."""
    if draft.scalar(step.x) == 1 and (product := draft.only_reader(step.y, "Mul")):
        draft.set_input(step, 0, product.besides(step.y))
        draft.absorb(step, product)


@on("Relu")
def drop_relu_before_clip(draft: Draft, step: Step) -> None:
    clip = draft.only_reader(step.y, "Clip")
    if clip and (clip.input(1) is None or clip.input(1) in draft.constants):
        draft.bypass(step, step.x)


@on("Not")
def swap_sides_of_where(draft: Draft, step: Step) -> None:
    readers = list(draft.readers[step.y])
    is_condition = (r.kind == "Where" and step.y not in r.inputs[1:] for r in readers)
    if readers and step.y not in draft.outputs and all(is_condition):
        for where in readers:
            draft.set_inputs(where, [step.x, where.inputs[2], where.inputs[1]])
        draft.remove(step)


def share_constants(draft: Draft) -> None:
    """Small equal constants become one, so that the nodes that read them can be found equal."""
    first: dict[Any, Tensor] = {}
    for tensor in draft.constants:
        values = draft.values(tensor)
        is_small = values and len(values) <= _MOST_SHARED_VALUES and tensor.dtype in _SHARED_DTYPES
        if is_small and tensor not in draft.outputs:
            shared = first.setdefault(tensor.type, tensor)
            if shared is not tensor:
                draft.redirect(tensor, shared)


def merge_equal_nodes(draft: Draft) -> None:
    first: dict[Any, Step] = {}
    for step in draft.order():
        if step.op.random or step.node.bodies or step.op.name == "DequantizeLinear":
            continue
        if step.kind != "ConstantOfShape" and any(map(_is_opaque, step.op.attrs.values())):
            continue
        key = (step.op, *step.inputs, *[tensor is None for tensor in step.outputs])
        earlier = first.setdefault(key, step)
        if earlier is not step and draft.outputs.isdisjoint(step.writes):
            for old, new in zip(step.writes, earlier.writes):
                draft.redirect(old, new)
            draft.remove(step)
            earlier.place = min(earlier.place, step.place)


def _is_opaque(attribute: object) -> bool:
    """Two tensors in attributes may differ although their types are equal."""
    return not isinstance(attribute, int | float | str | tuple)


def fold_constants(draft: Draft) -> None:
    for step in draft.order():
        if step not in draft.steps:
            continue
        draft.infer(step)
        for folded in [step] if _is_foldable(draft, step) else _quantised_unit(draft, step):
            draft.remove(folded)
            draft.folded.append(folded.node)
            sources = [tensor for tensor in folded.reads if tensor in draft.constants]
            for tensor in folded.writes:
                draft.make_constant(tensor, sources, [tensor])
            draft.prune(*folded.reads)


def _quantised_unit(draft: Draft, step: Step) -> list[Step]:
    """A weight stays quantised, unless all that is done to it ends in its being quantised again."""
    if step.kind != "DequantizeLinear" or draft.uses(step.y) != 1 or step.y in draft.outputs:
        return []
    (middle,) = draft.readers[step.y]
    is_unary = len(middle.inputs) == len(middle.writes) == 1 and not middle.op.random
    last = draft.only_reader(middle.y, "QuantizeLinear") if is_unary else None
    is_constant = last and all(tensor in draft.constants for tensor in step.reads + last.reads[1:])
    return [step, middle, last] if last and is_constant else []


def _is_foldable(draft: Draft, step: Step) -> bool:
    if step.kind == "Shape" and is_fixed(draft.shape(step.x)):
        # A file that declares a shape wrongly gets the nodes that it really needs.
        return draft.shape(step.x) == step.x.type.known_shape
    if any(tensor not in draft.constants for tensor in step.reads):
        return False
    if step.op.random or step.node.bodies or step.op.name == "DequantizeLinear":
        return False
    sizes = [tensor.type.nbytes if tensor.type.members is None else None for tensor in step.writes]
    return sum(size if isinstance(size, int) else math.inf for size in sizes) <= _MOST_FOLDED_BYTES
