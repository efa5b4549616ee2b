"""The largest value that fits, beside trying every value; sweeps and budgets."""

import random

import pytest

import liverange as lr

from support.onnx_text import model_of
from support.replay import random_program
from support.textbook import TENSORS_ONLY

CHAIN = "g (float[n, 16] x) => (float[] y) { y = Neg(x) }"
RESHAPED = """g (float[n, 16] x) => (float[] y) <int64[2] s = {%s}> {
    r = Reshape(x, s) y = Neg(r) }"""
CACHE = """g (float[past, 4] old, float[seq, 4] new, float[total, 4] mask) => (float[] y) {
    all = Concat <axis = 0> (old, new) y = Concat <axis = 1> (all, mask) }"""
TABLE = f"""g (float[n] x) => (float[] y)
    <float[40] table = {{{", ".join("0" * 40)}}}, int64[1] zero = {{0}}> {{
    n = Shape(x) part = Slice(table, zero, n) y = Add(x, part) }}"""
WINDOW = """g (float[1, 1, n] x) => (float[] y) <float[1, 1, 9] w = {1, 1, 1, 1, 1, 1, 1, 1, 1}> {
    y = Conv <strides = [2]> (x, w) }"""
PADDED = """g (float[n] x) => (float[] y) <int64[1] block = {8}> {
    n = Shape(x) minus = Neg(n) gap = Mod(minus, block) s = Concat <axis = 0> (gap, gap)
    z = ConstantOfShape(s) y = Neg(z) }"""
ASPECT = """g (float[h, w] x) => (float[] y) <int64[2] side = {16, 16}> {
    y = Resize <keep_aspect_ratio_policy = "not_smaller"> (x, , , side) }"""
SQUARE = """g (float[n] x) => (float[] y) {
    n = Shape(x) real = Cast <to = 1> (n) root = Sqrt(real) side = Cast <to = 7> (root)
    sides = Concat <axis = 0> (side, side) y = Reshape(x, sides) }"""


def largest(graph, name, budget, dims=None, **options):
    return lr.plan(graph, dims, max=name, budget=budget, **TENSORS_ONLY, **options).max.value


def allowed_peaks(graph, name, dims, values, **options):
    peaks = {}
    for value in values:
        try:
            peaks[value] = lr.plan(graph, {**dims, name: value}, **options).peak_bytes
        except (lr.ShapeError, lr.UsageError):
            continue
    return peaks


@pytest.mark.parametrize("target", ["plain", "static", "onnxruntime"])
def test_random_graphs(target):
    rng = random.Random(0)
    for _ in range(12):
        graph = random_program(rng)[0]
        peaks = allowed_peaks(graph, "n", {"m": 3}, range(1, 50), target=target)
        budget = peaks[rng.randint(1, 30)] - rng.randint(0, 1)
        if peaks[49] > budget:
            want = max((n for n, peak in peaks.items() if peak <= budget), default=0)
            assert largest(graph, "n", budget, {"m": 3}, target=target) == want


