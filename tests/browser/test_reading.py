"""The page by keyboard, by pointer, on a narrow screen, in the dark and in a notebook."""

import re
from functools import cache

import pytest

import liverange as lr

from support import pages
from support.pages import HOSTILE, RESULTS

NARROW = {"width": 320, "height": 560}
PHONE = {"width": 390, "height": 760}

FLAG_LINES = """sections => sections.flatMap(section => {
  const [walker, found] = [document.createTreeWalker(section, NodeFilter.SHOW_TEXT), []];
  for (let node; (node = walker.nextNode());) {
    for (const { 0: flag, index } of node.data.matchAll(/--[a-z-]+/g)) {
      const range = new Range();
      range.setStart(node, index);
      range.setEnd(node, index + flag.length);
      found.push([flag, new Set([...range.getClientRects()].map(box => box.top)).size]);
    }
  }
  return found;
})"""


@cache
def result_of(command):
    return RESULTS[command]()


def tab_to(page, target):
    for _ in range(60):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"Tab does not reach {target}")


def luminance(colour):
    """As WCAG 2 defines it."""
    channels = (int(part) / 255 for part in re.findall(r"\d+", colour)[:3])
    linear = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels)
    return sum(weight * c for weight, c in zip((0.2126, 0.7152, 0.0722), linear))


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("command", RESULTS)
def test_a_narrow_page_leads_with_a_legible_answer(show, command, scheme):
    report = show(result_of(command), color_scheme=scheme, viewport=NARROW)
    page = report.page
    assert page.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]
    verdict = page.locator(".verdict").first.bounding_box()
    assert verdict["y"] + verdict["height"] < NARROW["height"]
    assert all(page.locator("[data-view]").evaluate_all("all => all.map(e => e.children.length)"))
    assert not re.search("NaN|undefined|Infinity|object ", page.locator("main").inner_html())
    paper = luminance(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert (paper > 0.5) == (scheme == "light")
    texts = page.locator("h1, .mark, .note, .hint, dt, .limit-key")
    for ink in map(luminance, texts.evaluate_all("all => all.map(e => getComputedStyle(e).color)")):
        assert (max(ink, paper) + 0.05) / (min(ink, paper) + 0.05) >= 4.5


@pytest.mark.parametrize("command", RESULTS)
def test_nothing_is_cut_off_on_a_phone(show, command):
    report = show(result_of(command), viewport=PHONE)
    assert report.cut_off() == []
    assert report.overlapping_labels() == []


def test_the_peaks_label_keeps_clear_of_the_budgets(show):
    graph = pages.branches()
    budget = lr.plan(graph, {"batch": 10_000}).peak_bytes
    report = show(lr.plan(graph, {"batch": 10_000}, budget=budget), viewport=PHONE)
    for batch in range(9_000, 11_001, 250):
        report.set(batch=batch)
        assert report.overlapping_labels() == [], batch


def test_categories_differ_in_texture(show):
    page = show(result_of("train")).page
    fills = page.locator("polygon[data-category]").evaluate_all(
        "all => all.map(band => band.getAttribute('fill').slice(4, -1))"
    )
    read = "pattern => pattern.querySelector('path')?.getAttribute('d')"
    assert len({page.locator(fill).evaluate(read) for fill in fills}) == len(fills) == 5


@pytest.mark.firefox
def test_a_plan_by_keyboard_alone(show):
    plan = result_of("analyze")
    report = show(plan)
    page, press = report.page, report.page.keyboard.press

    tab_to(page, page.get_by_role("slider", name="batch"))
    press("ArrowRight")
    assert report.figure("peak_bytes") == lr.plan(plan.graph, {"batch": 12, "seq": 512}).peak_bytes
    press("ArrowLeft")

    chart = page.get_by_role("slider", name="Step")
    tab_to(page, chart)
    last, peak = len(plan.steps) - 1, plan.peak_step.index
    for key, step in [("End", last), ("+", last), ("ArrowLeft", last - 1), ("p", peak)]:
        press(key)
        assert chart.get_attribute("aria-valuenow") == str(step)
        assert plan.steps[step].node in chart.get_attribute("aria-valuetext")

    tab_to(page, page.get_by_role("button", name="weights:"))
    press("Enter")
    assert report.sizes(".trail") == [plan.weight_bytes]
    press("Escape")
    assert report.sizes(".trail") == [plan.peak_bytes]

    tab_to(page, page.get_by_label("Filter the tensors"))
    page.keyboard.type("LAYERNORM bias")
    tab_to(page, page.get_by_role("button", name="Name"))
    press("Enter")
    names = sorted(t.name for t in plan.tensors if t.name.endswith("LayerNorm.bias"))
    assert [row[0] for row in report.rows("tensors")] == names[:15]
    tab_to(page, page.get_by_role("button", name="Next"))
    press("Space")
    assert [row[0] for row in report.rows("tensors")] == names[15:]


def test_pointing_at_a_step_lists_what_is_alive_there(show):
    plan = lr.plan(pages.branches(), {"batch": 16})
    report = show(plan)
    chart = report.page.get_by_role("slider", name="Step")
    chart.hover(position={"x": chart.bounding_box()["width"] - 20, "y": 100})
    assert report.sizes(".alive h3") == [plan.steps[-1].resident_bytes]
    assert plan.graph.outputs[0].name in report.text(".alive ol")
    report.page.mouse.move(0, 0)
    assert report.sizes(".alive h3") == [plan.peak_bytes]


def test_the_arena_by_pointer_and_keyboard(show):
    arena = lr.pack([("early", 0, 10, 1024), ("middle", 40, 60, 1024), ("late", 90, 100, 1024)])
    report = show(arena)
    chart = report.page.get_by_role("application")

    def in_sight():
        names = set()
        for _ in range(3):
            chart.press("n")
            names.add(report.text(".caption code"))
        return names

    chart.hover(position={"x": chart.bounding_box()["width"] - 20, "y": 200})
    assert report.text(".caption") == "late: 1.00 KiB at offset 0, from step 90 until step 100"
    assert in_sight() == {"early", "middle", "late"}
    chart.press("+")
    assert in_sight() == {"middle"}
    chart.press("ArrowLeft")
    chart.press("ArrowLeft")
    assert in_sight() == {"early", "middle"}
    chart.press("0")
    assert in_sight() == {"early", "middle", "late"}


@pytest.mark.parametrize("name", HOSTILE)
def test_names_stay_text(show, name):
    graph = pages.named(name)
    results = (lr.plan(graph), lr.compare(graph, {name: 3}), lr.pack(graph, {name: 3}))
    for report in (show(result, viewport=NARROW) for result in results):
        assert report.page.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]
        assert report.page.title().startswith(name)
        assert report.page.locator("script").count() == 2
        assert report.page.locator("img").count() == 0
        assert name in [row[0] for row in report.rows("tensors") + report.rows("buffers")]


