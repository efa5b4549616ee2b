import pytest

import liverange as lr
from liverange.jobs.devices import find_device, known_devices


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("Tesla T4", "t4-16gb"),
        ("NVIDIA H100 80GB HBM3", "h100-80gb"),
        ("NVIDIA H100 PCIe", "h100-80gb"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-80gb"),
        ("Tesla V100-PCIE-16GB", "v100-16gb"),
        ("NVIDIA GeForce RTX 4090", "rtx4090-24gb"),
        ("NVIDIA RTX A6000", "a6000-48gb"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada-48gb"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtxpro6000-96gb"),
        ("AMD Instinct MI300X", "mi300x-192gb"),
        ("RTX 5060 Ti 16GB", "rtx5060ti-16gb"),
        ("GPU 0: NVIDIA L40S (UUID: GPU-12ab-34)", "l40s-48gb"),
        ("L4", "l4-24gb"),
        ("A10G", "a10g-24gb"),
        *((name, name) for name in known_devices()),
    ],
)
def test_a_device_is_found_as_nvidia_smi_prints_it(typed, name):
    assert find_device(typed).name == name


@pytest.mark.parametrize(
    "typed",
    ["RTX 3080", "RTX 4090 Laptop GPU", "A30", "RTX A4500", "H200 NVL", "l2", "RTX 4070 Ti", ""],
)
def test_a_card_that_we_lack_is_not_answered_with_another(typed):
    with pytest.raises(lr.UsageError, match="--budget") as caught:
        find_device(typed)
    assert "Did you mean" not in str(caught.value)


@pytest.mark.parametrize(
    "typed", ["A100", "Tesla V100", "NVIDIA GeForce RTX 5060 Ti", "rtx3060 8gb"]
)
def test_a_card_of_several_sizes_needs_its_size(typed):
    with pytest.raises(lr.UsageError, match="Did you mean"):
        find_device(typed)


def test_a_v100_may_have_either_size():
    with pytest.raises(lr.UsageError, match="'v100-16gb' or 'v100-32gb'"):
        lr.serve("tiny", device="V100")
