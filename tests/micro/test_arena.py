"""The arena of a .tflite model, held to TFLite Micro itself."""

from dataclasses import replace

import pytest

import liverange as lr
from liverange.frontends.tflite.model import Operator
from liverange.frontends.tflite.writer import serialized
from liverange.runtimes.tflite_micro.kernels import BUILTIN, CUSTOM

from support import micro
from support.tflite_nets import Net, random_net
from support.tflite_operators import CASES, single

COMMON = ["float32", "int8", "int16", "int32"]
USUAL = """ADD AVERAGE_POOL_2D BATCH_MATMUL CONV_2D:int4 CONV_2D:wide FULLY_CONNECTED:channels IF
MEAN SOFTMAX SVDF TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM VAR_HANDLE WHILE SignalFramer
SignalRfft"""
# Their kernels read any bytes as truth values, and check no type.
UNCHECKED = ("LOGICAL_AND", "LOGICAL_OR")


def planned(data):
    return lr.plan(data, kernels="reference", budget="1GiB")


def expect_the_runtimes_arena(data, slack=0):
    plan = planned(data)
    arena = plan.to_dict()["tensor_arena"]
    assert (plan.reserved_bytes, arena["tail_bytes"]) == micro.head_and_tail(data)
    assert micro.allocates(data, plan.required_bytes)
    assert not micro.allocates(data, plan.required_bytes - 16 - slack)


def check_kernel(name, dtypes):
    """Whether any of the dtypes ran."""
    ran = False
    for dtype in ["bool"] if name in UNCHECKED else dtypes:
        model = single(name, dtype)
        data, main = serialized(model), model.main
        runs = micro.outputs(data, inputs=len(main.inputs), results=len(main.outputs)) is not None
        assert planned(data).fits is runs, dtype
        if runs:
            # The runtime lets a kernel's constants overwrite a tensor that it has open. We do not.
            expect_the_runtimes_arena(data, slack=16)
        ran |= runs
    return ran


@pytest.mark.parametrize("seed", range(16))
def test_a_random_model_has_the_runtimes_head_and_tail_and_its_least_arena(seed):
    expect_the_runtimes_arena(serialized(random_net(seed)))


@pytest.mark.parametrize("name", USUAL.split())
def test_a_usual_kernel_takes_what_the_runtime_gives_it(name):
    assert check_kernel(name, ["int16" if name.startswith("Signal") else "int8"])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_kernel_fits_in_just_the_dtypes_that_it_runs(name):
    has_no_kernel = name in ("GELU", "TILE", "CONCATENATION:eleven")
    kernel = {**BUILTIN, **CUSTOM}.get(name)
    claimed = kernel.dtypes.split() if kernel else []
    dtypes = COMMON[:3] if ":" in name else COMMON
    assert check_kernel(name, dict.fromkeys([*dtypes, *claimed])) is not has_no_kernel


def test_a_model_quantised_to_uint8_is_refused():
    assert not check_kernel("CONV_2D", ["uint8"])


def test_every_kernel_has_a_case():
    assert {*BUILTIN, *CUSTOM} <= CASES.keys()


@pytest.mark.parametrize("seed", range(8))
def test_the_head_is_no_lower_than_the_peak_of_the_lifetime_analysis(seed):
    plan = planned(serialized(random_net(seed)))
    assert plan.peak_bytes <= plan.reserved_bytes < plan.required_bytes


def test_a_tensor_that_nothing_uses_still_takes_room():
    net = Net()
    y = net.unary("RELU", net.input((1, 64)))
    net.tensor((1, 5000))
    data = serialized(net.model(y))
    assert planned(data).reserved_bytes == 5008
    expect_the_runtimes_arena(data)


def test_planning_sets_the_arena_of_many_small_tensors():
    net = Net()
    x = net.input((1, 4))
    for _ in range(30):
        x = net.unary("RELU", x)
    data = serialized(net.model())
    assert planned(data).to_dict()["tensor_arena"]["planning_bytes"] > 2000
    expect_the_runtimes_arena(data)


def test_an_offline_plan_in_the_file_is_followed_for_the_tensors_that_it_names():
    net = Net()
    x = net.input((1, 8, 8, 4))
    y = net.conv(x, 4)
    net.conv(y, 4)
    data = serialized(replace(net.model(), offsets={y: 4096}))
    assert planned(data).reserved_bytes == 4096 + 256
    expect_the_runtimes_arena(data)


def test_a_variable_with_an_offset_moves_from_the_tail_to_the_head():
    model = single("SVDF", "float32")
    state = next(tensor for tensor in model.tensors() if tensor.is_variable)
    data = serialized(replace(model, offsets={state: 1024}))
    assert planned(data).reserved_bytes == 1024 + 480
    expect_the_runtimes_arena(data)


def test_weights_count_against_no_limit():
    net = Net()
    net.dense(net.input((1, 512)), 256)
    plan = lr.plan(serialized(net.model()), budget="8KiB")
    assert plan.weight_bytes == 512 * 256 + 4 * 256
    assert plan.fits is True


def test_it_fits_in_what_it_requires_and_in_no_less():
    data = serialized(random_net(1))
    required = lr.plan(data).required_bytes
    assert [lr.plan(data, budget=required + spare).fits for spare in (-1, 0)] == [False, True]


def test_a_hybrid_model_is_refused_with_its_cause_even_without_a_limit():
    data = serialized(single("CONV_2D:int8", "float32"))
    assert micro.head_and_tail(data) is None
    assert [note.code for note in lr.plan(data).warnings] == ["refused"]
    assert "hybrid of float32 inputs and int8 weights" in str(planned(data))
    assert "kTensorArenaSize" not in str(planned(data))


def test_an_unknown_operator_leaves_the_verdict_open_unless_the_rest_is_too_large():
    net = Net()
    net.custom("MyFilter", [net.input((1, 4096))], net.tensor((1, 4096)))
    data = serialized(net.model())
    assert [lr.plan(data, budget=size).fits for size in ("4KiB", "1MiB")] == [False, None]
    assert [note.code for note in lr.plan(data).warnings] == ["unknown-operator"]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*BUILTIN, *CUSTOM} - {"IF", "WHILE", "CALL_ONCE"}))
def test_an_operator_without_its_inputs_or_options_is_no_traceback(name):
    net = Net()
    x, y = net.input((3,)), net.tensor((3,))
    for inputs, outputs in (((x,), (y,)), ((), (y,)), ((x, None), ())):
        net.operators = [Operator(name, inputs, outputs, is_custom=name in CUSTOM)]
        data = serialized(net.model(y))
        if lr.plan(data, budget="1MiB").fits:
            assert lr.pack(data).required_bytes["after"] > 0