def test_pages_share_a_notebook_without_touching_it_or_each_other(show):
    plans = [lr.plan(pages.branches(), {"batch": batch}) for batch in (2, 64)]
    cells = "".join(plan._repr_html_() for plan in plans)
    page = show(f'<!DOCTYPE html><link rel="icon" href="data:,"><h1>Notes</h1>{cells}').page
    first, second = page.frames[1:]
    first.get_by_role("slider", name="batch").press("ArrowRight")
    peaks = [int(f.locator(".headline data").get_attribute("value")) for f in (first, second)]
    assert peaks == [lr.plan(pages.branches(), {"batch": 3}).peak_bytes, plans[1].peak_bytes]
    assert page.evaluate("document.styleSheets.length") == 0
    assert first.evaluate("window.origin") == "null"


def test_without_scripts_the_page_says_so_and_has_the_text(show):
    plan = result_of("analyze")
    report = show(plan, java_script_enabled=False)
    assert report.page.locator("#unscripted").is_visible()
    assert report.page.locator("pre").text_content() == str(plan)


def test_by_touch_there_is_a_way_to_the_peak_and_to_exact_bytes(show):
    plan = result_of("analyze")
    report = show(plan, viewport=PHONE, has_touch=True)
    page = report.page
    page.locator(".headline data").tap()
    assert report.text("#exact") == f"{plan.peak_bytes:,} bytes"
    page.get_by_role("slider", name="Step").tap(position={"x": 340, "y": 150})
    assert report.text("#exact") == ""
    assert report.text(".alive h3").startswith("At step")
    page.get_by_role("button", name="Go to the peak").tap()
    assert report.sizes(".alive h3") == [plan.peak_bytes]


@pytest.mark.firefox
def test_every_band_has_its_legend_and_8k_is_a_number(show):
    report = show(result_of("train"))
    read = "all => all.map(e => e.dataset.category)"
    bands = report.page.locator("polygon[data-category]").evaluate_all(read)
    assert list(report.parts(".alive")) == bands
    report.set(batch="8k", seq="0.5k")
    assert "batch=8192, seq=512" in report.text(".headline")


def test_a_flag_is_never_broken_across_lines(show):
    plan = lr.train(pages.LLAMA, batch=8, seq=512, budget="650MiB")
    for result in (plan, result_of("fit")):
        page = show(result, viewport=NARROW).page
        lines = page.locator("main > section").evaluate_all(FLAG_LINES)
        assert len(lines) > 1
        assert [flag for flag, count in lines if count > 1] == []
