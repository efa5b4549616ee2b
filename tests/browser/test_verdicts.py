"""A page gives the command's verdict, or says that it cannot tell. It never gives another."""

import json
import shlex

import pytest

import liverange as lr
from liverange.cli.main import main
from liverange.report.verdict import plan_verdicts, process_figures

from support import pages
from support.pages import EXAMPLES, LLAMA

ENCODER = EXAMPLES / "encoder.onnx"


def analyzed(batch, seq, **options):
    return lr.plan(ENCODER, {"batch": batch, "seq": seq}, **options)


def of_llama(command):
    return lambda **options: command(LLAMA, **options)


train, serve = of_llama(lr.train), of_llama(lr.serve)
JUDGED = {
    "a device": (train, {"device": "t4-16gb"}),
    "an overhead": (train, {"device": "t4-16gb", "allocator": "none", "overhead": "3GiB"}),
    "a pipeline": (train, {"budget": "4GiB", "pp": 2, "microbatches": 3}),
    "serving": (serve, {"device": "t4-16gb"}),
    "a pool": (serve, {"device": "t4-16gb", "kernels": "vllm", "precision": "fp16"}),
    "a graph": (analyzed, {"device": "t4-16gb", "target": "static"}),
    "a session": (analyzed, {"budget": "2GiB", "target": "onnxruntime"}),
}


def stops_of(report, name):
    """Moves the slider over all its stops, and gives each value while it stands there."""
    slider, seen = report.page.get_by_role("slider", name=name), set()
    slider.press("Home")
    while (value := int(slider.get_attribute("aria-valuetext").replace(",", ""))) not in seen:
        seen.add(value)
        yield value
        slider.press("ArrowRight")


@pytest.mark.parametrize("case", JUDGED)
def test_every_stop_of_a_slider_has_the_commands_verdict(show, case):
    ask, options = JUDGED[case]
    report, shown = show(ask(batch=2, seq=256, **options)), set()
    report.page.get_by_role("slider", name="seq").press("ArrowLeft")
    shorter = int(report.page.get_by_label("seq, exactly").input_value())
    for seq in (shorter, 256):
        report.set(seq=seq)
        for batch in stops_of(report, "batch"):
            plan = ask(batch=batch, seq=seq, **options)
            assert (report.fits, report.figure("peak_bytes")) == (plan.fits, plan.peak_bytes)
            assert report.sizes(".required") in ([], [plan.required_bytes])
            shown.add(plan.fits)
    assert shown == {True, False}


@pytest.mark.firefox
def test_a_page_finds_where_a_session_stops_fitting(show, capsys):
    options = {"budget": "1GiB", "target": "onnxruntime"}
    largest = lr.plan(ENCODER, {"seq": 512}, max="batch", **options).max.value
    report = show(analyzed(1, 512, **options))
    assert f"At seq=512, the largest batch is {largest}." in report.text("#sliders")
    for batch in (largest, largest + 1):
        plan = analyzed(batch, 512, **options)
        report.set(batch=batch)
        holds, text, reason = plan_verdicts(plan)[0]
        assert (report.fits, report.text(".verdict")) == (holds, text)
        assert not reason or reason in report.text(".remark")
        assert report.sizes(".required") == [plan.required_bytes]
    assert "without the weights" in report.text(".size-bars")

    report.set(batch=3, seq=333)
    assert (report.fits, report.sizes(".required")) == (None, [])
    assert "largest" not in report.text("#sliders")
    main([*shlex.split(report.command)[1:], "--json"])
    printed, plan = json.loads(capsys.readouterr().out), analyzed(3, 333, **options)
    assert (printed["required_bytes"], printed["fits"]) == (plan.required_bytes, plan.fits)


@pytest.mark.parametrize("ask", [train, serve])
def test_only_the_peak_stays_at_values_that_were_not_planned(show, ask):
    plan = ask(batch=2, seq=256, device="t4-16gb")
    report, rows = show(plan), process_figures(plan)
    assert report.sizes(".size-bar .size") == [plan.peak_bytes, *(row.value.size for row in rows)]
    assert report.page.locator(".size-bar .note").all_inner_texts()[1:] == [r.note for r in rows]
    assert report.text(".readout").startswith("Required")
    report.set(seq=333)
    assert report.sizes(".size-bar .size") == [ask(batch=2, seq=333, device="t4-16gb").peak_bytes]
    assert report.sizes(".required") == []
    assert report.page.locator("main .mark:is(.good, .bad):visible").count() == 0
    assert "CUDA context" not in report.text("#answer")


def test_tables_of_changes_and_of_orders_have_what_is_required(show):
    plan = train(batch=8, seq=512, budget="650MiB")
    column = show(plan).sizes("[aria-label='With one change'] [data-label=Required]")
    assert column == [change.required_bytes for change in plan.suggestions] != []
    orders = lr.compare(pages.branches(), {"batch": 100}, device="t4-16gb", target="static")
    column = show(orders).sizes("[data-view=orders] [data-label=Required]")
    assert column == [plan.required_bytes for plan in orders.plans.values()]


def test_phases_go_from_tensors_to_required_memory(show):
    plan = lr.phases(pages.phase_file(device="t4-16gb"))
    report = show(plan)
    assert report.sizes(".size-bar .size") == [plan.required_bytes]
    assert report.figure("peak_bytes") == plan.peak_bytes
    assert "each tenant's overhead" in report.text(".size-bar .note")
    column = report.sizes("[aria-label='Phases and hand-offs'] [data-label=Required]")
    assert column == [phase.required_bytes for phase in plan.phases]
    assert report.fits is plan.fits is True


def test_the_headline_of_a_comparison_follows_the_best_order(show):
    graph, budget = lr.load(ENCODER), "635MiB"
    report = show(lr.compare(graph, budget=budget, target="static"))
    report.set(batch=8, seq=512)
    asked = lr.compare(
        graph, {"batch": 8, "seq": 512}, budget=budget, target="static", time_limit=0.1
    )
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
    report = show(lr.plan(pages.with_unknown(), {"n": 1000}, budget="1GiB", target="static"))
    for place in (".headline strong", ".readout", ".alive h3", ".trail", ".meter .size"):
        assert "at least" in report.text(place), place
    assert "peak at least" in report.page.locator("[data-view=timeline] .chart").text_content()
    report.set(n=5)
    assert report.fits is None
