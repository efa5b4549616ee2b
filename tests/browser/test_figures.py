"""At any values of the sliders, the page gives the figures that planning at them gives."""

import random

import pytest

import liverange as lr
from liverange.ir.symbolic.dims import maximum, minimum, symbol
from liverange.report.verdict import plan_verdicts
from liverange.support.units import format_size

from support import pages
from support.pages import EXAMPLES, LLAMA
from support.textbook import TENSORS_ONLY, train

BINDINGS = [
    {"batch": 2, "seq": 64},
    {"batch": 1, "seq": 1},
    {"batch": 7, "seq": 333},
    {"batch": 10**12 + 1, "seq": 511},  # Far past 2^53 bytes.
]


def assert_same_answer(report, plan):
    assert report.figure("peak_bytes") == plan.peak_bytes
    assert sum(report.parts(".meter").values()) == plan.peak_bytes
    assert report.sizes(".trail") == [plan.peak_bytes]
    assert sum(report.parts(".alive").values()) == plan.peak_bytes
    assert f"step {plan.peak_step.index:,}" in report.text(".alive h3")
    assert plan.peak_step.node in report.text(".alive h3")
    if plan.budget_bytes is not None:
        is_open = plan.fits and getattr(plan, "settings", {}).get("interleave", 1) > 1
        assert report.fits in ((True, None) if is_open else (plan.fits,))


@pytest.mark.parametrize("target", ["plain", "static", "onnxruntime"])
def test_analyze(show, target):
    graph = lr.load(EXAMPLES / "encoder.onnx")
    report = show(lr.plan(graph, BINDINGS[0], target=target, budget="500MiB", **TENSORS_ONLY))
    for dims in BINDINGS:
        plan = lr.plan(graph, dims, target=target, budget="500MiB", **TENSORS_ONLY)
        report.set(**dims)
        assert_same_answer(report, plan)
        assert report.text(".verdict") == plan_verdicts(plan)[0].text
        assert report.figure("activation_peak_bytes") == plan.activation_peak_bytes
        assert report.figure("total_bytes") == plan.total_bytes
        assert sum(report.sizes(".alive ol")) == plan.peak_bytes - plan.weight_bytes
        largest = sorted(plan.tensors, key=lambda tensor: -tensor.bytes)[:15]
        assert [(row[0], row[1], row[4]) for row in report.rows("tensors")] == [
            (tensor.name, format_size(tensor.bytes), str(tensor.shape)) for tensor in largest
        ]


@pytest.mark.firefox
def test_every_step_of_the_timeline(show):
    report = show(lr.plan(pages.branches(), {"batch": 2}))
    report.set(batch=37)
    plan = lr.plan(pages.branches(), {"batch": 37})
    report.page.get_by_role("button", name="Without what is resident").click()
    assert report.sizes(".trail") == [plan.activation_peak_bytes]
    chart = report.page.get_by_role("slider", name="Step")
    chart.press("Home")
    for step in plan.steps:
        assert report.sizes(".alive h3") == [step.resident_bytes]
        assert sum(report.sizes(".alive ol")) == step.live_bytes
        chart.press("ArrowRight")


@pytest.mark.parametrize(
    "options",
    [
        {"attention": "eager", "recompute": "selective"},
        {"dp": 4, "zero": 3, "tp": 2, "sequence_parallel": True, "recompute": "full"},
        {"pp": 2, "interleave": 2, "microbatches": 4, "lora": 4, "weights": "nf4"},
    ],
)
def test_train(show, options):
    report = show(train(LLAMA, **BINDINGS[0], budget="40MiB", **TENSORS_ONLY, **options))
    report.page.get_by_role("button", name="Each layer").click()
    for dims in BINDINGS:
        plan = train(LLAMA, **dims, budget="40MiB", **TENSORS_ONLY, **options)
        report.set(**dims)
        assert_same_answer(report, plan)
        assert report.parts(".meter") == {k: size for k, size in plan.at_peak.items() if size}
        assert report.figure("saved_bytes") == plan.saved_bytes
        assert report.figure("gradient_bytes") == plan.gradient_bytes


def test_context_parallelism_and_the_hosts_memory(show):
    options = {"cp": 2, "dp": 2, "zero": 3, "offload": "all", "budget": "40MiB", **TENSORS_ONLY}
    report = show(train(LLAMA, batch=2, seq=64, **options))
    assert "on each of 4 devices (cp 2 × dp 2)" in report.text("header")
    assert "1/2 of each sequence" in report.text(".figures")
    assert "they wait on the host" in report.text(".figures")
    for dims in ({"batch": 2, "seq": 64}, {"batch": 9, "seq": 200}):
        plan = train(LLAMA, **dims, **options)
        report.set(**dims)
        assert_same_answer(report, plan)
        assert report.figure("host_bytes") == plan.host_bytes
    assert show(train(LLAMA, batch=2, seq=64)).figure("host_bytes") is None


def test_the_treemap_of_what_is_saved_goes_down_to_a_layers_parts(show):
    report = show(train(LLAMA, batch=2, seq=64))
    report.set(batch=3, seq=100)
    for name in ("Saved for backward", "Each layer"):
        report.page.get_by_role("button", name=name).click()
    report.page.get_by_role("button", name="layers.2:").press("Enter")
    layer = train(LLAMA, batch=3, seq=100).saved_by_layer["layers.2"]
    assert report.sizes(".trail") == [sum(layer.values())]
    assert sorted(report.sizes(".tile.top")) == sorted(layer.values())


