"""A .tflite model in strips gives the same bits in TFLite Micro, in the arena that we say."""

from dataclasses import replace

import pytest

import liverange as lr
from liverange.commands.shrink import tflite_model, tflite_proof
from liverange.frontends.tflite.reader import read_bytes
from liverange.frontends.tflite.strips import Unwritable, in_strips
from liverange.frontends.tflite.windows import SAME, VALID
from liverange.frontends.tflite.writer import serialized
from liverange.ir.regions import Solution
from liverange.transforms.shrink.problem import Problem
from liverange.transforms.shrink.spans import find_spans, grown
from liverange.transforms.shrink.timeline import Timeline

from support import micro
from support.tflite_nets import Net, random_net
from support.tflite_operators import CASES, single


def outputs(data, size=micro.ROOMY):
    main = read_bytes(data).main
    return micro.outputs(data, size, len(main.inputs), len(main.outputs))


def cut_everywhere(model, most=6):
    """The longest regions along each axis, whether or not they save anything. Gives their count."""
    data = serialized(model)
    graph, expected = lr.load(data), outputs(data)
    timeline = Timeline(Problem(graph, int, can_cut=tflite_model.can_cut))
    spans = [span for found in find_spans(timeline).values() for span in found]
    longest = sorted(spans, key=lambda span: -span.footprint.nodes)[:most]
    written = 0
    for index, span in enumerate(longest):
        try:
            cut = in_strips(graph, Solution((grown(timeline, span).region(1 + index % 3),)))
        except Unwritable:
            continue
        packed = lr.pack(serialized(cut), kernels="reference", time_limit=0)
        saved = packed.plan.graph.origin.model.source
        assert outputs(saved, packed.required_bytes["after"]) == expected is not None
        written += 1
    return written


def test_the_regions_of_random_models_compute_the_same():
    assert sum(cut_everywhere(random_net(seed), most=2) for seed in range(8)) >= 8


@pytest.mark.slow
def test_so_do_those_of_many_more():
    assert sum(cut_everywhere(random_net(seed), most=4) for seed in range(8, 32)) >= 40


def upsampled(net, x):
    y, size = net.like(x, (1, 24, 24, 4)), net.constant([24, 24])
    return net.add("RESIZE_NEAREST_NEIGHBOR", [x, size], y, "ResizeNearestNeighborOptions")


def transposed(net, x):
    return net.add("TRANSPOSE", [x, net.constant([0, 3, 1, 2])], net.like(x, (1, 4, 12, 12)))


LAYERS = {
    "even kernel": lambda net, x: net.conv(x, 4, kernel=4, stride=2),
    "dilation": lambda net, x: net.depthwise(x, dilation=2),
    "valid": lambda net, x: net.conv(x, 4, padding=VALID),
    "padded maximum": lambda net, x: net.pool(x, "MAX_POOL_2D", 3, 2, SAME),
    "average": lambda net, x: net.pool(x, "AVERAGE_POOL_2D"),
    "pad": lambda net, x: net.conv(net.pad(x, [[0, 0], [1, 2], [2, 1], [0, 0]]), 4, padding=VALID),
    "skip": lambda net, x: net.binary("ADD", x, net.conv(x, 4)),
    "broadcast": lambda net, x: net.binary("MUL", x, net.weights((12, 1, 4))),
    "resize": lambda net, x: net.conv(upsampled(net, x), 4),
    "transpose": transposed,
    "reshape": lambda net, x: net.reshape(x, (12, 48)),
    "softmax": lambda net, x: net.unary("SOFTMAX", net.dense(x, 5)),
    "mean": lambda net, x: net.reduce(x, [2]),
}


@pytest.mark.parametrize("dtype", ["int8", pytest.param("float32", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_can_be_cut(name, dtype):
    net = Net(dtype)
    net.unary("RELU", LAYERS[name](net, net.conv(net.input((1, 12, 12, 2)), 4)))
    assert cut_everywhere(net.model(), most=2)


def bottleneck(rows=48):
    """A wide middle between narrow ends, as in MobileNetV2."""
    net = Net()
    net.conv(net.depthwise(net.conv(net.input((1, rows, 48, 4)), 64, 1)), 4, 1)
    return net


@pytest.mark.parametrize("kernels", ["reference", None])
def test_a_bottleneck_needs_under_a_third_of_its_arena(tmp_path, kernels):
    data, path = serialized(bottleneck().model()), tmp_path / "small.tflite"
    shrunk = lr.shrink(data, kernels=kernels, save=path)
    sizes = shrunk.required_bytes
    assert sizes.after < sizes.before / 3
    assert outputs(path.read_bytes(), sizes.after) == outputs(data)
    assert shrunk.proof.difference == 0
    assert "AddConcatenation(), AddPad(), AddSlice()" in shrunk.warnings[0]
    assert f"kTensorArenaSize = {sizes.after};" in str(shrunk)


def test_a_limit_gets_the_fewest_strips_that_fit():
    data = serialized(bottleneck().model())
    loose, tight = (lr.shrink(data, budget=budget) for budget in ("200KiB", "100KiB"))
    assert loose.fits and tight.fits
    assert loose.rewrites[-1].pieces == 2 < tight.rewrites[-1].pieces
    assert lr.shrink(data, budget="16KiB").fits is False


def test_strips_that_cost_more_records_than_they_save_are_not_made(tmp_path):
    net = Net()
    net.conv(net.conv(net.input((1, 6, 1, 2)), 40, 1), 2, 1)
    data = serialized(net.model())
    shrunk = lr.shrink(data, kernels="reference", save=tmp_path / "same.tflite")
    assert (shrunk.rewrites, (tmp_path / "same.tflite").read_bytes()) == ([], data)


@pytest.mark.slow
def test_state_stays_in_step_beside_strips(tmp_path):
    net = Net()
    CASES["VAR_HANDLE"](net)
    image = net.binary("ADD", net.input((1, 32, 4, 8)), net.operators[-1].outputs[0])
    net.conv(net.depthwise(net.conv(image, 256, 1)), 4, 1)
    data, path = serialized(net.model()), tmp_path / "small.tflite"
    shrunk = lr.shrink(data, save=path)
    assert "strips" in [rewrite.kind for rewrite in shrunk.rewrites]
    assert outputs(path.read_bytes(), shrunk.required_bytes.after) == outputs(data)


@pytest.mark.slow
def test_a_rewrite_with_other_outputs_is_not_saved(tmp_path, monkeypatch):
    def faulty(graph, solution):
        main = in_strips(graph, solution).main
        *others, last = main.operators
        turned = replace(last, inputs=last.inputs[::-1])
        return replace(graph.origin.model, subgraphs=(replace(main, operators=(*others, turned)),))

    monkeypatch.setattr(tflite_model, "in_strips", faulty)
    with pytest.raises(lr.LiverangeError, match="same outputs"):
        lr.shrink(serialized(bottleneck().model()), save=tmp_path / "small.tflite")
    assert not list(tmp_path.iterdir())


def test_without_the_runtime_it_says_that_the_model_was_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(tflite_proof, "find_spec", lambda name: None)
    shrunk = lr.shrink(serialized(bottleneck().model()), save=tmp_path / "small.tflite")
    assert shrunk.proof is None
    assert "not-run" in [note.code for note in shrunk.warnings]


def test_a_refused_model_is_not_shrunk():
    with pytest.raises(lr.LiverangeError, match="hybrid"):
        lr.shrink(serialized(single("CONV_2D:int8", "float32")))
