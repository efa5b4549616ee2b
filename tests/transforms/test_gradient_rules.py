"""Each gradient rule on a small graph, against finite differences."""

import numpy as np
import pytest

from liverange.ir import dtypes
from liverange.ir.builder import GraphBuilder
from liverange.ir.ops.base import KERNELS, find_op, make_op
from liverange.ir.ops.kernels.experts import TopKScores
from liverange.support.errors import UsageError
from liverange.transforms.training.autodiff import differentiate

from support.interpreter import Run, bound, finite_difference
from support.numpy_kernels import REDUCTIONS, UNARY

SIZES = {"n": 3}
MASK = "mask"


def case(name, *shapes, **attrs):
    return pytest.param(name, attrs, shapes, id=f"{name}-{shapes}-{attrs}".replace(" ", ""))


BROADCASTS = [[(2, 3), (2, 3)], [("n", 2), (2,)], [(2, 1, 3), (4, 1)], [(), (2,)], [(1, 2), (2,)]]
CASES = [
    *(case(name, (2, "n")) for name in UNARY),
    *(case(name, *shapes) for name in ("Add", "Sub", "Mul", "Div") for shapes in BROADCASTS),
    case("Sum", (2, 3), (3,), (2, 1)),
    case("Where", MASK, (2, 3), (3,)),
    case("Masked", (2, 3), MASK, keep=False, fill=5.0),
    case("Masked", (3,), MASK, keep=True, factor=1.25),
    case("Scale", (3,), factor=2.0, offset=1.0),
    case("Scale", (3,), offset=1.0),
    case("Scale", (3,), divisor=4),
    case("Power", (3,), exponent=3),
    case("Cast", (3,), to=dtypes.BFLOAT16),
    case("Clip", (4, 4), min=0.5, max=0.9),
    case("FusedDropout", (4, 4), rate=0.3, seed="drop"),
    *(case("MatMul", a, b) for a in [(3,), (2, 3), (4, 1, 2, 3)] for b in [(3,), (5, 3, 2)]),
    case("Gemm", (2, 3), (3, 4)),
    case("Gemm", (3, 2), (4, 3), (4,), transA=1, transB=1, alpha=0.5, beta=2.0),
    case("Linear", (2, "n", 3), (4, 3), (4,)),
    case("Einsum", (2, 3), (3, 4), (4, 2), equation="ij,jk,kl->il"),
    case("Einsum", (2, "n"), (4,), equation="ij,k->k"),
    case("Einsum", (2, 3), equation="ij->"),
    case("Einsum", (2, 3), (4, 3), equation="ij,kj"),
    case("Einsum", (2, 1), (2, 3), equation="ij,ij->i"),
    case("Einsum", (4, 1, 2), (3, 2), equation="...i,...i->..."),
    case("Identity", (3,)),
    case("Copy", (3,)),
    case("Reshape", (2, "n", 2), shape=(4, -1)),
    case("Reshape", (), shape=(1, 1)),
    case("Flatten", (2, 3, 2), axis=2),
    case("Squeeze", (2, 1, 3), axes=(1,)),
    case("Unsqueeze", (2, 3), axes=(0, -1)),
    case("Transpose", (2, 3, 4), perm=(1, 2, 0)),
    case("Transpose", (2, 3, 4)),
    case("Expand", (3, 1), shape=(2, 1, 4)),
    case("Slice", (5, "n"), starts=(1, -2), ends=(5, 9), steps=(2, 1)),
    case("Slice", (2, 5), starts=(-1,), ends=(0,), axes=(-1,), steps=(-2,)),
    case("Concat", (2, 1), (2, "n"), (2, 2), axis=-1),
    case("Split", (2, 6), axis=1, split=(1, 3, 2)),
    *(
        case(name, (2, "n", 4), keepdims=keep, **axes)
        for name in REDUCTIONS
        for keep in (0, 1)
        for axes in ({}, {"axes": (1,)}, {"axes": (-1, 0)})
    ),
    *(case(name, (2, 3, 4), axis=axis) for name in ("Softmax", "LogSoftmax") for axis in (1, -1)),
    case("ScaledSoftmax", (2, 4, 4), factor=0.5, causal=True, window=2),
    case("FusedNorm", (2, 3, 4), (4,)),
    case("FusedNorm", (2, 3, 4), (4,), (4,)),
    case("FlashAttention", (2, 3, 4, 2), (2, 3, 2, 2), (2, 3, 2, 5), causal=False, window=None),
    case("FlashAttention", (1, 4, 2, 2), (1, 4, 1, 2), (1, 4, 1, 2), (2,), causal=True, window=2),
]


