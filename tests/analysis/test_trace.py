"""Strides, memory spaces, the order of events, and graphs that stay as they were built."""

import dataclasses
import random

import numpy as np
import pytest

import liverange as lr
from liverange.ir.ops.base import View
from liverange.ir.tensors import Space
from liverange.runtimes.registry import TARGETS


def random_view(draw, array):
    """An operator, and what numpy makes of the array under it."""
    kind = draw.choice(["Transpose", "Transpose", "Slice", "Reshape"])
    if kind == "Transpose":
        perm = tuple(draw.sample(range(array.ndim), array.ndim))
        return lr.make_op(kind, perm=perm), array.transpose(perm)
    if kind == "Slice":
        axis, step = draw.randrange(array.ndim), draw.choice([1, 2])
        end = draw.choice([array.shape[axis], -(-array.shape[axis] // 2)])
        op = lr.make_op(kind, starts=(0,), ends=(end,), axes=(axis,), steps=(step,))
        return op, array[(slice(None),) * axis + (slice(0, end, step),)]
    first = draw.choice([d for d in range(1, array.size + 1) if array.size % d == 0])
    shape = draw.choice([(first, array.size // first), (1, first, array.size // first)])
    return lr.make_op(kind, shape=shape), array.reshape(shape)


@pytest.mark.parametrize("seed", range(100))
def test_a_reshape_is_a_view_where_numpy_needs_no_copy(seed):
    draw, builder = random.Random(seed), lr.GraphBuilder()
    original = array = np.zeros((2, 4, 6), np.float32)
    x = builder.input("x", array.shape)
    while len(builder.nodes) < 5 and np.shares_memory(array, original):
        op, array = random_view(draw, array)
        x = builder.apply(op, x)
    last = lr.plan(builder.build(x), target="pytorch").tensors[-1]
    assert (last.buffer == "x") == np.shares_memory(array, original)


def test_any_input_can_be_the_one_that_is_viewed():
    class Second(lr.Op):
        view, viewed = View.FLAT, 1

        def infer(self, ctx, _, x):
            return x

    builder = lr.GraphBuilder()
    y = builder.apply(Second(), builder.input("a", [2]), builder.input("b", [3]))
    assert lr.plan(builder.build(y)).tensors[-1].buffer == "b"


def test_a_step_allocates_its_outputs_and_each_scratch_before_it_frees():
    builder = lr.GraphBuilder()
    mask, x = builder.input("mask", [4], "bool"), builder.input("x", [4])
    y = builder.apply("Where", mask, builder.apply("Relu", x, name="r"), x, name="y")
    trace = lr.plan(builder.build(y), target="onnxruntime").basis.usage.trace
    events = ["-+"[event.allocates] + event.buffer.name for event in trace.events()]
    assert events[:6] == ["+mask", "+x", "+r", "+y", "+y:scratch", "+y:scratch1"]
    assert sorted(events[6:]) == sorted(f"-{event[1:]}" for event in events[:6])


def test_what_is_on_the_host_is_no_part_of_the_peak():
    builder = lr.GraphBuilder()
    x = builder.input("x", [10])
    builder.space = Space.HOST
    away = builder.apply("Relu", x)
    builder.space = Space.DEVICE
    plan = lr.plan(builder.build(builder.apply("Relu", away)), target="plain")
    assert (plan.peak_bytes, plan.basis.usage.host_peak) == (40, 40)


def test_a_second_build_leaves_the_first_graph_as_it_was():
    builder = lr.GraphBuilder()
    middle = builder.apply("Relu", builder.input("x", [4]))
    first = builder.build(builder.apply("Tanh", middle))
    before = str(first), [tensor.role for tensor in first.tensors()], lr.plan(first).to_dict()
    second = builder.build(middle)
    assert (str(first), [t.role for t in first.tensors()], lr.plan(first).to_dict()) == before
    roles = [tensor.role for tensor in lr.plan(second, target="plain").tensors]
    assert roles == ["input", "output", "intermediate"]
    for record, field in ((middle, "role"), (first.nodes[0], "holds"), (lr.plan(first), "max")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(record, field, None)


def test_a_target_keeps_its_rules_under_another_name():
    builder = lr.GraphBuilder()
    graph = builder.build(builder.apply(lr.make_op("Softmax", axis=0), builder.input("x", [4, 4])))
    renamed = dataclasses.replace(TARGETS["onnxruntime"], name="mine")
    for target in ("onnxruntime", renamed):
        assert lr.plan(graph, target=target).peak_bytes == 4 * 64  # Two are transposed copies.


def test_a_config_loads_with_its_blocks_and_weights():
    graph = lr.load("tiny")
    assert graph.blocks.names == ("layers.0", "layers.1")
    weights = [tensor for tensor in graph.resident if tensor.role.value == "weight"]
    counted = sum(tensor.type.size * graph.blocks.copies(tensor.scope) for tensor in weights)
    assert counted == lr.serve("tiny").parameters
