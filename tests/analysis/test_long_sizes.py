"""Sizes and formulas that would grow faster than their graphs."""

import random

import pytest

import liverange as lr
from liverange.ir.symbolic.dims import Substitution, maximum, minimum, symbol
from liverange.ir.symbolic.intervals import Intervals

from support.onnx_text import model_of, runtime_shapes

NUMBERS = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3}, "
NUMBERS += "int64[1] back = {-1}, int64[1] end = {9223372036854775807}"


def chain(block, count):
    nodes = " ".join(block.format(x=f"t{i}", y=f"t{i + 1}") for i in range(count))
    return model_of(f"g (float[n] t0) => (float[] t{count}) <{NUMBERS}> {{ {nodes} }}")


DIFFERENCE = "{y}a = Slice({x}, one, end) {y}b = Slice({x}, zero, back) {y} = Sub({y}a, {y}b)"
JOIN = """{y}a = Slice({x}, zero, end, zero, three) {y}b = Slice({x}, one, end, zero, two)
    {y} = Concat<axis = 0>({y}a, {y}b)"""


@pytest.mark.parametrize(
    ("block", "size"),
    [(DIFFERENCE, "max(n - 40, 0)"), ("{y} = Slice({x}, one, back)", "max(n - 80, 0)")],
)
def test_slices_in_a_row_stay_short(block, size):
    assert lr.plan(chain(block, 40)).tensors[-1].symbolic_shape == [size]


def test_a_size_too_long_for_a_formula_follows_from_numbers():
    model = chain(JOIN, 30)
    plan = lr.plan(model, {"n": 100_000}, target="plain")
    assert [tuple(plan.tensors[-1].shape)] == runtime_shapes(model, {"n": 100_000})
    assert (plan.accuracy, plan.peak_formula) == ("exact", None)
    (warning,) = lr.plan(model).warnings
    assert "no formula" in warning and "data" not in warning


def test_a_concat_of_many_sizes():
    b = lr.GraphBuilder()
    parts = [b.input(f"x{i}", [f"d{i}"]) for i in range(100)]
    graph = b.build(b.apply(lr.make_op("Concat", axis=0), *parts))
    dims = {f"d{i}": i + 1 for i in range(100)}
    assert lr.plan(graph, dims, target="plain").peak_bytes == 2 * 4 * 5050


def test_the_formula_of_a_graph_with_hundreds_of_symbols():
    rng, b = random.Random(0), lr.GraphBuilder()
    inputs = [b.input(f"x{i}", [f"d{i}", rng.randint(1, 9)]) for i in range(300)]
    grown = [b.apply(lr.make_op("Concat", axis=0), *[x] * rng.randint(1, 3)) for x in inputs]
    graph = b.build(*rng.sample(grown, 150))
    formula = compile(lr.plan(graph, target="plain").peak_formula, "formula", "eval")
    for _ in range(5):
        dims = {f"d{i}": rng.choice([1, 5, 1000]) for i in range(300)}
        assert eval(formula, dict(dims)) == lr.plan(graph, dims, target="plain").peak_bytes


@pytest.mark.parametrize("seed", range(40))
def test_an_interval_holds_every_value(seed):
    rng, sizes = random.Random(seed), [symbol("n"), symbol("m"), 3, -7]
    for _ in range(5):
        a, b = rng.choice(sizes[-2:] + sizes[:1]), rng.choice(sizes)
        by = maximum(b, 1)
        sizes.append(rng.choice([a + b, a - b, a * b, a // by, a % by, minimum(a, b), a // -2]))
    box = {name: tuple(sorted(rng.choices(range(1, 14), k=2))) for name in "nm"}
    low, high = Intervals(box)(sizes[-1])
    for n in range(box["n"][0], box["n"][1] + 1):
        for m in range(box["m"][0], box["m"][1] + 1):
            value = Substitution({"n": n, "m": m})(sizes[-1])
            assert low <= value <= high
            assert Intervals({"n": (n, n), "m": (m, m)})(sizes[-1]) == (value, value)