def test_another_stage_becomes_the_fullest(show):
    config, options = {**LLAMA, "vocab_size": 100}, {"pp": 2, "microbatches": 2}
    report, fullest = show(train(config, **BINDINGS[0], **options)), set()
    for dims in BINDINGS:
        plan = train(config, **dims, **options)
        report.set(**dims)
        assert_same_answer(report, plan)
        assert report.sizes("[data-view=stages]") == [stage.peak_bytes for stage in plan.stages]
        assert f"on stage {plan.stage}" in report.text(".headline")
        fullest.add(plan.stage)
    assert fullest == {0, 1}
    report.page.get_by_label("The views below show").select_option(str(1 - plan.stage))
    assert report.sizes(".alive h3") == [plan.stages[1 - plan.stage].peak_bytes]
    assert report.figure("peak_bytes") == plan.peak_bytes


@pytest.mark.parametrize("options", [{}, {"chunk": 48, "pp": 2}, {"tp": 2}])
def test_serve(show, options):
    report = show(lr.serve(LLAMA, **BINDINGS[0], budget="4MiB", **TENSORS_ONLY, **options))
    for dims in BINDINGS:
        plan = lr.serve(LLAMA, **dims, budget="4MiB", **TENSORS_ONLY, **options)
        report.set(**dims)
        assert_same_answer(report, plan)
        assert report.figure("kv_cache_bytes") == plan.kv_cache_bytes
        assert report.sizes("[data-view=precisions]") == [r.peak_bytes for r in plan.precisions]
        marks = report.page.locator("[data-view=precisions] .mark").all_inner_texts()
        verdicts = ["fits" if row.fits else "does not fit" for row in plan.precisions]
        assert marks == (verdicts if dims is BINDINGS[0] else [])
    assert [row[1].rstrip("*") for row in report.rows("frontier")] == [
        f"{point.max_seq:,}" if point.max_seq else "-" for point in plan.frontier
    ]


def test_a_pool_stays_and_the_sequences_cache_follows(show):
    options = {"kernels": "vllm", "utilization": 0.9, "budget": "4GiB"}
    report = show(lr.serve(LLAMA, **BINDINGS[0], **options))
    for dims in BINDINGS:
        plan = lr.serve(LLAMA, **dims, **options)
        report.set(**dims)
        assert report.figure("peak_bytes") == plan.peak_bytes
        assert report.figure("kv_needed_bytes") == plan.kv_needed_bytes
        assert report.fits is (plan.fits if dims is BINDINGS[0] else None)
    assert "do not follow the sliders" in report.text("#sliders")


def test_compare_resizes_each_order(show):
    comparison = lr.compare(pages.branches(), {"batch": 100})
    report = show(comparison)
    assert comparison.peak_bytes < comparison.plans["file"].peak_bytes
    for batch in (100, 1, 12_345):
        report.set(batch=batch)
        orders = ([step.node for step in plan.steps] for plan in comparison.plans.values())
        plans = [lr.plan(pages.branches(), {"batch": batch}, order=order) for order in orders]
        assert report.sizes("[data-view=orders] td:nth-child(2)") == [p.peak_bytes for p in plans]
        nodes = [row[3].split()[1] for row in report.rows("orders")]
        assert nodes == [plan.peak_step.node for plan in plans]
        assert report.figure("peak_bytes") == min(plan.peak_bytes for plan in plans)
        assert report.sizes(".alive h3") == [plans[-1].peak_bytes]


@pytest.mark.firefox
def test_pack(show):
    arena = lr.pack(pages.branches(), {"batch": 16}, capacity="1KiB")
    report = show(arena)
    assert (report.figure("arena_bytes"), report.fits) == (arena.arena_bytes, False)
    assert sorted(tuple(row[:5]) for row in report.rows("buffers")) == sorted(
        (b.id, format_size(b.size), f"{b.offset:,}", str(b.lower), str(b.upper))
        for b in arena.buffers
    )


def test_a_bound_is_called_one(show):
    report = show(lr.plan(pages.with_nonzero(), {"n": 10}, budget=1000, target="static"))
    report.set(n=1000)
    assert_same_answer(report, lr.plan(pages.with_nonzero(), {"n": 1000}))
    assert report.text(".headline strong").startswith("at most")
    assert report.text(".verdict").startswith("May not fit")
    assert ["y", "[2, ?]"] in [[row[0], row[4]] for row in report.rows("tensors")]


@pytest.mark.firefox
def test_division_rounds_down_as_in_python(show):
    def size(a, b, low=minimum, high=maximum):
        return 500 + (a - b) // 3 + (a - b) % 7 + (2 * a - 3 * b) // b + low(a, b) * high(a - b, 2)

    report, rng = show(lr.plan(pages.of_size(size), {"a": 1, "b": 1})), random.Random(0)
    for a, b in ((rng.randint(1, 90), rng.randint(1, 90)) for _ in range(12)):
        report.set(a=a, b=b)
        shapes = {row[0]: row[4] for row in report.rows("tensors")}
        assert shapes["x"] == f"[{size(a, b, min, max)}]"


def test_sizes_are_written_as_on_the_command_line(show):
    b = lr.GraphBuilder()
    report = show(lr.plan(b.build(b.input("x", [symbol("n")], "uint8")), {"n": 1}, target="plain"))
    for n in (1023, 1024, 1152, 1408, 2**20 - 6, 2**20 - 5, 1001 * 2**30, 2**70 + 1, 2**100):
        report.set(n=n)
        assert report.text(".headline strong") == format_size(n)
