import doctest

import pytest

import liverange as lr
from liverange.frontends.einsum import builder

SQUARE = 4 * 16 * 16


@pytest.fixture
def g():
    g = lr.EinsumBuilder()
    g.dims(n=16, m=None)
    g.axes(i="n", j="n", k=8, pair=2)
    return g


def peak(graph, target="static", **dims):
    graph.verify()
    return lr.plan(graph, dims, target=target).peak_bytes


def test_the_docstring_holds():
    assert doctest.testmod(builder) == (0, 5)


def test_sizes_are_symbolic_with_defaults_that_a_plan_overrides(g):
    x, w = g.input("x", "m n", "bf16"), g.weight("w", "n, k", "int4")
    graph = g.build(g.einsum(x, w, to="m k"))
    assert graph.dims == {"n": 16}
    assert lr.plan(graph).peak_bytes is None
    assert peak(graph, "plain", m=3) == 3 * 16 * 2 + 16 * 8 // 2 + 3 * 8 * 2
    assert peak(graph, "plain", m=3, n=10) == 3 * 10 * 2 + 10 * 8 // 2 + 3 * 8 * 2
    assert lr.plan(graph, target="plain", budget=64 + 48 * 100, max="m").max.value == 100


def test_a_default_of_an_unused_dimension_is_dropped(g):
    assert peak(g.build(g.map("exp", g.input("x", "k"))), "plain") == 2 * 32


def test_in_place_shares_storage_wherever_the_target_allows_it(g):
    x = g.input("x", "i j")
    graph = g.build(g.map("exp", x, into=x))
    assert [peak(graph, t) for t in ("plain", "static", "pytorch")] == [2 * SQUARE, SQUARE, SQUARE]


@pytest.mark.parametrize(
    ("function", "reads", "buffers"),
    [("add", ["i j", "i j"], 1), ("add", ["i j", "j i"], 2), ("softmax", ["i j"], 2)],
)
def test_static_reuses_a_dying_operand_only_if_it_is_read_in_step(g, function, reads, buffers):
    x = g.input("x", "i j")
    assert peak(g.build(g.map(function, *(x[axes] for axes in reads)))) == buffers * SQUARE


def test_broadcasting_by_name_makes_no_copy(g):
    row, x = g.input("row", "i"), g.input("x", "i j")
    y = g.map("sub", row, x)
    assert y.subscripts == ("i", "j")
    assert peak(g.build(y), "plain") == 64 + 2 * SQUARE


def test_positions_diagonals_and_flops(g):
    x = g.input("x", "pair i j")
    trace = g.reduce("sum", x["0 i i"], to="")
    product = g.einsum(x["0 i j"], x["1 j n"], to="i n")
    graph = g.build(trace, product)
    n = lr.symbol("n")
    assert [node.op.flops(node) for node in graph.nodes] == [n, 2 * n * n * n]
    assert peak(graph, "plain") == 2 * SQUARE + 4 + SQUARE


def test_a_binding_must_leave_every_position_and_axis(g):
    g.axes(inner="n - 4")
    graph = g.build(g.map("neg", g.input("x", "m")["3"]), g.map("neg", g.input("y", "inner")))
    assert peak(graph, "plain", m=4, n=5) == 16 + 4 + 4
    with pytest.raises(lr.ShapeError, match="no position 3"):
        peak(graph, m=3)
    with pytest.raises(lr.ShapeError, match="n - 4 would be empty"):
        peak(graph, m=4, n=4)


def test_a_kernel_is_never_folded_into_the_weights(g):
    made = g.kernel(to={"mask": "k pair", "scale": "k"}, dtypes={"mask": "bool"})
    plan = lr.plan(g.build(*made), align=1)
    assert (plan.weight_bytes, plan.peak_bytes) == (0, 16 + 32)


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        ("add", ["bf16", "fp32"], "float32"),
        ("mul", ["int64", "fp16"], "float16"),
        ("mul", ["bf16", 0.5], "bfloat16"),
        ("add", ["uint8", "int32"], "int32"),
        ("add", ["int8", 1], "int8"),
        ("less", ["fp32", 0], "bool"),
        ("where", ["bool", "fp16", 0], "float16"),
        ("mul", ["complex64", "fp32"], "complex64"),
        ("add", ["bf16", "fp16"], None),
        ("add", ["uint8", "int8"], None),
        ("mul", ["int32", 0.5], None),
        ("exp", ["int32"], None),
        ("mul", ["complex64", "fp64"], None),
        ("where", ["bool", 1, 0], None),
    ],
)
def test_a_result_has_the_widest_dtype_or_must_be_told(g, function, arguments, expected):
    given = [g.input(f"x{n}", "k", a) if isinstance(a, str) else a for n, a in enumerate(arguments)]
    if expected is None:
        with pytest.raises(lr.UsageError, match="Give the result's"):
            g.map(function, *given)
    else:
        assert g.map(function, *given).tensor.dtype.name == expected
    assert g.map(function, *given, dtype="fp64").tensor.dtype.name == "float64"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x: x["i"], "has 2 axes, but is read with 1"),
        (lambda g, x: x["i k"], "axis 'k' has size 8, but 'x' has n there"),
        (lambda g, x: x["i", "j"], "one string"),
        (lambda g, x: g.input("y", "pair")["2"], "no position 2"),
        (lambda g, x: g.input("y", "i i"), "stands twice"),
        (lambda g, x: g.input("y", "i", "string"), "no fixed size"),
        (lambda g, x: g.input("x", "i"), "defined twice"),
        (lambda g, x: g.einsum(x, to="k"), "no operand has the result's axis 'k'"),
        (lambda g, x: g.einsum("ij->i", x, to="i"), "not a tensor of this graph"),
        (lambda g, x: g.einsum(*[x] * 101, to="i"), "up to 100 operands"),
        (lambda g, x: g.map("exp", x, to="i"), "cannot drop axis 'j'"),
        (lambda g, x: g.map("add", x), "takes 2 arguments"),
        (lambda g, x: g.map("add", 1, 2, dtype="fp32"), "needs a tensor"),
        (lambda g, x: g.map("add", x, x["j i"], into=x), "read as .j, i."),
        (lambda g, x: g.map("copy", x, into=x, dtype="bf16"), "widths differ"),
        (lambda g, x: g.map("exp", x, into=g.input("y", "i j")), "not an operand"),
        (lambda g, x: g.map("add", g.map("exp", x, into=x), x), "'x' is read after 'exp_0'"),
        (lambda g, x: g.build(g.map("exp", x, into=x), x), "'x' is read after"),
        (lambda g, x: g.reduce("summ", x, to=""), "Did you mean 'sum'"),
        (lambda g, x: g.axes(z=2.5), "whole number"),
        (lambda g, x: g.axes(z=0), "at least 1"),
        (lambda g, x: g.dims(z="2*n"), "must be a number"),
        (lambda g, x: g.build(x), "computes nothing"),
        (lambda g, x: lr.EinsumBuilder().map("exp", x), "not a tensor of this graph"),
    ],
)
def test_a_mistake_is_named(g, mistake, message):
    with pytest.raises(lr.LiverangeError, match=message):
        mistake(g, g.input("x", "i j"))
