"""What each command's page must make plain, and what its controls must do."""

import random
import re

import pytest

import liverange as lr
from liverange.report.training import FP32_GRADIENTS, PHASES
from liverange.support.units import format_size

from support import pages
from support.pages import EXAMPLES, LLAMA
from support.textbook import TENSORS_ONLY, train

ENCODER = EXAMPLES / "encoder.onnx"


def section(title):
    return f"section[aria-label='{title}']"


def test_fields_and_figures_agree_after_back(show, tmp_path):
    report = show(lr.plan(ENCODER, {"batch": 8, "seq": 512}, device="t4-16gb", target="static"))
    page = report.page
    report.set(batch=600)
    page.get_by_label("Filter the tensors").fill("softmax")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("#unscripted", state="detached")
    page.wait_for_timeout(200)  # A browser restores fields after the scripts have run.
    batch = int(page.get_by_label("batch, exactly").input_value())
    assert report.figure("peak_bytes") == lr.plan(ENCODER, {"batch": batch, "seq": 512}).peak_bytes
    slider = page.get_by_role("slider", name="batch")
    slider.press("ArrowRight")
    assert int(page.get_by_label("batch, exactly").input_value()) == {8: 12, 600: 768}[batch]
    typed = page.get_by_label("Filter the tensors").input_value()
    assert all(typed in " ".join(row).lower() for row in report.rows("tensors"))


@pytest.mark.parametrize("command", [lr.train, lr.serve, lr.plan])
def test_a_sweep_has_the_commands_own_figures(show, command):
    plan = command(LLAMA, dims={"seq": 512}, sweep={"batch": [1, 16]})
    lines = str(plan).splitlines()
    head = next(i for i, line in enumerate(lines) if re.match(r"\s*batch\s+peak", line))
    printed = re.findall(r"[\d.,]+ \w?i?B\b", " ".join(lines[head + 1 : head + 3]))
    report = show(plan)
    assert list(map(format_size, report.sizes(section("Sweep")))) == printed
    assert report.text(f"{section('Sweep')} thead").lower().split() == lines[head].split()


def test_the_headline_of_training_names_the_peaks_phase(show):
    moved, seen = show(train(LLAMA, batch=1, seq=8)), set()
    for batch, seq in ((1, 8), (64, 512)):
        plan = train(LLAMA, batch=batch, seq=seq)
        moved.set(batch=batch, seq=seq)
        assert PHASES[plan.peak_phase] in moved.text(".headline")
        report = show(plan)
        has_more = plan.at_peak["gradients"] > plan.gradient_bytes
        assert (
            (FP32_GRADIENTS in report.text(".figures")) == has_more == (FP32_GRADIENTS in str(plan))
        )
        assert ("do not exist yet" in report.text(".figures")) != has_more
        seen.add((plan.peak_phase, has_more))
    assert seen == {("optimizer", True), ("backward", False)}


def test_advice_on_training_stands_in_the_answer(show):
    sizes = {"batch": 8, "seq": 512, "recompute": "full", **TENSORS_ONLY}
    budget = train(LLAMA, **sizes, loss_chunks=8).peak_bytes
    plan = train(LLAMA, **sizes, budget=budget)
    report = show(plan)
    remark = report.text("#answer .remark")
    changes = report.page.locator(f"{section('With one change')} tbody tr")
    assert changes.filter(has_text="--loss-chunks 8").locator(".mark.good").count() == 1
    assert f"adds {plan.recompute_flops_fraction:.1%} to the FLOPs" in remark


def test_serving_gives_the_limits_of_each_format(show):
    plan = lr.serve(LLAMA, batch=1, seq=64, budget="5MiB", **TENSORS_ONLY)
    report, where = show(plan), section("The most that fits in each format")
    rows = report.page.locator(f"{where} tbody tr").all_inner_texts()

    def count(value, limit=10**9):
        return f"{value:,}{'*' * (value > limit)}" if value else "-"

    expected = [[r.weights, count(r.max_batch), count(r.max_seq, 512)] for r in plan.precisions]
    assert [[row.split()[0], *row.split()[-2:]] for row in rows] == expected
    assert {row[2][-1] == "*" for row in expected} == {True, False}
    assert "context limit of 512" in report.text(where)
    assert "With bf16 weights" in report.text(section("Batch against sequence length"))


