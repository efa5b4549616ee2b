"""Symbolic sizes beside Python's integers, on random expressions."""

import itertools
import operator
import pickle
import random

import pytest

from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Substitution, maximum, minimum, symbol
from liverange.ir.symbolic.parsing import MAX_DIM_TEXT_CHARS, parse_dim
from liverange.ir.symbolic.polynomial import range_of
from liverange.support.errors import LimitError

RANGES = {"a": (1, None), "b": (0, None), "c": (2, 9)}
SYMBOLS = {name: symbol(name, *ends) for name, ends in RANGES.items()}
A, B, C = SYMBOLS.values()
SYMBOLIC = {"min": minimum, "max": maximum, "ceil": dims.ceil_divide}
NUMERIC = {"min": min, "max": max, "ceil": lambda a, b: -(-a // b)}
ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}
SEEDS = range(12)


def random_tree(rng, depth=3):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice([*RANGES, *RANGES, rng.randint(-4, 12)])
    kind = rng.choice(["+", "+", "-", "*", "//", "//", "%", "min", "max", "ceil"])
    if kind in ("//", "%", "ceil"):
        divisors = [2, 3, 4, 8, "a", "c", ("*", 2, "a"), ("+", "b", 1)]
        negative = [] if kind == "ceil" else [-3, ("-", 0, "c")]
        return kind, random_tree(rng, depth - 1), rng.choice(divisors + negative)
    return kind, random_tree(rng, depth - 1), random_tree(rng, depth - 1)


def value_of(tree, leaves, functions=NUMERIC):
    if not isinstance(tree, tuple):
        return leaves.get(tree, tree)
    kind, *operands = tree
    return (ARITHMETIC | functions)[kind](*(value_of(x, leaves, functions) for x in operands))


def size_of(tree):
    return value_of(tree, SYMBOLS, SYMBOLIC)


def points(rng):
    corners = itertools.product((1, 2, 7), (0, 1, 8), (2, 9))
    others = (
        (rng.randint(1, top), rng.randint(0, top), rng.randint(2, 9))
        for top in (5, 12, 12, 40, 40, 1000, 2**70)
    )
    return [dict(zip(RANGES, point)) for point in (*corners, *others)]


def cases(seed, count=60):
    rng = random.Random(seed)
    at = points(rng)
    for _ in range(count):
        tree = random_tree(rng)
        yield size_of(tree), [(point, value_of(tree, point)) for point in at]


@pytest.mark.parametrize("seed", SEEDS)
def test_arithmetic_and_ranges_agree_with_integers(seed):
    for size, values in cases(seed):
        low, high = range_of(size)
        for point, value in values:
            assert Substitution(point)(size) == value, (size, point)
            assert low <= value <= high, (size, point)


@pytest.mark.parametrize("seed", SEEDS)
def test_text_evaluates_and_parses_back(seed):
    for size, values in cases(seed):
        code, parsed = compile(str(size), "size", "eval"), parse_dim(str(size), SYMBOLS)
        for point, value in values:
            assert eval(code, {"__builtins__": {"min": min, "max": max}}, point) == value, size
            assert Substitution(point)(parsed) == value, (size, parsed, point)


@pytest.mark.parametrize("seed", SEEDS)
def test_substituting_in_two_stages_gives_the_same(seed):
    for size, values in cases(seed, 25):
        for point, value in values[::4]:
            part = Substitution({"a": point["a"]})(size)
            assert Substitution(point)(part) == value, (size, point)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_comparison_that_is_decided_holds_everywhere(seed):
    decided = 0
    for (x, xs), (y, ys) in itertools.pairwise(cases(seed)):
        pairs = [(p, q) for (_, p), (_, q) in zip(xs, ys)]
        for ask, holds in ((dims.less_equal, operator.le), (dims.equal, operator.eq)):
            if (answer := ask(x, y)) is not None:
                decided += 1
                assert {holds(p, q) for p, q in pairs} == {answer}, (x, y)
    assert decided >= 10


@pytest.mark.parametrize("seed", range(4))
def test_conditions_as_sizes(seed):
    for (x, xs), (y, ys) in itertools.pairwise(cases(seed, 25)):
        less, same = dims.is_less(x, y), dims.is_equal(x, y)
        chosen = dims.select(less, x, y + 1)
        for (point, p), (_, q) in zip(xs, ys):
            at = Substitution(point)
            assert (at(less), at(same), at(chosen)) == (p < q, p == q, p if p < q else q + 1)


def test_equal_polynomials_are_one_object():
    assert (A + B) * (A - B) is A * A - B * B
    assert (A + 1) - A == 1
    assert (A * B * 768) // (A * 12) == 64 * B
    assert (A * 6 + 4) % 3 == 1
    assert (A // 2) // 4 == A // 8
    assert pickle.loads(pickle.dumps(maximum(A // 3, B))) is maximum(A // 3, B)


def test_comparisons_that_shapes_need_are_decided():
    assert dims.less_equal(minimum(A, 512), A) is True
    assert dims.less_equal(A // 2, A) is True
    assert dims.less_equal(A, A * C) is True
    assert dims.less_equal(C, 1) is False
    assert dims.less_equal(A, 512) is None
    assert dims.equal(A, B) is None


@pytest.mark.parametrize("name", ["batch size", "max", "class", 'say "x"', "长度", "a\\b", "1st"])
def test_a_name_that_is_no_identifier_is_looked_up(name):
    size = 3 * symbol(name) // 2
    assert eval(str(size), {"dims": {name: 7}}) == 10
    assert parse_dim(str(size), {name: symbol(name)}) == size


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a + b", 18),
        (" 007 ", 7),
        ("floor(a/2) + 1", 4),
        ("ceiling(a/2)", 4),
        ("Max(a, b, 3)", 11),
        ("Mod(b, 4)", 3),
        ("2**10", 1024),
        ("1e3", 1000),
        ("-a + 2*b", 15),
    ],
)
def test_parsing_what_exporters_and_people_write(text, value):
    assert Substitution({"a": 7, "b": 11})(parse_dim(text, SYMBOLS)) == value


@pytest.mark.parametrize(
    "text",
    [
        *("", "a +", "z", "1.5", "True", "'a'", "a.real", "print(1)", "[a]", "1/0", "a//0", "a%0"),
        *("9**9**9", "1e999", "\0", "(" * 300 + "a" + ")" * 300, "1+" * MAX_DIM_TEXT_CHARS + "1"),
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_other_text_is_no_size(text):
    assert parse_dim(text, SYMBOLS) is None


def test_an_expression_cannot_grow_without_limit():
    size = sum(symbol(f"s{index}") for index in range(200))
    with pytest.raises(LimitError, match="--input"):
        size * size
