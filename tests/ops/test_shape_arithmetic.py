"""Shapes that a graph computes, as exporters write them: right at every binding, and short."""

import random

import pytest

from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Substitution, symbol
from liverange.ir.symbolic.facts import Facts

from support.operators import expect_like_runtime, text_model

GRID = [{"b": 2, "n": n, "m": m} for n in (1, 2, 3, 4, 7, 8, 9, 21) for m in (1, 2, 5, 8)]
NUMBERS = {"zero": 0, "one": 1, "two": 2, "four": 4, "minus": -1, "back": -4, "end": 2**63 - 1}
PRELUDE = "".join(f"{name} = Constant<value_ints=[{v}]>() " for name, v in NUMBERS.items())
PRELUDE += "n = Shape(x) m = Shape(y) "


def last_shape(nodes, inputs="(float[n] x, float[m] y)", bindings=GRID):
    graph = expect_like_runtime(text_model(inputs, PRELUDE + nodes), bindings)
    return [str(size) for size in graph.nodes[-1].writes[0].shape]


def test_padding_to_a_whole_number_of_windows():
    nodes = """
        over = Mod(n, four) short = Sub(four, over) margin = Mod(short, four)
        pads = Concat<axis=0>(zero, margin)
        padded = Pad(x, pads)
        shape = Concat<axis=0>(minus, four)
        windows = Reshape(padded, shape)
    """
    assert last_shape(nodes) == ["((n + 3)//4)", "4"]


def test_a_roll_gives_the_size_back():
    nodes = "a = Slice(x, back, end) b = Slice(x, zero, back) z = Concat<axis=0>(a, b)"
    assert last_shape(nodes) == ["n"]


def test_a_sliding_window():
    assert last_shape("z = Slice(x, back, end)") == ["min(n, 4)"]


def test_a_choice_between_the_compared_sizes():
    nodes = "less = Less(n, m) least = Where(less, n, m) z = ConstantOfShape(least)"
    assert len(last_shape(nodes)[0]) <= len("max(n - max(n - m, 0), 0)")


def test_expand_with_minus_one():
    nodes = """
        asked = Concat<axis=0>(m, minus)
        rank = Shape(asked)
        ones = ConstantOfShape<value=int64[1] {1}>(rank)
        marks = Mul(ones, minus)
        kept = Equal(asked, marks)
        shape = Where(kept, ones, asked)
        z = Expand(x, shape)
    """
    assert last_shape(nodes) == ["m", "n"]


def test_a_size_scaled_as_a_float():
    nodes = """
        real = Cast<to=1>(n)
        scale = Constant<value_floats=[1.5]>()
        scaled = Mul(real, scale) up = Ceil(scaled) size = Cast<to=7>(up)
        z = ConstantOfShape(size)
    """
    assert last_shape(nodes) == ["((3*n + 1)//2)"]


def test_a_length_spelt_with_divisions_towards_zero_matches_the_convolution():
    nodes = """
        w = Constant<value=float[1,1,4] {1, 1, 1, 1}>()
        axes = Constant<value_ints=[0, 1]>()
        signal = Unsqueeze(x, axes)
        frames = Conv<strides=[2]>(signal, w)
        room = Sub(n, four) hops = Div(room, two) count = Add(hops, one)
        shape = Concat<axis=0>(count, minus)
        z = Reshape(frames, shape)
    """
    assert last_shape(nodes) == ["(n//2) - 1", "1"]


def test_broadcasts_of_axes_that_may_be_empty_do_not_nest():
    nodes = "s0 = Slice(x, one, end) s1 = Slice(y, one, end)"
    nodes += "".join(f" s{i + 2} = Add(s{i + 1}, s{i % 2})" for i in range(30))
    assert last_shape(nodes) == ["max(m - 1, n - 1)*min(m - 1, n - 1, 1)"]


def drawn_program(rng):
    """Integer arithmetic on two sizes, with nothing that can fail at run time."""
    names, lines = ["n", "m", "n", "m", "one", "two", "four", "back"], []
    for i in range(7):
        a, b, c, d = (rng.choice(names[-3:] + names) for _ in range(4))
        divisor = rng.choice(["two", "four", "back", "m"])
        compare = rng.choice(["Less", "Equal", "GreaterOrEqual"])
        lines.append(
            rng.choice(
                [
                    f"v{i} = {rng.choice(['Add', 'Sub', 'Mul', 'Min', 'Max'])}({a}, {b})",
                    f"v{i} = {rng.choice(['Div', 'Mod', 'Mod<fmod=1>'])}({a}, {divisor})",
                    f"v{i} = {rng.choice(['Abs', 'Neg', 'Sign'])}({a})",
                    f"c{i} = {compare}({a}, {b}) v{i} = Where(c{i}, {c}, {d})",
                    f"c{i} = {compare}({a}, {b}) v{i} = Where(c{i}, {b}, {a})",
                    f"s{i} = Slice(x, {a}, {b}, zero, {divisor}) v{i} = Shape(s{i})",
                ]
            )
        )
        names.append(f"v{i}")
    return " ".join(lines)


@pytest.mark.parametrize("seed", range(60))
def test_drawn_arithmetic_has_the_values_of_a_run(seed):
    model = text_model("(float[n] x, float[m] y)", PRELUDE + drawn_program(random.Random(seed)))
    graph = expect_like_runtime(model, GRID)
    assert graph.nodes[-1].writes[0].type.value is not None


@pytest.mark.parametrize("seed", range(40))
def test_facts_change_no_value_where_they_hold(seed):
    rng, n, m = random.Random(seed), symbol("n"), symbol("m")

    def drawn():
        return (rng.choice([n, m, n * m, n - m]) + rng.randint(-9, 3)) // rng.randint(1, 4)

    stated, facts = drawn(), Facts()
    facts.state(stated)
    size = dims.maximum(stated, 0) * dims.minimum(drawn(), drawn()) + dims.is_less(drawn(), 0)
    simpler = dims.cancelled(facts.simplify(size))
    for at in (Substitution({"n": i, "m": j}) for i in range(1, 14) for j in range(1, 14)):
        assert at(stated) < 0 or at(simpler) == at(size)


def test_a_fact_gives_a_symbol_its_least_value():
    samples, facts = symbol("samples"), Facts()
    facts.state((samples + 240) // 320 - 2)
    assert facts.simplify(dims.maximum(samples, 400)) == samples
    assert facts.simplify(dims.maximum(samples, 401)) != samples