def test_a_frontier_that_is_empty_says_so_and_names_the_formats_that_have_one(show):
    plan = lr.serve(LLAMA, batch=1, seq=64, weights="fp32", budget="4MiB", **TENSORS_ONLY)
    assert not plan.frontier
    words = show(plan).text(section("Batch against sequence length"))
    assert "With fp32 weights no sequence fits" in words
    others = [row.weights for row in plan.precisions if row.max_seq]
    assert words.endswith(f"--weights: {', '.join(others)}.")


@pytest.mark.parametrize("width", [390, 800, 1200])
def test_a_slider_passes_the_budget_and_stays_under_the_finger(show, width):
    plan = lr.plan(
        ENCODER, {"batch": 8, "seq": 512}, device="t4-16gb", max="batch", target="static"
    )
    report = show(plan, viewport={"width": width, "height": 800})
    slider, mouse = report.page.get_by_role("slider", name="batch"), report.page.mouse
    box = slider.bounding_box()
    mouse.move(box["x"] + 2, box["y"] + box["height"] / 2)
    mouse.down()
    values = []
    for tenth in range(11):
        mouse.move(box["x"] + box["width"] * tenth / 10, box["y"] + box["height"] / 2)
        assert slider.bounding_box() == box
        values.append(int(report.page.get_by_label("batch, exactly").input_value()))
    mouse.up()
    assert values == sorted(values)
    assert values[-1] > plan.max.value > 256
    assert report.fits is False


def test_the_nearest_allowed_value_is_offered(show):
    report = show(lr.plan(pages.unet()))
    for typed, offered in ((6, 8), (19, 16), (1021, 1024)):
        report.set(height=typed)
        assert report.text("#sliders .notice button") == f"Use height={offered}"


@pytest.mark.parametrize("command", [lr.plan, lr.compare])
def test_a_decoder_takes_an_empty_cache(show, command):
    report = show(command(pages.decoder()))
    report.set(past=0, seq=5)
    assert report.figure("peak_bytes") == command(pages.decoder(), {"past": 0, "seq": 5}).peak_bytes
    report.page.get_by_role("slider", name="past").press("ArrowRight")
    report.page.get_by_role("slider", name="past").press("Home")
    assert "past=0" in report.text(".headline")


@pytest.mark.parametrize("target", ["static", "onnxruntime"])
def test_what_the_peaks_list_names_is_found_and_marked(show, target):
    report = show(lr.plan(ENCODER, {"batch": 8, "seq": 512}, target=target))
    page = report.page
    assert page.locator(".tile.found").count() == 0
    for label in page.locator(".alive h3 code, .alive ol code").all_text_contents():
        page.get_by_label("Filter the tensors").fill(label)
        assert report.rows("tensors"), label
        assert page.locator(".tile.found").count() > 0, label


def test_a_label_with_its_module_and_a_nodes_scratch_are_found(show):
    report = show(train(LLAMA, batch=4, seq=256, attention="eager"))
    chart = report.page.get_by_role("slider", name="Step")
    for key in ("p", "Home", "PageUp", "PageUp", "End"):
        chart.press(key)
        for label in report.page.locator(".alive ol code").all_text_contents():
            report.page.get_by_label("Filter the tensors").fill(label)
            assert report.rows("tensors"), label


def test_a_tensor_that_shares_a_buffer_is_found_on_the_map(show):
    arena = lr.pack(ENCODER, {"batch": 1, "seq": 64}, time_limit=0.1)
    buffer = max(arena.buffers, key=lambda buffer: len(buffer.tensors))
    report = show(arena)
    report.page.get_by_label("Filter the buffers").fill(buffer.tensors[-1])
    ((name, *_, sharer),) = report.rows("buffers")
    assert name == buffer.id != buffer.tensors[-1]
    assert sharer.startswith(buffer.tensors[-1])
    assert report.page.locator(".map .found").count() == 1
    assert report.text(".caption code") == buffer.id