@pytest.mark.parametrize(
    ("text", "name", "dims"),
    [
        pytest.param(CHAIN, "n", {}, id="free"),
        pytest.param(RESHAPED % "4, 16", "n", {}, id="frozen"),
        pytest.param(RESHAPED % "-1, 112", "n", {}, id="multiples of 7"),
        pytest.param(TABLE, "n", {}, id="a table's length"),
        pytest.param(WINDOW, "n", {}, id="a least size"),
        pytest.param(PADDED, "n", {}, id="dips"),
        pytest.param(CACHE, "seq", {"past": 5, "total": "past+seq"}, id="tied"),
        pytest.param(CACHE, "seq", {"past": 0, "total": "past+seq"}, id="tied and empty"),
        pytest.param(CACHE, "seq", {"total": 30, "past": "total-seq"}, id="tied from above"),
        pytest.param(CACHE, "total", {"seq": 9, "past": "total-seq"}, id="tied from below"),
        pytest.param(CACHE, "seq", {"past": 5, "total": 12}, id="decided by the others"),
    ],
)
def test_what_the_shapes_allow(text, name, dims):
    graph = lr.load(model_of(text))
    peaks = allowed_peaks(graph, name, dims, range(1, 130), target="plain")
    levels = sorted({peak for value, peak in peaks.items() if value < 45})
    for budget in {level - less for level in levels[:: len(levels) // 4 + 1] for less in (0, 1)}:
        want = max((value for value, peak in peaks.items() if peak <= budget), default=0)
        plan = lr.plan(graph, dims, max=name, budget=budget, target="plain")
        assert (plan.max.value, plan.fits) == (want, want > 0), budget
        assert not want or plan.peak_bytes == peaks[want]


@pytest.mark.parametrize(("text", "want"), [(RESHAPED % "4, 16", 4), (TABLE, 40)])
def test_the_shapes_limit_a_dimension_that_memory_does_not(text, want):
    assert largest(model_of(text), "n", "80GB") == want


def test_sizes_past_64_bits():
    assert largest(model_of(CHAIN), "n", 2**66, target="plain") == 2**66 // 128


def test_no_limit():
    graph = lr.load(model_of("g (float[n, m] x) => (float[] y) { y = Neg(x) }"))
    plan = lr.plan(graph, {"m": 0}, max="n", budget=1, target="static")
    assert (plan.max.value, plan.fits) == (None, True)
    assert "no limit" in str(plan)


def test_a_better_order_makes_room():
    b = lr.GraphBuilder()
    x = b.input("x", ["n", 1])
    wide = [b.apply("MatMul", x, b.weight(f"w{i}", [1, 99])) for i in range(3)]
    graph = b.build(*(b.apply(lr.make_op("ReduceSum", axes=(1,)), t) for t in wide))
    room = {"budget": 3 * 396 + 120_000, "target": "plain"}
    assert largest(graph, "n", **room) == 120_000 // (4 * (3 * 99 + 1))
    assert largest(graph, "n", order="best", **room) == 120_000 // (4 * (99 + 3))


def test_a_sweep_has_a_row_for_each_combination():
    options = {"dims": {"total": "past+seq"}, "target": "plain", "budget": 500}
    rows = lr.plan(model_of(CACHE), sweep={"past": [0, 6], "seq": [1, 4]}, **options).sweep
    assert [row.dims["total"] for row in rows] == [1, 4, 7, 10]
    assert [row.peak_bytes for row in rows] == [64, 256, 448, 640]
    assert [row.fits for row in rows] == [True, True, True, False]


def test_a_search_in_each_row_of_a_sweep():
    options = {"dims": {"total": "past+seq"}, "target": "plain", "budget": 640}
    rows = lr.plan(model_of(CACHE), sweep={"past": [0, 6, 10]}, max="seq", **options).sweep
    assert [(row.max.value, row.fits) for row in rows] == [(10, True), (4, True), (0, False)]


def test_the_budget_has_no_hidden_reserve():
    model = model_of(CHAIN)
    fits = [lr.plan(model, {"n": 2}, budget=n, target="static").fits for n in (127, 128, None)]
    assert fits == [False, True, None]


@pytest.mark.parametrize(
    ("text", "dims", "open_values"),
    [
        pytest.param(CHAIN, {}, [{"n": 1}], id="least at 1"),
        pytest.param(WINDOW, {}, [{"n": 9}], id="a least size"),
        pytest.param(RESHAPED % "4, 16", {}, [{"n": 4}], id="frozen"),
        pytest.param(CACHE, {}, [{"past": 1, "seq": 1, "total": 2}], id="three that must agree"),
        pytest.param(ASPECT, {"w": 40}, [{"h": h} for h in range(1, 60)], id="least in between"),
    ],
)
def test_what_fits_at_no_value_does_not_fit(text, dims, open_values):
    graph = lr.load(model_of(text))
    least = min(lr.plan(graph, dims | at, target="plain").peak_bytes for at in open_values)
    assert lr.plan(graph, dims, budget=least, target="plain").fits is None
    if text is ASPECT:  # Its sizes are rounded, and only the input's are certain.
        least = 4 * 40
    plan = lr.plan(graph, dims, budget=least - 1, target="plain")
    assert plan.fits is False
    assert "at any size" in " ".join(str(plan).split())


def test_a_peak_that_is_highest_at_the_start():
    graph = lr.load(model_of(ASPECT))
    peaks = allowed_peaks(graph, "h", {"w": 40}, range(1, 130), target="plain")
    want = max(h for h, peak in peaks.items() if peak <= 8000)
    assert peaks[1] > 8000 < 4 * 40 * 129
    assert lr.plan(graph, {"w": 40}, max="h", budget=8000, target="plain").max.to_dict() == {
        "name": "h",
        "value": want,
    }


def test_values_that_lie_far_apart():
    found = lr.plan(model_of(SQUARE), max="n", budget=4 * 1000**2, align=1, target="static").max
    assert (found.value, found.is_certain) == (999**2, True)


def test_a_search_that_cannot_try_every_value_says_so():
    plan = lr.plan(model_of(SQUARE), max="n", budget=8 * 300**2, target="plain")
    assert plan.to_dict()["max"] == {"name": "n", "value": 299**2, "is_certain": False}
    assert "that was found" in " ".join(str(plan).split())
    assert any("may fit" in warning for warning in plan.warnings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max": "seq"}, "--budget SIZE"),
        ({"max": "seq", "budget": 9}, "--dim past=N --dim total=N"),
        ({"max": "sequ", "budget": 9}, "Did you mean 'seq'"),
        ({"max": "seq", "budget": 9, "sweep": {"seq": [1]}}, "both swept and searched"),
        ({"max": "seq", "budget": 9, "dims": {"past": -1, "total": 3}}, "'past' must be from 0"),
        ({"sweep": {"seq": []}}, "no values"),
        ({"sweep": {"seq": range(200), "past": range(200)}}, "up to 10,000 rows"),
        ({"budget": 9, "device": "t4"}, "not both"),
        ({"order": "best"}, "depends on the dimensions"),
        ({"align": 0}, "--align"),
        ({"time_limit": float("nan")}, "--time-limit"),
    ],
)
def test_questions_without_an_answer(options, message):
    with pytest.raises(lr.LiverangeError, match=message):
        lr.plan(model_of(CACHE), **options)
