"""Sizes as people write them, and the table of devices."""

import pytest

from liverange import UsageError
from liverange.jobs.devices import find_budget, find_device, known_devices
from liverange.support.units import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *((0, 0), (1e9, 10**9), (1e22, 10**22), ("1_000", 1000), ("12 B", 12), ("2e3", 2000)),
        *(("80GB", 80 * 10**9), (" 80 gib ", 80 * 2**30), ("0.1GB", 10**8), (".5KiB", 512)),
        *(("1.1 kB", 1100), ("24Gi", 24 * 2**30), ("512M", 512 * 10**6), ("8,192", 8192)),
        *(("24,564 MiB", 24564 * 2**20), ("1Ei", 2**60), ("12 bytes", 12)),
        (2**70 + 1, 2**70 + 1),
    ],
)
def test_parsing(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["", "GB", "80e", "90%", "-1", "1,5GB", "inf", "nan", True, "9" * 5000]
)
def test_what_is_unclear_is_refused(text):
    with pytest.raises(UsageError, match="80GiB for"):
        parse_size(text)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        *((None, "-"), (0, "0 B"), (1023, "1023 B"), (1024, "1.00 KiB"), (-1536, "-1.50 KiB")),
        *((10**9, "953.67 MiB"), (2**30 - 1, "1.00 GiB"), (2**70, "1,024.00 EiB")),
    ],
)
def test_formatting(size, text):
    assert format_size(size) == text


def test_a_size_too_large_for_a_float_prints():
    assert format_size(2**4000).endswith("EiB")


def test_every_device_has_a_source_and_a_little_less_than_its_name_says():
    for name, device in known_devices().items():
        stated = int(name.rpartition("-")[2].removesuffix("gb")) * 2**30
        assert 0.9 * stated < device.memory_bytes < stated, name
        assert device.source.startswith("https://") or "public log" in device.source, name


def test_finding_a_device():
    assert find_device("H100 80GB") == find_device("h100") == find_device("h100_80gb")
    assert find_budget(None, "h100-80gb").size == 7919 * 2**30 // 100
    assert [name for name, device in known_devices().items() if device.unified] == ["gb10-128gb"]


@pytest.mark.parametrize(
    ("name", "hint"),
    [("a100", "'a100-[48]0gb' or 'a100-[48]0gb'"), ("h100-80g", "'h100-80gb'"), ("?", "t4-16gb")],
)
def test_a_name_that_settles_no_device(name, hint):
    with pytest.raises(UsageError, match=hint):
        find_device(name)


@pytest.mark.parametrize("name", ["rtx-4090", "RTX 4090", "rtx4090"])
def test_spaces_within_a_name_do_not_matter(name):
    assert find_device(name).name == "rtx4090-24gb"
