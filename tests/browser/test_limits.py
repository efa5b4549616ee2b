"""What the page says where it cannot simply follow its sliders."""

import liverange as lr
from liverange.ir.symbolic.dims import symbol

from support import pages
from support.onnx_text import model_of
from support.pages import LLAMA
from support.textbook import TENSORS_ONLY


def test_a_tied_dimension_moves_with_its_sliders(show):
    tie = {"total": "past+seq"}
    report = show(lr.plan(pages.with_cache(), {"past": 5, "seq": 3, **tie}))
    report.set(past=1000, seq=24)
    plan = lr.plan(pages.with_cache(), {"past": 1000, "seq": 24, **tie})
    assert report.figure("peak_bytes") == plan.peak_bytes
    assert "total = past + seq = 1024" in report.text("#sliders")


def test_a_tie_that_leaves_its_range_gives_no_figures(show):
    report = show(lr.plan(pages.with_cache(), {"total": 8, "seq": 3, "past": "total-seq"}))
    report.set(seq=9)
    assert report.figure("peak_bytes") is None
    assert "past, which is" in report.text(".verdict")


def test_forbidden_values_give_no_figures_and_an_offer(show):
    report = show(lr.plan(pages.windowed(), {"length": 14}))
    report.set(length=100)
    assert report.figure("peak_bytes") is None
    assert "does not allow these values: at Reshape" in report.text(".verdict")
    assert not report.page.locator("[data-view=timeline] .chart").is_visible()
    report.page.get_by_role("button", name="Use length=98").click()
    assert report.figure("peak_bytes") == lr.plan(pages.windowed(), {"length": 98}).peak_bytes


def test_an_offer_may_be_of_another_dimension(show):
    report = show(lr.plan(pages.with_cache(), {"past": 5, "seq": 3, "total": 8}))
    report.set(past=50_000)
    offers = report.page.locator("#sliders .notice button").all_inner_texts()
    assert offers == ["Use past=5", "Use total=50003"]


def test_a_dimension_keeps_to_its_range(show):
    b = lr.GraphBuilder()
    report = show(lr.plan(b.build(b.input("x", [symbol("n", 2, 50)])), {"n": 10}))
    for typed in ("1", "-3", "2.5", "ten", ""):
        report.set(n=typed)
        assert report.page.get_by_label("n, exactly").get_attribute("aria-invalid") == "true"
        assert "n=10" in report.text(".headline")
    report.set(n=51)
    assert "n can be at most 50" in report.text(".verdict")


def test_context_limits(show):
    learned = show(lr.train("gpt2", set={"n_layer": 1}, batch=1, seq=1024))
    learned.set(seq=1025)
    assert learned.figure("peak_bytes") is None
    rotary = show(lr.train(LLAMA, batch=1, seq=513))
    assert "past the model's own context limit" in rotary.text("#sliders")
    rotary.set(seq=512)
    assert "context limit" not in rotary.text("#answer, #sliders")


def test_a_sequence_is_no_shorter_than_its_new_tokens(show):
    report = show(lr.serve(LLAMA, batch=1, seq=64, dims={"new_tokens": 16}))
    report.set(seq=16)
    assert report.figure("peak_bytes") == lr.serve(LLAMA, batch=1, seq=16).peak_bytes
    report.set(seq=15)
    assert report.figure("peak_bytes") is None


def test_a_note_goes_with_the_values_that_it_is_about(show):
    plan = lr.plan(pages.windowed(), {"length": 14}, budget="1M", target="static")
    report = show(plan)
    assert plan.warnings[0] in report.text("#notes")
    report.set(length=21)
    assert report.text("#notes") == ""


def test_open_dimensions_start_from_values_that_the_page_names(show):
    report = show(lr.plan(pages.branches()))
    assert "The page starts from batch=1." in report.text("#sliders")
    assert report.figure("peak_bytes") == lr.plan(pages.branches(), {"batch": 1}).peak_bytes
    for result in (lr.compare(pages.branches()), lr.pack(pages.branches()), lr.serve(LLAMA)):
        assert "(this page's choice)" in show(result).text(".headline")


def test_a_figure_that_needs_planning_goes_until_the_sliders_are_reset(show):
    plan = lr.plan(pages.branches(), {"batch": 100}, order="best")
    report = show(plan)
    report.set(batch=3)
    assert report.figure("arena_bytes") is None
    assert "not planned at these values" in report.text(".figures")
    assert "The best order was chosen at batch=100" in report.text("#sliders")
    report.page.get_by_role("button", name="Reset").click()
    assert report.figure("arena_bytes") == plan.arena_bytes
    assert "was chosen" not in report.text("#sliders")


def test_automatic_recomputation_is_not_chosen_again(show):
    sizes = {"batch": 8, "seq": 512, "loss_chunks": 16, "framework": "textbook", **TENSORS_ONLY}
    budget = lr.train(LLAMA, **sizes).peak_bytes * 9 // 10
    plan = lr.train(LLAMA, **sizes, recompute="auto", budget=budget)
    report = show(plan)
    assert plan.recomputed
    assert (report.figure("peak_bytes"), report.fits) == (plan.peak_bytes, True)
    report.set(batch=2)
    assert "What to recompute was chosen at batch=8, seq=512" in report.text("#sliders")
    assert report.page.locator(".planned table:visible").count() == 0
    report.set(batch=9)
    assert report.figure("peak_bytes") > budget
    assert report.fits is None
    assert report.command.endswith("--dim batch=9 --dim seq=512")


def test_a_graph_without_nodes_or_dimensions(show):
    b = lr.GraphBuilder()
    graph = b.build(b.input("x", [0]))
    for result in (lr.plan(graph, budget=0), lr.compare(graph)):
        report = show(result)
        assert report.figure("peak_bytes") == 0
        assert not report.page.locator("#sliders").is_visible()
    assert show(lr.pack(graph)).figure("arena_bytes") == 0


def test_the_compressed_data_of_a_large_graph_gives_the_same_figures(show, monkeypatch):
    monkeypatch.setattr("liverange.report.html._LARGEST_UNPACKED", 0)
    report = show(lr.train("tiny", batch=1, seq=64))
    report.set(batch=3)
    assert report.figure("peak_bytes") == lr.train("tiny", batch=3, seq=64).peak_bytes


def test_past_what_its_formulas_assume_a_page_gives_no_figures_and_no_verdict(show):
    model = model_of("""g (float[1, 2, n] x) => (float[?, ?, ?] y) {
        y = MaxPool<kernel_shape = [8], strides = [8]>(x)
    }""")
    report = show(lr.plan(model, {"n": 64}, budget="1KiB", target="static"))
    report.set(n=3)
    assert (report.figure("peak_bytes"), report.fits) == (None, None)
    assert report.text(".verdict").startswith("Plan at these values")