def expect_true_gradients(builder, result):
    """The result is weighted at random, so that a misplaced element shows."""
    random = np.random.default_rng(0)
    sources = [tensor for tensor in builder.inputs if tensor.dtype.kind == "float"]
    graph = builder.build(builder.apply("Mul", result, builder.weight("weighting", result.shape)))
    feed = {}
    for tensor in (*graph.inputs, *graph.resident):
        values = random.uniform(0.2, 1.2, bound(tensor.shape, SIZES))
        feed[tensor.name] = values > 0.7 if tensor.dtype == dtypes.BOOL else values
    joint, gradients = differentiate(graph, sources)
    joint.verify()
    run = Run(joint, [feed], SIZES).through()
    for source in sources:
        grad = gradients[source]
        assert (grad.shape, grad.dtype) == (source.shape, source.dtype)
        direction = random.normal(size=run[source].shape)
        expected = finite_difference(graph, feed, {source.name: direction}, SIZES)
        assert (run[grad] * direction).sum() == pytest.approx(expected, rel=1e-6, abs=1e-8)


@pytest.mark.parametrize(("name", "attrs", "shapes"), CASES)
def test_a_rule_gives_the_finite_difference(name, attrs, shapes):
    builder = GraphBuilder()
    inputs = [
        builder.input(MASK, (2, 3), "bool") if shape is MASK else builder.input(f"x{i}", shape)
        for i, shape in enumerate(shapes)
    ]
    op = (find_op(name, KERNELS) or find_op(name))(**attrs)
    expect_true_gradients(builder, builder.apply(op, *inputs))


def test_only_chosen_scores_get_a_gradient():
    builder = GraphBuilder()
    expect_true_gradients(builder, builder.apply(TopKScores(count=2), builder.input("x", (3, 5))))


@pytest.mark.parametrize("seed", range(60))
def test_sums_of_gradients_overwrite_nothing_that_is_still_needed(seed):
    """Random graphs in which tensors are read many times, and gradients are views of others."""
    random, builder = np.random.default_rng(seed), GraphBuilder()
    tensors = [builder.input(name, (3, 3)) for name in "xy"]
    for _ in range(10):
        a, b = (tensors[i] for i in random.integers(len(tensors), size=2))
        name = random.choice(["Add", "Sub", "Mul", "MatMul", "Tanh", "Transpose", "Mean", "Join"])
        if name == "Mean":
            made = builder.apply("Sub", a, builder.apply(make_op("ReduceSum", axes=(0,)), b))
        elif name == "Join":
            joined = builder.apply(make_op("Concat", axis=0), a, b)
            made = builder.apply(make_op("Slice", starts=(1,), ends=(4,)), joined)
        else:
            made = builder.apply(str(name), *([a] if name in ("Tanh", "Transpose") else [a, b]))
        tensors.append(made)
    expect_true_gradients(builder, builder.apply("Sum", *tensors))


def test_a_frozen_weight_costs_no_gradient_and_saves_no_input():
    builder = GraphBuilder()
    x, weight = builder.input("x", (2, 3)), builder.weight("weight", (3, 4))
    joint, gradients = differentiate(builder.build(builder.apply("MatMul", x, weight)), [x])
    assert list(gradients) == [x]
    assert not any(x in node.reads for node in joint.nodes if node.phase == "backward")


@pytest.mark.parametrize("op", [make_op("ReduceL2"), make_op("Einsum", equation="ii->i")])
def test_an_operator_without_a_rule_is_named(op):
    builder = GraphBuilder()
    x = builder.input("x", (3, 3))
    with pytest.raises(UsageError, match="cannot differentiate node 'odd'"):
        differentiate(builder.build(builder.apply(op, x, name="odd")), [x])
