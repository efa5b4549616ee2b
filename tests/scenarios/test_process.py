"""With a device or a budget, "fits" means that the job runs."""

from itertools import pairwise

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
    assert bare.peak_bytes < bare.required_bytes - bare.allowance_bytes <= bare.reserved_bytes
    assert usual.required_bytes == bare.required_bytes + CUDA_CONTEXT
    assert step(dp=2).overhead_bytes == CUDA_CONTEXT + NCCL_BUFFERS
    assert step(allocator="none", overhead="1GiB").required_bytes == bare.peak_bytes + GIB


def test_a_budget_asks_what_a_device_does():
    card = step(device="t4-16gb", precision="fp16")
    same = step(budget=card.budget_bytes, precision="fp16")
    # A card that is not named may have the H100's two cuBLAS workspaces, of 32 MiB for 8.125.
    larger = 2 * (32 - 8.125) * 2**20
    assert (same.fits, same.required_bytes) == (card.fits, card.required_bytes + larger)
    assert step(budget=step().peak_bytes).fits is False
    assert step(budget=step().peak_bytes, allocator="none", overhead=0).fits


def test_a_job_fits_in_what_it_requires_and_not_in_less():
    required = step().required_bytes
    exact, short = (step(budget=required - less, allocator="caching") for less in (0, 1))
    assert (exact.fits, short.fits) == (True, False)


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
    sizes = {"set": {"num_hidden_layers": 2}, "seq": 4096, "device": "l4-24gb"}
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
    plan = lr.plan("examples/encoder.onnx", **sizes, backend="cpu")
    assert plan.fits is None
    assert "is planned on a CPU" in flat(plan)


def test_a_phase_requires_its_allocator_and_every_tenants_overhead():
    trainer = {"model": "llama-3.2-1b", "batch": 2, **SMALL}
    engine = {"model": "llama-3.2-1b", "batch": 1, "seq": 64, "overhead": "3GiB"}
    phases = [{"name": "train", "run": "trainer"}, {"name": "generate", "run": "engine"}]
    tenants = {"trainer": {"train": trainer}, "engine": {"serve": engine}}
    file = {"tenants": tenants, "phases": phases}
    plan = lr.phases(file, device="t4-16gb")
    assert plan.phases[0].required_bytes == step(device="t4-16gb").required_bytes + 3 * GIB
    assert step().peak_bytes < plan.budget_bytes < plan.required_bytes
    assert plan.fits is False
    assert lr.phases(file, budget=plan.budget_bytes).fits is False


@pytest.mark.parametrize("framework", ["textbook", "pytorch"])
def test_softmaxs_temporary_is_in_every_peak_on_cuda(framework):
    """ATen's `softmax_backward_cuda_out` makes `grad * output`, here in fp32."""
    job = {"batch": 4, "seq": 2048, "attention": "eager", "recompute": "full", "precision": "bf16"}
    job |= {"set": {"num_attention_heads": 4}, "framework": framework}
    steps = lr.train("tiny", **job).steps
    before, during = [pair for pair in pairwise(steps) if pair[1].op == "SoftmaxGrad"][-1]
    scores = 4 * 4 * 4 * 2048**2
    # The step adds its result and the temporary, and the 16-bit gradient before it has gone.
    assert during.live_bytes - before.live_bytes == 2 * scores - scores // 2


@pytest.mark.parametrize(
    ("options", "framework"),
    [
        ({}, "trainer"),
        ({"dp": 2, "zero": 3, "lora": 4}, "trainer"),
        ({"dp": 2, "zero": 2}, "deepspeed"),
        ({"precision": "mixed"}, "deepspeed"),
        ({"offload": "optimizer", "zero": 1}, "deepspeed"),
        ({"tp": 2, "zero": 1, "dp": 2}, "megatron"),
        ({"kernels": "megatron"}, "megatron"),
        ({"tp": 2, "kernels": "transformers"}, "textbook"),
        ({"pp": 2, "lora": 4}, "textbook"),
    ],
)
def test_the_default_framework_is_one_that_runs_the_job(options, framework):
    assert lr.train("tiny", **options).settings["framework"] == framework
