"""Values for dimensions, sizes that data decides, and how the peak grows."""

import numpy as np
import pytest

import liverange as lr
from liverange.analysis.growth import takeovers

from support.onnx_text import model_of, runtime_shapes

CACHE = """g (float[past, 4] old, float[seq, 4] new, float[total, 4] mask) => (float[] y) {
    all = Concat <axis = 0> (old, new) y = Concat <axis = 1> (all, mask) }"""
PICKED = "g (float[n] x) => (int64[] y) { y = NonZero(x) }"
LEFT_OVER = """g (float[n] x) => (float[] y) {
    picked = NonZero(x) k = Shape <start = 1> (picked) n = Shape(x) rest = Sub(n, k)
    s = Concat <axis = 0> (rest, n) y = ConstantOfShape(s) }"""
COUNTED = """g (int64 stop) => (int64[] y) <int64 zero = {0}, int64 one = {1}> {
    y = Range(zero, stop, one) }"""


def plain(text, dims=None, **options):
    return lr.plan(model_of(text), dims, target="plain", **options)


def row(plan, name):
    return next(tensor for tensor in plan.tensors if tensor.name == name)


def test_ties_resolve_in_any_order():
    plan = plain(CACHE, {"total": "past + seq", "past": "2*seq", "seq": np.int64(3)})
    assert plan.dims == {"total": 9, "past": 6, "seq": 3}


def test_an_open_dimension_leaves_a_formula():
    plan = plain(CACHE, {"total": "past+seq", "past": 2})
    assert (plan.unbound_dims, plan.peak_bytes, plan.weight_bytes) == (["seq"], None, 0)
    assert (row(plan, "old").bytes, row(plan, "all").shape) == (32, [None, 4])
    assert "64*seq + 128" in str(plan)
    assert "--dim seq=N" in str(plan)


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"sq": 1}, "Did you mean 'seq'"),
        ({"seq": -1}, "from 0 to"),
        ({"seq": 2**200}, "from 0 to"),
        ({"seq": 1.5}, "cannot be 1.5"),
        ({"seq": "3/2"}, "cannot be '3/2'"),
        ({"seq": True}, "cannot be True"),
        ({"seq": "pats+1"}, "the model's dimensions: past, seq, total"),
        ({"seq": "seq+1"}, "circle"),
        ({"seq": "past", "past": "total", "total": "seq"}, "circle"),
        ({"past": "total-seq", "seq": 5, "total": 3}, "'past' must be from 0"),
        ({"past": 1, "seq": 1, "total": 3}, "shape conflict at node .*total=3"),
    ],
)
def test_values_that_cannot_be(dims, message):
    with pytest.raises(lr.LiverangeError, match=message):
        plain(CACHE, dims)


@pytest.mark.parametrize("n", [0, 1, 5])
def test_a_dimension_of_zero_is_inferred_again(n):
    text = """g (float[n, 2] x) => (float[] y) <int64[1] zero = {0}, int64[1] one = {1}> {
        first = Slice(x, zero, one) y = Concat <axis = 0> (first, x) }"""
    plan = plain(text, {"n": n})
    assert [tuple(row(plan, "y").shape)] == runtime_shapes(model_of(text), {"n": n})
    assert eval(plan.activation_peak_formula, {"n": n}) == plan.activation_peak_bytes


def test_a_built_graph_keeps_to_the_ranges_of_its_symbols():
    b = lr.GraphBuilder()
    graph = b.build(b.apply("Relu", b.input("x", ["n", lr.symbol("m", low=0, high=8)])))
    assert lr.plan(graph, {"n": 3, "m": 0}).peak_bytes == 0
    with pytest.raises(lr.UsageError, match="'n' must be at least 1"):
        lr.plan(graph, {"n": 0, "m": 1})
    with pytest.raises(lr.LiverangeError, match="at most 8"):
        lr.plan(graph, {"n": 1, "m": 9})
    assert lr.plan(graph, {"n": 1}, max="m", budget="1GB").max.value == 8


def test_a_size_past_the_limit_is_refused():
    b = lr.GraphBuilder()
    with pytest.raises(lr.LimitError, match="Check the dimensions"):
        str(lr.plan(b.build(b.input("x", ["n"] * 200)), {"n": 2**100}))


def test_a_size_that_data_decides_is_taken_at_its_bound():
    plan = plain(PICKED, {"n": 10}, budget=119)
    assert (plan.accuracy, plan.peak_bytes) == ("upper_bound", 40 + 80)
    assert (row(plan, "y").shape, row(plan, "y").max_shape) == ([1, None], [1, 10])
    assert "at most 120 B" in str(plan)
    assert "May not fit" in str(plan)


def test_such_a_size_can_be_bound():
    size = row(plain(PICKED), "y").symbolic_shape[1]
    assert f"--dim {size}=N" in plain(PICKED, {"n": 10}).warnings[0]
    plan = plain(PICKED, {"n": 10, size: 3})
    assert (plan.accuracy, plan.peak_bytes, plan.warnings) == ("exact", 40 + 24, [])


def test_a_bound_covers_sizes_that_fall_as_the_count_rises():
    size = row(plain(LEFT_OVER), "picked").symbolic_shape[1]
    plan = plain(LEFT_OVER, {"n": 30})
    peaks = [plain(LEFT_OVER, {"n": 30, size: k}).peak_bytes for k in (0, 15, 30)]
    assert (plan.accuracy, row(plan, "y").max_shape) == ("upper_bound", [30, 30])
    assert plan.peak_bytes >= max(peaks) > 4 * 30 * 30


def test_a_size_without_a_bound_never_fits_for_sure():
    plan = plain(COUNTED, budget="1GB")
    assert (plan.accuracy, plan.fits, row(plan, "y").bytes) == ("lower_bound", None, None)
    assert plan.activation_peak_bytes == 8
    assert "at least" in str(plan)
    assert plain(COUNTED, budget=1).fits is False


def attention():
    """Wide logits rule while the keys are few, and the scores when they are many."""
    b = lr.GraphBuilder()
    q, k = b.input("q", ["seq", 1]), b.input("k", [1, "total"])
    b.input("cache", ["past", 1])
    mixed = b.apply(lr.make_op("ReduceSum", axes=(1,)), b.apply("MatMul", q, k, name="scores"))
    return b.build(b.apply("MatMul", mixed, b.weight("w", [1, 500]), name="logits"))


def test_a_takeover_is_where_the_peak_moves_with_ties_kept():
    graph, dims = attention(), {"seq": 10, "past": 20, "total": "past+seq"}
    usage = lr.plan(graph, dims, target="plain").basis.usage
    found = takeovers(usage.lifetimes.activation_terms, usage.binding)
    assert {takeover.dimension for takeover in found} == {"seq", "past"}
    for name, value, _ in found:
        rows = lr.plan(graph, dims, target="plain", sweep={name: [value - 2, value]}).sweep
        assert [row.peak_step.node == "logits" for row in rows] == [True, False]
