"""Plans of random graphs with symbolic sizes, beside runs of onnxruntime."""

import random

import pytest

import liverange as lr

from support.random_models import Runner, random_model
from support.slow import mostly_slow

SCANNED = 400


def expect_the_runs_tensors(graph, runner, n, m):
    tensors = runner.tensors(n, m)
    if tensors is None:
        with pytest.raises(lr.ShapeError):
            lr.plan(graph, {"n": n, "m": m}, target="plain")
        return
    plan = lr.plan(graph, {"n": n, "m": m}, target="plain")
    shapes = {name: list(array.shape) for name, array in tensors.items()}
    assert {tensor.name: tensor.shape for tensor in plan.tensors} == shapes, (n, m)
    assert (plan.accuracy, plan.peak_bytes) == ("exact", runner.peak(tensors))
    if plan.peak_formula:
        assert eval(plan.peak_formula, {"n": n, "m": m}) == plan.peak_bytes


@pytest.mark.parametrize("seed", range(60))
def test_shapes_and_peaks(seed):
    rng = random.Random(seed)
    model = random_model(rng)
    graph, runner = lr.load(model), Runner(model)
    for n in (1, 2, 4, 9, 49, 100, *rng.sample(range(3, 300), 6)):
        expect_the_runs_tensors(graph, runner, n, rng.choice([1, 7, 30, 200]))


@pytest.mark.parametrize("seed", mostly_slow(range(100, 125)))
def test_the_largest_value_and_the_verdict_without_one(seed):
    rng = random.Random(seed)
    model, m = random_model(rng), rng.choice([1, 7, 30])
    graph, runner = lr.load(model), Runner(model)
    runs = {n: runner.tensors(n, m) for n in range(1, SCANNED)}
    peaks = {n: runner.peak(tensors) for n, tensors in runs.items() if tensors}
    # Beyond the scan, x alone is larger than any of these budgets.
    levels = sorted(peak for peak in peaks.values() if peak < 4 * SCANNED) or [4 * SCANNED - 1]
    for budget in (levels[0] - 1, levels[0], rng.choice(levels)):
        want = max((n for n, peak in peaks.items() if peak <= budget), default=0)
        options = {"target": "plain", "budget": budget}
        if peaks:
            found = lr.plan(graph, {"m": m}, max="n", **options).max
            assert found.value == want, budget
            assert found.is_certain or len(model.graph.node) > 40, "a short scan settles it"
        if want:
            assert lr.plan(graph, {"m": m}, **options).fits is None
