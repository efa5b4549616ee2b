"""A page gives the command's verdict, or says that it cannot tell. It never gives another."""

import random

import pytest

import liverange as lr
from liverange.report.verdict import ladder, verdict_text
from liverange.support.bisection import last_true

from support import pages
from support.pages import EXAMPLES, LLAMA

ENCODER = EXAMPLES / "encoder.onnx"


def analyzed(batch, seq, **options):
    return lr.plan(ENCODER, {"batch": batch, "seq": seq}, **options)


def of_llama(command):
    return lambda **options: command(LLAMA, **options)


train, serve = of_llama(lr.train), of_llama(lr.serve)
JUDGED = {
    "a budget": (train, {"budget": "300MiB"}),
    "a device": (train, {"device": "t4-16gb", "framework": "trainer"}),
    "an allocator": (train, {"budget": "1GiB", "allocator": "caching"}),
    "an overhead": (train, {"device": "t4-16gb", "allocator": "none", "overhead": "3GiB"}),
    "a pipeline": (train, {"device": "t4-16gb", "pp": 2, "microbatches": 3}),
    "interleaved": (train, {"budget": "300MiB", "pp": 2, "interleave": 2, "microbatches": 4}),
    "serving": (serve, {"device": "t4-16gb"}),
    "a pool": (serve, {"device": "t4-16gb", "kernels": "vllm", "utilization": 0.9}),
    "a graph": (analyzed, {"device": "t4-16gb"}),
    "a graph on a CPU": (analyzed, {"device": "t4-16gb", "target": "onnxruntime"}),
    "a session": (
        analyzed,
        {"budget": "2GiB", "target": "onnxruntime", "allocator": "onnxruntime"},
    ),
}


@pytest.mark.parametrize("case", JUDGED)
def test_sliders_give_no_verdict_that_the_command_would_not(show, case):
    ask, options = JUDGED[case]
    report, rng = show(ask(batch=2, seq=256, **options)), random.Random(case)
    edge = last_true(lambda n: ask(batch=n, seq=256, **options).fits is not False, 1, 10**6)
    shown = set()
    for batch in (2, 1, edge, edge + 1, edge * 21 // 20, rng.randint(1, edge), edge * 3):
        plan = ask(batch=batch, seq=256, **options)
        report.set(batch=batch)
        assert report.fits in (plan.fits, None), batch
        assert report.fits is not None or "fits" not in report.text(".readout")
        if batch == 2:
            assert (report.fits, report.text(".verdict")) == (plan.fits, verdict_text(plan))
        shown.add(report.fits)
    assert False in shown


def test_where_the_tensors_fit_and_the_job_does_not_run(show):
    options = {"seq": 256, "budget": "1GiB", "allocator": "caching"}
    batch = 1 + lr.train(LLAMA, **options, max="batch").max.value
    plan = lr.train(LLAMA, batch=batch, **options)
    assert (plan.peak_bytes < plan.basis.limit.for_tensors, plan.fits) == (True, False)
    assert show(plan).fits is False
    report = show(lr.train(LLAMA, batch=1, **options))
    report.set(batch=batch)
    assert report.fits is None
    assert "Plan at these values" in report.text(".verdict")


@pytest.mark.parametrize("ask", [train, serve])
def test_the_ladder_has_a_line_for_each_step_and_only_at_the_planned_values(show, ask):
    plan = ask(batch=2, seq=256, device="t4-16gb")
    report = show(plan)
    assert report.sizes(".size-bar .size") == [
        plan.peak_bytes,
        plan.reserved_bytes,
        plan.required_bytes,
    ]
    assert report.sizes(".required") == [plan.required_bytes]
    notes = report.page.locator(".size-bar .note").all_inner_texts()[1:]
    assert notes == [rung.adds for rung in ladder(plan)]
    report.set(batch=3)
    assert report.sizes(".size-bar .size") == [ask(batch=3, seq=256).peak_bytes]
    assert report.sizes(".required") == []
    assert {"fits"}.isdisjoint(report.page.locator("main [data-view] .mark").all_inner_texts())


def test_phases_go_from_tensors_to_required_memory(show):
    tensors = lr.phases(pages.phase_file()).peak_bytes
    plan = lr.phases(pages.phase_file(device="t4-16gb"))
    report = show(plan)
    assert report.sizes(".size-bar .size") == [tensors, plan.required_bytes]
    assert "each tenant's overhead" in report.text(".size-bar .note")
    column = report.sizes("[aria-label='Phases and hand-offs'] [data-label=Required]")
    assert column == [phase.required_bytes for phase in plan.phases]
    assert report.fits is plan.fits is True


def test_the_headline_of_a_comparison_follows_the_best_order(show):
    graph, budget = lr.load(ENCODER), "635MiB"
    report = show(lr.compare(graph, budget=budget))
    report.set(batch=8, seq=512)
    asked = lr.compare(graph, {"batch": 8, "seq": 512}, budget=budget, time_limit=0.1)
    fixed = {n: p for n, p in asked.plans.items() if n not in ("best", "greedy")}
    best = min(fixed, key=lambda name: fixed[name].peak_bytes)
    assert (fixed[asked.baseline].fits, fixed[best].fits) == (False, True)
    assert (report.figure("peak_bytes"), report.fits) == (fixed[best].peak_bytes, True)
    assert f"in the {best} order" in report.text(".headline")


@pytest.mark.parametrize("dims", [None, {"batch": 100}])
def test_planning_again_is_offered_only_above_the_floor(show, dims):
    graph = pages.branches()
    budget = lr.compare(graph, {"batch": 100}).peak_bytes
    report = show(lr.compare(graph, dims, budget=budget))
    for batch in (101, 103, 110, 200, 10**6):
        report.set(batch=batch)
        assert report.fits is not True
        assert not lr.compare(graph, {"batch": batch}, budget=budget).fits
    assert report.fits is False
    assert "may fit" not in report.text(".verdict")


def test_a_lower_bound_is_called_one_wherever_its_peak_stands(show):
    report = show(lr.plan(pages.with_unknown(), {"n": 1000}, budget="1GiB"))
    for place in (".headline strong", ".readout", ".alive h3", ".trail", ".meter .size"):
        assert "at least" in report.text(place), place
    assert "peak at least" in report.page.locator("[data-view=timeline] .chart").text_content()
    report.set(n=5)
    assert report.fits is None
