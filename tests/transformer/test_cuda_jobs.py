"""Whole jobs, against what they took on PyTorch's CUDA build."""

import json
from pathlib import Path

import pytest

import liverange as lr

from support.slow import mostly_slow

# From `benchmarks/cuda_jobs.py --seed 1 --record`, with torch 2.14.1 and transformers 5.27.1.
JOBS = json.loads(Path(__file__).with_name("cuda_jobs.json").read_text())


@pytest.mark.parametrize("job", mostly_slow(JOBS), ids=lambda job: job["name"])
def test_a_job_takes_what_it_is_planned_to(job):
    sizes = {"sizes": "fixed"}
    plan = getattr(lr, job["command"])(job["config"], **job["options"] | sizes, overhead=0)
    # A few stray blocks of 20 MiB are a large share of a small model's memory.
    tolerance = 0.055 if plan.parameters < 2e9 else 0.03
    for figure, real in job["measured"].items():
        allowance = plan.allowance_bytes if figure == "required_bytes" else 0
        assert getattr(plan, figure) - allowance == pytest.approx(real, rel=tolerance), figure
    assert plan.required_bytes >= job["measured"].get("required_bytes", 0)


def test_autocast_takes_a_masked_losss_softmax_in_16_bits():
    """PyTorch 2.14's CUDA build saves that softmax's result, and an fp32 copy for `nll_loss`."""
    step = {"batch": 2, "seq": 64, "precision": "autocast", "framework": "textbook"}
    small, large = (lr.train("bert-base", set={"vocab_size": n}, **step) for n in (1024, 2048))
    tables_copy = 2 * 768
    assert (large.saved_bytes - small.saved_bytes) / 1024 == tables_copy + (2 + 4) * 2 * 64


def test_required_covers_jobs_that_pinned_a_large_block():
    """The least capacities are the dry GPU's, from `benchmarks/cuda_jobs.py`."""
    bare = {"sizes": "fixed", "overhead": 0}
    eager = lr.serve("qwen2.5-7b", batch=6, seq=2048, attention="eager", **bare)
    assert eager.required_bytes >= 25.5 * 2**30
    loop = {"framework": "pytorch", "precision": "autocast", "optimizer_impl": "fused"}
    ddp = lr.train("bert-base", batch=8, seq=384, dp=8, recompute="full", **loop, **bare)
    assert ddp.required_bytes >= 3580 * 2**20
