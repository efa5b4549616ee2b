"""Sizes scaled in float32, beside onnxruntime's."""

import math

import pytest

import liverange as lr

from support.onnx_text import model_of, runtime_shapes

RESIZED = """g (float[n] x) => (float[] y) <float[1] by = {0.53}> { y = Resize(x, , by) }"""
SHARE = """g (float[n] x) => (float[] y) <float[1] by = {0.3}> {
    s = Shape(x) f = Cast<to = 1>(s) m = Mul(f, by) c = Ceil(m) k = Cast<to = 7>(c)
    y = ConstantOfShape(k) }"""


@pytest.mark.parametrize("text", [RESIZED, SHARE])
@pytest.mark.parametrize("n", [10, 49, 50, 100, 200])
def test_a_scaled_size_is_the_runtimes(text, n):
    model = model_of(text)
    plan = lr.plan(model, {"n": n}, target="plain")
    assert [tuple(plan.tensors[-1].shape)] == runtime_shapes(model, {"n": n})
    if plan.peak_formula:
        assert eval(plan.peak_formula, {"n": n}) == plan.peak_bytes


def test_the_formula_stays_where_it_is_right():
    assert lr.plan(model_of(SHARE), {"n": 49}).peak_formula


def test_the_largest_value_follows_the_runtime():
    model = model_of(RESIZED)
    (shape,) = runtime_shapes(model, {"n": 100})
    budget = 4 * (1 + 100 + math.prod(shape))  # The scale, x and y.
    assert lr.plan(model, target="plain", max="n", budget=budget).max.value == 100


THROUGH = (
    "g (float[n] x) => (float[] y) { s = Shape(x) %s k = Cast<to = 7>(v) y = ConstantOfShape(k) }"
)
BACK_AGAIN = """f = Cast<to = 1>(s) side = Constant<value_floats = [800.0]>()
    by = Div(side, f) v = Mul(f, by)"""


@pytest.mark.parametrize(
    ("nodes", "n", "want"),
    [
        (BACK_AGAIN, 309, 799),
        (BACK_AGAIN, 400, 800),
        ("v = Cast<to = 10>(s)", 2049, 2048),
        ("v = Cast<to = 16>(s)", 259, 260),
        ("v = Cast<to = 2>(s)", 300, 44),
        ("v = Cast<to = 1>(s)", 2**24 + 1, 2**24),
        ("v = Cast<to = 12>(s)", 2**32 + 5, 5),
    ],
)
def test_a_size_loses_what_its_dtype_loses(nodes, n, want):
    model = model_of(THROUGH % nodes)
    plan = lr.plan(model, {"n": n}, target="plain")
    assert (plan.tensors[-1].shape, plan.accuracy) == ([want], "exact")
    if n < 2**20:
        assert runtime_shapes(model, {"n": n}) == [(want,)]


def test_it_is_so_while_another_dimension_is_open():
    model = model_of(THROUGH.replace("x)", "x, float[m] other)", 1) % BACK_AGAIN)
    assert lr.plan(model, {"n": 309}, target="plain").tensors[-1].shape == [799]


def test_it_is_so_within_a_branch():
    text = """g (float[n] x, bool c) => (float[] y) { y = If(c) <
        then_branch = a () => (float[] p) { %s p = ConstantOfShape(k) },
        else_branch = b () => (float[] q) { %s q = ConstantOfShape(k) }> }"""
    nodes = "s = Shape(x) v = Cast<to = 10>(s) k = Cast<to = 7>(v)"
    plan = lr.plan(model_of(text % (nodes, nodes)), {"n": 2049})
    assert [row.shape for row in plan.tensors if row.name == "y"] == [[2048]]
