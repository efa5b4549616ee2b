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
