"""The graph that the target plans, beside the one that ONNX Runtime saves."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest

import liverange as lr
from liverange.runtimes.onnxruntime.runtime import ONNXRUNTIME, OnnxRuntime

from support.networks import Net, convolutional, quantised, tangle, transformer
from support.onnx_text import model_of
from support.sessions import local_target, planned, profiled, saved


def both(model, dims, folder):
    plan = planned(model, dims)
    plan.basis.usage.lifetimes.graph.verify()
    return [step.op for step in plan.steps], [k["op_name"] for k in profiled(model, dims, folder)]


@pytest.mark.parametrize("seed", range(12))
def test_a_transformer_has_the_runtimes_nodes_in_its_order(seed, tmp_path):
    ours, real = both(*transformer(seed), tmp_path)
    assert ours == real


@pytest.mark.parametrize("seed", range(16))
def test_a_convolutional_network_has_the_runtimes_nodes_and_sizes(seed, tmp_path):
    """The runtime numbers its reorders by their addresses, so its order is not always one."""
    model, dims = convolutional(seed)
    real = [(k["op_name"], int(k["output_size"])) for k in profiled(model, dims, tmp_path)]
    usage = planned(model, dims).basis.usage
    ours = [(n.op.name, usage.bytes_of_tensors(n.writes)) for n in usage.lifetimes.steps]
    assert Counter(ours) == Counter(real)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("how", ["dynamic", "QUInt8", "QInt8"])
def test_a_quantised_transformer(how, seed, tmp_path):
    ours, real = both(*quantised(*transformer(seed), how), tmp_path)
    assert Counter(ours) == Counter(real)


@pytest.mark.parametrize("seed", range(2, 6))
@pytest.mark.parametrize("how", ["QUInt8", "QInt8"])
def test_a_quantised_convolutional_network(how, seed, tmp_path):
    ours, real = both(*quantised(*convolutional(seed), how), tmp_path)
    assert "QLinearConv" in real
    assert Counter(ours) == Counter(real)


@pytest.mark.parametrize("seed", range(6))
def test_a_float16_transformer_is_expanded_and_fused_between_its_casts(seed, tmp_path):
    ours, real = both(*transformer(seed, dtype="float16"), tmp_path)
    assert "Softmax" not in real
    assert real in (ours, [*ours, "Cast"])  # It leaves the cast of a constant that nothing reads.


def _matrix(net, *sizes):
    return net("Neg", net.input(*sizes))


def _group_norm(net):
    return net(
        "GroupNormalization", net.input("n", 8, 5), net.weight(8), net.weight(8), num_groups=2
    )


def _halves(net):
    x = _matrix(net, "n", 6)
    return net("Mul", net("Slice", x, [0], [3], [1]), net("Slice", x, [3], [6], [-1]))


def _picks(net):
    x = _matrix(net, "n", 2, 4)
    return net("Mul", net("Gather", x, 0, axis=1), net("Gather", x, -1, axis=1))


def _between_transposes(op, *inputs, **attrs):
    def build(net):
        turned = net("Transpose", _matrix(net, "n", 3, 4, 5), perm=[0, 2, 3, 1])
        y = net(op, turned, *inputs, **attrs)
        rank = 4 + {"Unsqueeze": 1}.get(op, 0) - (attrs.get("keepdims") == 0)
        return net("Neg", net("Transpose", y, perm=[0, rank - 1, *range(1, rank - 1)]))

    return build


def _plain_residual(net):
    x = _matrix(net, 1, 10, 8, 8)
    return net("Relu", net("Add", net("Conv", x, net.weight(10, 10, 1, 1), net.weight(10)), x))


def _scaled_convolution(net):
    y = net("Conv", net.input("n", 3, 8), net.weight(4, 3, 1))
    return net("Add", net("Mul", y, net.weight(4, 1)), net.weight(1, 4, 1))


def _blocked_weight(net):
    weight = net(
        "DequantizeLinear", np.ones((64, 8), "i1"), net.weight(2, 8), axis=0, block_size=32
    )
    return net("Add", net("MatMul", net.input("n", 2, 64), weight), net.weight(8))


CASES = {
    "reciprocal": lambda n: n("Mul", n("Div", 1.0, _matrix(n, 4)), _matrix(n, 4)),
    "adding zero": lambda n: n("Exp", n("Add", _matrix(n, 4), 0.0)),
    "idle expand": lambda n: n("Exp", n("Expand", _matrix(n, "n", 4), [1, 4])),
    "whole slice": lambda n: n("Exp", n("Slice", _matrix(n, "n"), [0], [2**63 - 1])),
    "relu and clip": lambda n: n("Clip", n("Relu", n.input(4)), -1.0, 6.0),
    "not": lambda n: n("Where", n("Not", n.input(4, dtype="bool")), n.input(4), 1.0),
    "casts": lambda n: n("Exp", n("Cast", n("Cast", _matrix(n, 4), to=11), to=1)),
    "gemm": lambda n: n("Tanh", n("Gemm", n("Transpose", n.input(4, "n")), n.weight(4, 3))),
    "mish": lambda n: n("Mish", n.input("n")),
    "group norm": _group_norm,
    "halves": _halves,
    "picks": _picks,
    "softmax": _between_transposes("Softmax"),
    "pad": _between_transposes("Pad", [0, 1, 0, 0, 0, 0, 2, 0]),
    "slice": _between_transposes("Slice", [1], [3], [2]),
    "mean": _between_transposes("ReduceMean", [1], keepdims=0),
    "unsqueeze": _between_transposes("Unsqueeze", [1]),
    "by channel": _between_transposes("Mul", np.float32([1, 2, 3])),
    "plain residual": _plain_residual,
    "scaled convolution": _scaled_convolution,
    "blocked weight": _blocked_weight,
}


@pytest.mark.parametrize("name", CASES)
def test_a_rewrite(name, tmp_path):
    net = Net(opset=21)
    model = net.model(CASES[name](net))
    dims = dict.fromkeys(lr.load(model).dimensions, 7)
    real = [(k["op_name"], int(k["output_size"])) for k in profiled(model, dims, tmp_path)]
    usage = planned(model, dims).basis.usage
    assert [op for op, _ in real] != [node.op_type for node in model.graph.node]
    assert [(n.op.name, usage.bytes_of_tensors(n.writes)) for n in usage.lifetimes.steps] == real


def test_a_weight_that_an_input_may_override_is_not_folded(tmp_path):
    model = model_of("""g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> {
        e = Exp(w) y = Sub(x, e) }""")
    assert both(model, {}, tmp_path) == (["Exp", "Sub"],) * 2


def test_a_branch_is_folded_and_fused_too(tmp_path):
    model = model_of("""g (bool c, float[n, 2] x) => (float[n, 2] y)
        <float[2, 2] w = {1, 2, 3, 4}> {
        y = If(c) <then_branch = a () => (float[n, 2] r) {
            t = Transpose(w) p = MatMul(x, t) s = Sigmoid(p) r = Mul(p, s) },
        else_branch = b () => (float[n, 2] q) { q = Neg(x) }> }""")
    branches = {a.name: a.g for a in saved(model, tmp_path).graph.node[0].attribute}
    ((then, _),) = planned(model).basis.usage.lifetimes.bodies.values()
    assert [n.op.name for n in then.steps] == [n.op_type for n in branches["then_branch"].node]
    assert len(then.steps) == 2


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", [convolutional, transformer])
def test_a_model_that_the_runtime_has_optimised_already(family, seed, tmp_path):
    model, dims = family(seed)
    ours, real = both(saved(model, tmp_path), dims, tmp_path)
    assert ours == real


def test_given_shapes_do_not_change_what_the_runtime_knows():
    net = Net()
    model = net.model(net.linear(net.input("batch", "seq", 8), 8, 4))
    assert [step.op for step in planned(model, inputs={"x0": [2, 3, 8]}).steps] == ["MatMul", "Add"]


@pytest.mark.parametrize(("filters", "is_padded"), [(8, True), (32, False)])
def test_required_covers_the_channels_that_a_wider_vector_pads(filters, is_padded):
    net = Net()
    model = net.model(net("Conv", net.input(1, 3, 512, 512), net.weight(filters, 3, 1, 1)))
    plan = lr.plan(model, target="onnxruntime")
    narrow, wide = (
        lr.plan(model, target=replace(ONNXRUNTIME, runtime=OnnxRuntime(block))) for block in (8, 16)
    )
    assert plan.required_bytes == pytest.approx(wide.required_bytes, abs=64)
    assert (wide.required_bytes > narrow.required_bytes) == is_padded
    assert [note.code for note in plan.warnings] == (["wide-blocks"] if is_padded else [])


def test_a_file_whose_nodes_are_out_of_order(tmp_path):
    model, dims = tangle(1, transposes=False)
    model.graph.node.reverse()
    kernels = profiled(model, dims, tmp_path)
    ran = [kernel["node"].removesuffix("_new_reshape") for kernel in kernels]
    assert [step.node for step in planned(model, dims).steps] == ran


@pytest.mark.parametrize("seed", range(4))
def test_a_saved_graph_says_how_wide_its_blocks_are(seed, tmp_path):
    model, dims = convolutional(seed)
    optimised = saved(model, tmp_path)
    plan = planned(optimised, dims)
    assert plan.accuracy == "exact"
    made = {row.name: row.bytes for row in plan.tensors}
    outputs = {node.name: node.output[0] for node in optimised.graph.node}
    for kernel in profiled(optimised, dims, tmp_path):
        if kernel["op_name"] == "ReorderInput":
            assert made[outputs[kernel["node"]]] == int(kernel["output_size"])


def shuffled(model, rng):
    """A random valid order of the model's own nodes."""
    waiting, order = list(model.graph.node), []
    while waiting:
        unmade = {name for node in waiting for name in node.output}
        order.append(rng.choice([node for node in waiting if unmade.isdisjoint(node.input)]))
        waiting.remove(order[-1])
    return [node.name for node in order]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", [convolutional, transformer, tangle])
