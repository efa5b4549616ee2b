"""With a device or an allocator, "fits" means that the job runs."""

import pytest

import liverange as lr
from liverange.jobs.runtime import CUDA_CONTEXT, NCCL_BUFFERS

GIB = 2**30
SMALL = {"set": {"num_hidden_layers": 4}, "seq": 2048, "framework": "pytorch"}


def step(**options):
    return lr.train("llama-3.2-1b", **{"batch": 2} | SMALL | options)


def flat(result):
    return " ".join(str(result).split())


def test_required_memory_is_the_allocators_least_and_the_overhead():
    bare, usual = step(overhead=0), step()
    assert bare.peak_bytes < bare.required_bytes <= bare.reserved_bytes
    assert usual.required_bytes == bare.required_bytes + CUDA_CONTEXT
    assert step(dp=2).overhead_bytes == CUDA_CONTEXT + NCCL_BUFFERS
    assert step(allocator="none", overhead="1GiB").required_bytes == bare.peak_bytes + GIB


def test_a_budget_alone_limits_the_tensors_and_warns_of_the_process():
    plan = step(budget=step().peak_bytes)
    assert plan.fits
    assert any("add --allocator caching" in warning for warning in plan.warnings)
    assert step(budget=plan.peak_bytes, allocator="caching").fits is False


def test_a_job_fits_in_what_it_requires_and_not_in_less():
    required = step().required_bytes
    exact, short = (step(budget=required - less, allocator="caching") for less in (0, 1))
    assert (exact.fits, short.fits) == (True, False)
    assert "That is narrow" in flat(exact)
    assert "narrow" not in flat(step(budget=2 * required, allocator="caching"))


def test_fragmentation_is_named_with_its_cure():
    cured = step(allocator="expandable").required_bytes
    plan = step(budget=cured, allocator="caching")
    assert plan.fits is False
    assert "too fragmented. With PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True" in flat(plan)


def test_the_overhead_is_named_where_it_is_what_fails():
    plan = step(budget=step().peak_bytes + 1, allocator="none")
    assert "would fit, but not with the CUDA context" in flat(plan)


@pytest.mark.parametrize("command", [lr.train, lr.serve])
def test_the_largest_batch_runs_and_the_next_does_not(command):
    sizes = {"set": {"num_hidden_layers": 2}, "seq": 4096, "device": "t4-16gb"}
    largest = command("llama-3.2-1b", **sizes, max="batch").max.value
    verdicts = [command("llama-3.2-1b", **sizes, batch=largest + more).fits for more in (0, 1)]
    assert verdicts == [True, False]


def test_a_suggestion_fits_only_if_that_job_runs():
    better = step(recompute="full")
    for budget, fits in ((better.peak_bytes + CUDA_CONTEXT, False), (better.required_bytes, True)):
        found = {a.options: a.fits for a in step(budget=budget, allocator="caching").suggestions}
        assert found["--recompute full"] is fits


def test_recomputation_is_chosen_so_that_the_job_runs():
    sizes = {"batch": 4, "loss_chunks": 8, "allocator": "caching"}
    budget = (step(**sizes).required_bytes + step(**sizes, recompute="full").required_bytes) // 2
    plan = step(**sizes, recompute="auto", budget=budget)
    assert plan.fits
    assert plan.required_bytes <= budget


def test_a_cpu_target_does_not_vouch_for_a_gpu():
    sizes = {"dims": {"batch": 1, "seq": 8}, "target": "onnxruntime", "device": "t4-16gb"}
    plan = lr.plan("examples/encoder.onnx", **sizes)
    assert plan.fits is None
    assert "this plan is for a CPU" in flat(plan)


def test_a_phase_requires_its_allocator_and_every_tenants_overhead():
    trainer = {"model": "llama-3.2-1b", "batch": 2, **SMALL}
    engine = {"model": "llama-3.2-1b", "batch": 1, "seq": 64, "overhead": "3GiB"}
    phases = [{"name": "train", "run": "trainer"}, {"name": "generate", "run": "engine"}]
    tenants = {"trainer": {"train": trainer}, "engine": {"serve": engine}}
    file = {"tenants": tenants, "phases": phases}
    plan = lr.phases(file, device="t4-16gb")
    assert plan.phases[0].required_bytes == step().required_bytes + 3 * GIB
    assert plan.peak_bytes < plan.budget_bytes < plan.required_bytes
    assert plan.fits is False
    assert lr.phases(file, budget=plan.budget_bytes).fits


def test_softmaxs_temporary_is_required_even_where_the_peak_leaves_it_out():
    """ATen's `softmax_backward_cuda_out` makes `grad * output`, here in fp32."""
    job = {"batch": 4, "seq": 2048, "attention": "eager", "recompute": "full", "precision": "bf16"}
    job |= {"set": {"num_attention_heads": 4}, "allocator": "expandable"}
    bare, named = lr.train("tiny", **job), lr.train("tiny", framework="pytorch", **job)
    assert named.peak_bytes - bare.peak_bytes == pytest.approx(4 * 4 * 4 * 2048**2, rel=0.01)
    assert bare.required_bytes == named.required_bytes
