"""Answers that would mislead without a limit or a note."""

import pytest

import liverange as lr
from liverange.solvers.schedule import search

from support.onnx_text import graph_of

NONZERO = "g (float[n, 8] x) => (int64[] y) { [pick] y = NonZero(x) }"


def test_a_size_that_data_decides_stays_within_its_bound():
    graph = graph_of(NONZERO)
    assert (
        lr.plan(graph, {"n": 2}, max="pick_size", budget="1MB", target="static").max.value == 2 * 8
    )
    with pytest.raises(lr.ShapeError, match=r"pick_size can be at most 8\*n"):
        lr.plan(graph, {"n": 2, "pick_size": 17})
    # 32n bytes go in, and 100 pairs of int64 come out.
    plan = lr.plan(graph, {"pick_size": 100}, target="plain", max="n", budget=1600 + 32 * 50)
    assert plan.max.value == 50


def test_a_largest_value_says_when_the_shapes_set_it():
    graph = graph_of("g (float[n] x, float[5] w) => (float[] y) { [sum] y = Add(x, w) }")
    (note,) = lr.plan(graph, max="n", budget="1MB", target="static").warnings
    assert note.startswith("n=6 would fit, but node 'sum' (Add) does not allow it")
    assert lr.plan(graph, max="n", budget=3 * 20, target="plain").warnings == []


@pytest.mark.parametrize(
    "text",
    [
        "g (float[4] x) => (float[] y) { h = com.example.Mystery(x) y = Relu(h) }",
        "g (float[] x) => (float[] y) { y = Relu(x) }",
    ],
)
def test_an_unknown_size_gets_one_note_and_never_reads_as_empty(text):
    plan = lr.plan(graph_of(text))
    assert len(plan.warnings) == 1
    rows = str(plan).partition("The peak is at")[2].partition("\n\n")[0]
    assert "not known" in rows and " 0 B" not in rows


def test_no_limit_is_not_promised_while_sizes_are_unknown():
    graph = graph_of("g (string[n] x) => (string[n] y) { y = Identity(x) }")
    shown = " ".join(str(lr.plan(graph, max="n", budget="1MB", target="static")).split())
    assert "The sizes that are known set n no limit" in shown


def test_a_sweep_in_the_best_order_keeps_the_given_dimensions():
    graph = graph_of("g (float[n] x) => (float[] y) { y = Relu(x) }")
    assert lr.plan(graph, {"n": 8}, order="best", sweep={"n": [1, 2]}).dims == {"n": 8}


def test_the_largest_value_fits_even_if_a_later_search_has_less_luck(monkeypatch):
    graph = graph_of("""g (float[n] x) => (float[] y) <int64[1] k = {8}> {
        a = Tile(x, k) b = Tile(x, k) p = ReduceSum(a) q = ReduceSum(b) y = Add(p, q) }""")
    real, limits = search.best_schedule, []

    def fickle(problem, time_limit, starts):
        """The runtime's order is left out, and a search with no time finds nothing."""
        limits.append(time_limit)
        if time_limit:
            return real(problem, time_limit, starts[1:])
        return search.Schedule(tuple([range(5), *starts[1:2]][-1]), 0, 0, None)

    monkeypatch.setattr(search, "best_schedule", fickle)
    # At best, x, one tile of it, and one sum are alive at once, beside the 8 bytes of k.
    plan = lr.plan(graph, target="plain", order="best", max="n", budget=36 * 100 + 4 + 8)
    assert (plan.max.value, plan.fits) == (100, True)
    assert (limits[0], set(limits[1:]) - {0}, limits[-1]) == (10, {1}, 0)
