"""`fit --serve`, against planning every layout one by one."""

import itertools
import random
import re

import pytest

import liverange as lr
from liverange.jobs.devices import known_devices

from support.random_transformers import random_config
from support.slow import mostly_slow

POOLED = {"kernels": "vllm", "utilization": 0.9}


@pytest.mark.parametrize("family", mostly_slow(["llama", "gemma2", "deepseek_v3", "qwen3_next"]))
def test_the_fewest_devices_are_those_of_brute_force(family):
    rng = random.Random(family)
    config = random_config(rng, family, most_layers=4)
    question = {"batch": rng.randint(1, 8), "seq": 2048, "kernels": "transformers"}
    question |= {"allocator": "none", "overhead": 0}
    least = {}
    for tp, pp, chunk in itertools.product((1, 2, 4), (1, 2, 3, 4), (None, 256)):
        try:
            peak = lr.serve(config, tp=tp, pp=pp, chunk=chunk, **question).peak_bytes
        except lr.UsageError:
            continue
        least[tp * pp] = min(least.get(tp * pp, peak), peak)
    for budget in [least[n] - less for n in (1, 2) for less in (0, 1)]:
        found = lr.fit(config, serve=True, devices=4, budget=budget, **question)
        fewest = min((n for n in least if n <= 4 and least[n] <= budget), default=None)
        assert (found.layouts[0].devices if found.layouts else None) == fewest


def test_each_layout_is_the_plan_that_its_options_give():
    # 15 GiB of weights and 16 GiB of cache, in 90% of 22 GiB each.
    question = {"batch": 16, "seq": 8192, "device": "l4-24gb", **POOLED}
    found = lr.fit("llama-3-8b", serve=True, **question)
    assert (found.layouts[0].devices, found.layouts[0].options) == (2, {"tp": 2})
    for layout in (*found.layouts, *found.numerics):
        plan = lr.serve("llama-3-8b", **question, **layout.options)
        assert plan.fits and plan.peak_bytes == layout.peak_bytes
    assert found.numerics and {layout.devices for layout in found.numerics} == {1}
    assert "--tensor-parallel-size 2" in found.launch[0].text


def test_without_a_device_each_in_the_table_is_tried():
    question = {"batch": 8, "seq": 4096, "set": {"num_hidden_layers": 16}, **POOLED}
    found = lr.fit("llama-3-8b", serve=True, devices=2, **question)
    counts = {layout.options["device"]: layout.devices for layout in found.layouts}
    assert (counts["h100-80gb"], counts["rtx4070-12gb"]) == (1, 2)
    assert all(name in counts or name in found.warnings[0] for name in known_devices())


def test_too_few_devices_get_the_nearest_and_the_fewest():
    question = {"batch": 1, "seq": 1024, "device": "h100-80gb", **POOLED}
    found = lr.fit("llama-3-70b", serve=True, devices=1, **question)
    assert found.fits is False
    assert max(found.nearest.at_peak, key=found.nearest.at_peak.get) == "weights"
    assert found.fewest.devices == 2


@pytest.mark.slow
def test_serve_ends_with_a_smaller_step_or_with_more_devices():
    sizes = {"batch": 8, "seq": 8192, "device": "rtx4090-24gb"}
    plan = lr.serve("llama-3.2-3b", **sizes | {"batch": 16})
    assert plan.fits is False and plan.best_fit.layout.options.keys() <= {"chunk", "allocator"}
    assert str(plan).split("\n\n")[-1].startswith("The best combination that fits on one device")
    plan = lr.serve("llama-3-70b", weights="int4", **sizes)
    # 37 GiB of weights and 20 of cache take three such cards, before what each needs besides.
    assert re.search("No combination fits on one device. It fits on [34],", str(plan))


def test_a_pools_figures_are_explained_and_the_page_has_the_options_beside_them(tmp_path):
    found = lr.fit("llama-3.2-1b", serve=True, batch=1, seq=64, device="l4-24gb", tp=2, **POOLED)
    assert any("its unused part" in note for note in found.warnings)
    found.write_html(page := tmp_path / "layouts.html")
    assert ">--tp 2<" in page.read_text()
