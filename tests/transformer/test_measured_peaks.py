"""Every family beside a real step of transformers' own code."""

import json
from pathlib import Path

import pytest

import liverange as lr
from liverange.frontends.transformer.families.base import known_families

from support.textbook import train

CASES = json.loads(Path(__file__).with_name("measured_peaks.json").read_text("utf-8"))["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["config"]["model_type"])
def test_the_peaks_are_those_that_were_measured(case):
    step = {"batch": 2, "seq": 160, "precision": "bf16", "attention": case["attention"]}
    trained = train(case["config"], **step, optimizer_impl="loop")
    assert trained.peak_bytes == pytest.approx(case["train_peak_bytes"], rel=0.01)
    served = lr.serve(case["config"], sizes="fixed", **step)
    assert served.peak_bytes == pytest.approx(case["prefill_peak_bytes"], rel=0.035)


def test_no_family_is_left_unmeasured():
    readers = known_families()
    assert {readers[case["config"]["model_type"]] for case in CASES} == set(readers.values())


def test_what_gemma_4_keeps_beyond_the_plan_is_in_its_allowance():
    config = next(c["config"] for c in CASES if c["config"]["model_type"] == "gemma4_text")
    for recompute in ("none", "full"):
        summary = " ".join(str(train(config, batch=1, seq=64, recompute=recompute)).split())
        assert ("two layers' shared keys and values" in summary) == (recompute == "full")