@pytest.mark.parametrize("log", [None, EXAMPLES / "colocated_steps.csv"])
@pytest.mark.parametrize("width", [390, 1200])
def test_the_peak_phase_and_every_hand_offs_time_are_plain(show, log, width):
    plan = lr.phases(EXAMPLES / "colocated.toml", log=log)
    report = show(plan, viewport={"width": width, "height": 800})
    assert report.text(".callout") == f"Peak {format_size(plan.peak_bytes)}, in {plan.peak_phase}"
    label, chart = (report.page.locator(s).bounding_box() for s in (".callout span", ".lanes"))
    assert chart["x"] <= label["x"] <= label["x"] + label["width"] <= chart["x"] + chart["width"]
    rows = report.page.locator(f"{section('Phases and hand-offs')} tbody tr")
    handoffs = rows.filter(has_text="hand-off").all_text_contents()
    assert len(handoffs) == 4
    assert all(re.search(r"\d\.\d\d s|timed within the phases", row) for row in handoffs)
    assert plan.peak_phase in report.text(".headline")


def test_savings_and_waste_have_the_commands_percentages(show):
    report = show(lr.compare(pages.branches(), {"batch": 100}))
    printed = re.findall(r"-?[\d.]+%", str(lr.compare(pages.branches(), {"batch": 100})))
    shown = re.findall(r"-?[\d.]+%", report.text("[data-view=orders] tbody").replace("−", "-"))
    assert shown == printed != []
    rng = random.Random(0)
    spans = [(rng.randrange(60), rng.randint(1, 20), rng.randint(1, 999)) for _ in range(150)]
    buffers = [(str(i), start, start + life, size) for i, (start, life, size) in enumerate(spans)]
    waste = lr.pack(buffers, time_limit=0)
    assert re.search(r"[\d.]+% above the bound", str(waste))[0] in show(waste).text(".figures")


def test_phases_give_the_commands_figure_for_all_resident(show):
    plan = lr.phases(pages.phase_file(device="t4-16gb"))
    size = show(plan).figure("resident_required_bytes")
    assert size == plan.resident_required_bytes != plan.resident_bytes
    assert re.search(f"All resident +{format_size(size)}", str(plan))


def test_a_diff_that_no_longer_fits_has_no_tick_and_keeps_its_percentages(show):
    options = {"dims": {"batch": 2, "seq": 64}, **TENSORS_ONLY}
    budget = lr.plan(LLAMA, **options).peak_bytes
    diff = lr.diff(LLAMA, LLAMA | {"vocab_size": 4100}, budget=budget, tolerance="50%", **options)
    report = show(diff)
    assert diff.peak_bytes.growth < diff.tolerance_bytes
    assert report.page.locator(".mark.good").count() == 0
    assert "no longer fits" in report.text(".verdict.bad")
    shares = re.findall(r"[\d.]+%", str(diff))
    assert re.findall(r"[\d.]+%", report.text(section("Figures"))) == shares != []
    bounds = lr.diff(pages.with_unknown(), pages.with_unknown(), dims={"n": 8})
    assert "at least" in show(bounds).text(section("Figures"))


@pytest.mark.firefox
def test_fit_plots_its_table_and_has_a_snippet_to_copy_for_each_layout(show):
    found = lr.fit(LLAMA, serve=True, kernels="vllm", batch=2, seq=64, device="t4-16gb", devices=2)
    report = show(found)
    point = report.page.locator(".point").first.get_attribute("style")
    height = 100 * found.layouts[0].required_bytes / found.budget_bytes
    assert float(re.search(r"bottom: ([\d.]+)%", point)[1]) == pytest.approx(height, abs=0.1)

    found = pages.RESULTS["fit"]()
    page = show(found).page
    others = page.locator("details.launch")
    assert others.count() == len(found.layouts) + len(found.numerics) - 1 > 0
    others.first.locator("summary").click()
    others.first.get_by_role("button", name="Copy").first.click()
    snippet = found.launch_for(found.layouts[1])[0].text
    assert page.evaluate("String(getSelection())").strip() == snippet.strip()