def test_an_order_may_name_the_models_nodes_or_the_plans_steps(family, seed):
    model, dims = family(seed)
    plan = planned(model, dims, order=shuffled(model, random.Random(seed)))
    names = [step.node for step in plan.steps]
    assert sorted(names) == sorted(step.node for step in planned(model, dims).steps)
    assert planned(model, dims, order=names).steps == plan.steps
    with pytest.raises(lr.UsageError, match="which it needs"):
        planned(model, dims, order=[node.name for node in reversed(model.graph.node)])
    with pytest.raises(lr.UsageError, match="leaves out"):
        planned(model, dims, order=[model.graph.node[0].name])


def test_a_fused_graph_is_compared_packed_and_saved(tmp_path):
    model, dims = convolutional(4)
    found = lr.compare(model, dims, target=local_target(), save=tmp_path / "best.onnx")
    assert found.plans["onnxruntime"].peak_bytes == planned(model, dims).peak_bytes
    assert found.steered.peak_bytes == planned(onnx.load(tmp_path / "best.onnx"), dims).peak_bytes
    written = onnx.load(tmp_path / "best.onnx")
    assert sorted(n.name for n in written.graph.node) == sorted(n.name for n in model.graph.node)
    packed = lr.pack(model, dims, target=local_target(), time_limit=0)
    assert packed.arena_bytes >= planned(model, dims).activation_peak_bytes
