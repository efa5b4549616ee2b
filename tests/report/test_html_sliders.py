"""Which dimensions get a slider, and where a page starts those that have no value."""

import pytest

import liverange as lr
from liverange.ir.symbolic.dims import Unknown, symbol

from support import pages
from support.pages import LLAMA, data_of, html_of


@pytest.fixture
def sizes_of(tmp_path):
    return lambda result: data_of(html_of(result, tmp_path))["sizes"]


def starts(sizes):
    return {slider["name"]: int(slider["start"]) for slider in sizes["sliders"]}


def test_a_tied_dimension_gets_no_slider(sizes_of):
    sizes = sizes_of(lr.plan(pages.with_cache(), {"past": 5, "seq": 3, "total": "past+seq"}))
    assert starts(sizes) == {"past": 5, "seq": 3}
    assert [(tie["name"], tie["formula"]) for tie in sizes["tied"]] == [("total", "past + seq")]
    assert sizes["chosen"] == ""


def test_open_dimensions_start_where_the_shapes_agree(sizes_of):
    at = starts(sizes_of(lr.plan(pages.with_cache(), {"past": 5000})))
    assert at["total"] == 5000 + at["seq"]
    sizes = sizes_of(lr.plan(pages.windowed()))
    assert starts(sizes)["length"] % 7 == 0
    assert sizes["chosen"] == f"length={starts(sizes)['length']}"


def test_a_sweep_starts_at_its_last_row(sizes_of):
    assert starts(sizes_of(lr.plan(pages.branches(), sweep={"batch": [3, 5]}))) == {"batch": 5}


def test_a_transformer_starts_within_its_context(sizes_of):
    assert starts(sizes_of(lr.train(LLAMA))) == {"batch": 1, "seq": 512}
    assert starts(sizes_of(lr.serve(LLAMA, batch=3, chunk=16))) == {"batch": 3, "seq": 512}


def test_a_size_that_falls_as_a_count_rises_leaves_no_sliders(sizes_of):
    def plan(size):
        b, n = lr.GraphBuilder(), symbol("n")
        kept = symbol("kept", low=0, unknown=Unknown("filter", "Compress", n))
        return lr.plan(b.build(b.input("x", [n]), b.input("y", [size(n, kept)])), {"n": 10})

    assert starts(sizes_of(plan(lambda n, kept: n + kept))) == {"n": 10}
    sizes = sizes_of(plan(lambda n, kept: n - kept))
    assert sizes["sliders"] == []
    assert "no sliders" in sizes["frozen"]


def test_a_pool_that_changes_with_the_batch_leaves_no_sliders(sizes_of):
    options = {"batch": 2, "seq": 64, "budget": "1GiB", "utilization": 0.9}
    assert "no sliders" in sizes_of(lr.serve(LLAMA, **options))["frozen"]
    assert starts(sizes_of(lr.serve(LLAMA, kernels="vllm", **options))) == {"batch": 2, "seq": 64}
