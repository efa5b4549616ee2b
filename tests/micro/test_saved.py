"""What `pack` and `compare` save runs in TFLite Micro, in the arena that they say, as before."""

from dataclasses import replace

import pytest

import liverange as lr
from liverange.frontends.tflite.ops import ELEMENTWISE, RESHAPES
from liverange.frontends.tflite.reader import read_bytes
from liverange.frontends.tflite.writer import serialized

from support import micro
from support.tflite_nets import Net, random_net
from support.tflite_operators import single

IMAGE = (1, 16, 16, 8)
BYTES = 16 * 16 * 8


def outputs(data, size=micro.ROOMY):
    main = read_bytes(data).main
    return micro.outputs(data, size, len(main.inputs), len(main.outputs))


@pytest.fixture
def packed(tmp_path):
    def pack(model, kernels="reference", **options):
        data, path = serialized(model), tmp_path / "small.tflite"
        arena = lr.pack(data, kernels=kernels, time_limit=0.5, save=path, **options)
        saved, sizes = path.read_bytes(), arena.required_bytes
        assert sizes["after"] == lr.plan(path, kernels=kernels).required_bytes
        assert sizes["after"] <= sizes["before"] == arena.basis.contents.unpacked.required_bytes
        assert outputs(saved, sizes["after"]) == outputs(data) is not None
        if kernels == "reference":
            assert micro.head_and_tail(saved)[0] == arena.arena_bytes
        return arena

    return pack


@pytest.mark.parametrize("seed", range(16))
def test_a_random_model_gives_the_same_outputs_in_its_packed_arena(packed, seed):
    packed(random_net(seed), "reference" if seed % 4 else None, order="best" if seed % 3 else None)


@pytest.mark.parametrize("name", ["IF", "WHILE", "VAR_HANDLE", "SVDF", "TRANSPOSE_CONV"])
def test_so_does_one_with_subgraphs_state_or_scratch(packed, name):
    packed(single(name, "int8"))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(ELEMENTWISE | RESHAPES))
def test_every_kernel_that_may_work_in_place_does(packed, name):
    for dtype in ("int8", "float32", "bool"):
        model = single(name, dtype)
        if lr.plan(serialized(model), budget="1MiB").fits:
            x, y = model.main.inputs[0], model.main.outputs[0]
            inputs = sum(tensor.nbytes for tensor in model.main.inputs)
            assert packed(model).arena_bytes == inputs + (y.nbytes if x.nbytes != y.nbytes else 0)


def test_an_input_that_is_read_again_or_returned_is_not_overwritten(packed):
    net = Net()
    a = net.unary("RELU", net.input(IMAGE))
    view = net.reshape(a, (1, 8, 32, 8))
    b = net.unary("TANH", a)
    assert packed(net.model(view, net.unary("LOGISTIC", b))).arena_bytes == 2 * BYTES


def test_an_input_that_is_broadcast_is_not_overwritten(packed):
    net = Net()
    net.binary("ADD", net.input((1, 16, 1, 8)), net.input((1, 1, 16, 8)))
    assert packed(net.model()).arena_bytes == BYTES + 2 * 128


@pytest.mark.parametrize(("axis", "tensors"), [(1, 2), (3, 4)])
def test_a_concatenation_holds_its_inputs_unless_they_are_interleaved(packed, axis, tensors):
    net = Net()
    net.concat([net.input(IMAGE), net.input(IMAGE)], axis)
    assert packed(net.model()).arena_bytes == tensors * BYTES


def test_a_slice_of_whole_rows_lies_in_its_input(packed):
    net = Net()
    x = net.input(IMAGE)
    rows = net.slice(x, [0, 4, 0, 0], [1, 8, 16, 8])
    columns = net.slice(x, [0, 0, 4, 0], [1, 16, 8, 8])
    assert packed(net.model(rows, columns, x)).arena_bytes == BYTES + BYTES // 2


def test_a_pad_grows_over_its_input_only_where_the_kernels_are_named(packed):
    net = Net()
    net.pad(net.input(IMAGE), [[0, 0], [1, 1], [1, 1], [0, 0]])
    padded = 18 * 18 * 8
    assert [packed(net.model(), k).arena_bytes for k in ("reference", None)] == [
        padded,
        padded + BYTES,
    ]


def test_a_packed_file_can_be_packed_again(packed, tmp_path):
    first = packed(random_net(2)).required_bytes["after"]
    again = read_bytes((tmp_path / "small.tflite").read_bytes())
    assert packed(again).required_bytes == {"before": first, "after": first}


def test_a_layout_that_a_kernel_may_rely_on_is_kept(tmp_path):
    net = Net()
    x = net.input(IMAGE)
    net.unary("RELU", net.custom("ethos-u", [x], net.tensor(IMAGE)))
    for model in (replace(net.model(), offsets={x: 4096}), single("CIRCULAR_BUFFER", "int8")):
        arena = lr.pack(serialized(model), save=tmp_path / "kept.tflite")
        assert (tmp_path / "kept.tflite").read_bytes() == serialized(model)
        assert "layout-kept" in [note.code for note in arena.warnings]


def test_the_limit_is_for_the_whole_arena():
    data = serialized(random_net(5))
    least = lr.pack(data).required_bytes["after"]
    for option in ("budget", "capacity"):
        assert [lr.pack(data, **{option: least + n}).fits for n in (-16, 0)] == [False, True]


def branches():
    """Three wide results that are all made before any is narrowed."""
    net = Net()
    x = net.input(IMAGE)
    wide = [net.conv(x, 32, 1) for _ in range(3)]
    net.concat([net.conv(tensor, 2, 1) for tensor in wide], 3)
    return net.model()


def test_compare_saves_the_best_order(tmp_path):
    data, path = serialized(branches()), tmp_path / "best.tflite"
    comparison = lr.compare(data, kernels="reference", save=path)
    saved = path.read_bytes()
    assert micro.head_and_tail(data)[0] >= 13 * BYTES
    assert micro.head_and_tail(saved)[0] == comparison.best.reserved_bytes <= 6 * BYTES
    assert outputs(saved, comparison.best.required_bytes) == outputs(data)


def test_another_order_gets_another_offline_plan(tmp_path):
    lr.pack(serialized(branches()), save=tmp_path / "packed.tflite")
    lr.compare(tmp_path / "packed.tflite", save=tmp_path / "best.tflite")
    saved = (tmp_path / "best.tflite").read_bytes()
    assert read_bytes(saved).offsets
    assert outputs(saved) == outputs(serialized(branches()))


@pytest.mark.parametrize("order", ["dfs", "bfs", "greedy", "best"])
def test_no_order_moves_an_operator_past_one_that_shares_its_state(packed, order, tmp_path):
    model = single("VAR_HANDLE", "int8")
    lr.pack(serialized(model), order=order, save=tmp_path / "moved.tflite")
    assert outputs((tmp_path / "moved.tflite").read_bytes()) == outputs(serialized(model))


@pytest.mark.parametrize("command", [lr.pack, lr.compare])
def test_nothing_is_saved_over_the_model_or_in_another_format(command, tmp_path):
    path, data = tmp_path / "model.tflite", serialized(branches())
    path.write_bytes(data)
    for name in ("model.tflite", "model.onnx", "model.h"):
        with pytest.raises(lr.LiverangeError):
            command(path, save=tmp_path / name)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], data)


def test_a_refused_model_is_not_packed():
    with pytest.raises(lr.LiverangeError, match="hybrid"):
        lr.pack(serialized(single("CONV_2D:int8", "float32")))
