"""`--backend cuda` on a build of PyTorch that has no CUDA."""

import pytest
import torch
from torch import nn

import liverange as lr
from liverange.frontends.torch import autocast

from support import torch_models as models
from support.torch_models import Lambda

# The peak of `requested_bytes` in a second step of foreach AdamW, less cuBLAS's workspaces. From
# PyTorch 2.14.1's CUDA build, on a mock of an A100 whose kernels do nothing.
MEASURED = {
    ("noisy", "fp32"): 44988748,
    ("noisy", "bf16"): 25944276,
    ("noisy", "autocast"): 30506344,
    ("masked", "fp32"): 34104080,
    ("masked", "bf16"): 21471692,
    ("masked", "autocast"): 25718164,
}


@pytest.mark.parametrize(("name", "precision"), MEASURED)
def test_a_step_needs_what_the_cuda_build_asks_for(name, precision):
    plan = lr.train(getattr(models, name), precision=precision)
    assert plan.peak_bytes == pytest.approx(MEASURED[name, precision], rel=0.002)


def test_autocasts_lists_are_the_dispatchers():
    lists = (autocast.NARROWED, autocast.WIDENED, autocast.WIDE_RESULT, autocast.PROMOTED)
    others = {"binary_cross_entropy", "cudnn_convolution", "cudnn_convolution_transpose"}
    assert {*" ".join(lists).split()} == autocast.names_under("AutocastCUDA") - others


def test_a_model_may_turn_on_cudas_autocast_itself_and_the_process_keeps_its_own():
    def forward(x, linear):
        with torch.autocast("cuda"):
            return linear(x).softmax(-1)

    plan = lr.plan(Lambda(forward, nn.Linear(8, 8)), inputs=torch.zeros(2, 8))
    dtypes = {tensor.name: tensor.dtype for tensor in plan.tensors}
    assert (dtypes["layers.0.addmm_0"], dtypes["_softmax_0"]) == ("float16", "float32")
    with torch.autocast("cpu"):
        assert torch.ones(2, dtype=torch.bfloat16).softmax(0).dtype == torch.bfloat16


def test_a_convolution_holds_its_tensors_again_in_cudnns_layout():
    model, x = nn.Conv2d(8, 16, 1, bias=False), torch.zeros(1, 8, 32, 32)
    cuda, cpu = (lr.plan(model, inputs=x, backend=name).peak_bytes for name in ("cuda", "cpu"))
    assert (cuda, cpu) == (2 * cpu, 4 * (8 * 16 + (8 + 16) * 32 * 32))


def test_a_huge_3d_convolution_unfolds_its_input():
    """Number 132300 of pytorch/pytorch reports 9.26 GiB for this call."""
    model = nn.Conv3d(3, 128, 3, padding=1).bfloat16()
    x = torch.zeros(1, 3, 24, 740, 1316, dtype=torch.bfloat16, device="meta")
    assert 9.26 <= lr.plan(model, inputs=x).peak_bytes / 2**30 <= 11.5


def test_the_cpu_has_no_allocator_and_does_not_speak_for_a_card():
    cuda, cpu = (
        lr.plan(models.convolutions, backend=name, device="t4-16gb") for name in ("cuda", "cpu")
    )
    assert (cuda.allocator, cuda.fits, cpu.allocator, cpu.fits) == ("caching", True, "none", None)


def test_a_model_that_asks_is_told_the_backend():
    model, x = Lambda(lambda x: x.repeat(9) if x.is_cuda else x + 1), torch.zeros(100)
    peaks = [lr.plan(model, inputs=x, backend=name).peak_bytes for name in ("cuda", "cpu")]
    assert peaks == [400 + 3600, 400 + 400]
