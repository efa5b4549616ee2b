"""The arenas of 32-bit builds, which the Python package cannot run."""

import json
from pathlib import Path

import pytest

import liverange as lr
from liverange.frontends.tflite.writer import serialized
from liverange.runtimes.tflite_micro.arena import requests_of
from liverange.runtimes.tflite_micro.builds import CMSIS_NN
from liverange.runtimes.tflite_micro.structs import STRUCTS, Struct

from support.tflite_nets import Net, random_net
from support.tflite_operators import single

MEASURED = json.loads(Path(__file__).with_name("measured_arenas.json").read_text("utf-8"))


@pytest.mark.parametrize("name", MEASURED["arenas"])
def test_the_arena_is_that_of_a_compiled_runtime(name, monkeypatch):
    # These options had two words fewer in the version that was measured.
    monkeypatch.setitem(STRUCTS, "TfLiteFullyConnectedParams", Struct(16, 16, 4))
    case, detail = name.split()
    model = random_net(int(detail)) if case == "seed" else single(case, detail)
    sizes = lr.plan(serialized(model)).to_dict()["tensor_arena"]["bytes_by_kernels"]
    assert [sizes[build] for build in MEASURED["builds"]] == MEASURED["arenas"][name]


def scratch(layer):
    net = Net()
    layer(net)
    return [list(requests_of(net.operators[-1], build).scratch) for build in CMSIS_NN]


def test_a_convolution_buffers_two_columns_of_16_bits_or_with_mve_four_of_8():
    column = 3 * 3 * 5
    expected = [[2 * (column + 3) * 2], [2 * (column + 3) * 2], [4 * 48]]
    assert scratch(lambda net: net.conv(net.input((1, 8, 8, 5)), 7)) == expected


def test_a_depthwise_convolution_of_3_by_3_needs_scratch_only_with_mve():
    assert scratch(lambda net: net.depthwise(net.input((1, 8, 8, 5)))) == [[], [], [4 * 124 * 9]]


def test_the_default_is_the_largest_of_all_builds():
    data = serialized(single("DEPTHWISE_CONV_2D", "int8"))
    sizes = {name: lr.plan(data, kernels=name).required_bytes for name in ("reference", "CMSIS_NN")}
    assert sizes["reference"] < sizes["CMSIS_NN"] == lr.plan(data).required_bytes


def test_what_only_cmsis_nn_refuses_fits_with_the_portable_kernels():
    data = serialized(single("FULLY_CONNECTED:channels", "int16"))
    verdicts = [lr.plan(data, kernels=name, budget="1MiB").fits for name in (None, "reference-32")]
    assert verdicts == [False, True]
