"""What `static` does before a run: quantised groups, and folding within bodies."""

import numpy as np
import pytest
from onnx import numpy_helper

import liverange as lr

from support.onnx_text import model_of

PIXELS = 32 * 32


def model_with(text, **weights):
    model = model_of(text, opset=21)
    weights |= {"s": np.float32(0.1), "z": np.int8(0)}
    for name, values in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
    return model


def figures(nodes, result="int8", **weights):
    """Activations, and the weights but for the 64 bytes that each small one takes."""
    text = (
        f"g (int8[1, 64, 32, 32] x) => ({result}[] y) {{ xf = DequantizeLinear(x, s, z) {nodes} }}"
    )
    plan = lr.plan(model_with(text, **weights))
    large = [t.bytes for t in plan.tensors if t.role == "weight" and t.bytes > 64]
    return plan.activation_peak_bytes // PIXELS, sum(large)


W = np.ones((64, 64, 1, 1), np.int8)
DEQUANTISED = "wf = DequantizeLinear(w, s, z)"
QUANTISE = "y = QuantizeLinear(r, s, z)"


@pytest.mark.parametrize(
    ("nodes", "weights", "want"),
    [
        (f"{DEQUANTISED} r = Conv(xf, wf) {QUANTISE}", {"w": W}, (128, 4096)),
        (f"{DEQUANTISED} c = Conv(xf, wf) r = Relu(c) {QUANTISE}", {"w": W}, (128, 4096)),
        pytest.param(
            f"w = QuantizeLinear(v, s, z) {DEQUANTISED} r = Conv(xf, wf) {QUANTISE}",
            {"v": W.astype(np.float32)},
            (128, 4096),
            id="a float weight, as training leaves it",
        ),
        pytest.param(
            f"{DEQUANTISED} t = Transpose<perm = [1, 0, 2, 3]>(wf) r = Conv(xf, t) {QUANTISE}",
            {"w": W},
            (128, 4096),
            id="a transposed weight",
        ),
        pytest.param(
            f"{DEQUANTISED} c = Conv(xf, wf) bf = DequantizeLinear(b, s) r = Add(c, bf) {QUANTISE}",
            {"w": W, "b": np.ones((64, 1, 1), np.int32)},
            (128, 4096 + 256),
            id="a bias that is dequantised later",
        ),
        (f"r = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(xf) {QUANTISE}", {}, (80, 0)),
        pytest.param(
            "p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(xf) "
            "a = QuantizeLinear(p, s, z) b = QuantizeLinear(p, s, z) "
            "af = DequantizeLinear(a, s, z) bf = DequantizeLinear(b, s, z) "
            f"r = Mul(af, bf) {QUANTISE}",
            {},
            (80, 0),
            id="a pair for each reader",
        ),
        pytest.param(f"r = Add(xf, xf) {QUANTISE}", {}, (64, 0), id="in place"),
        pytest.param(f"r = Flatten(xf) {QUANTISE}", {}, (64, 0), id="a view"),
        pytest.param(f"a = Softmax(xf) r = Softmax(a) {QUANTISE}", {}, (512, 0), id="no group"),
    ],
)
def test_a_group_runs_on_integers(nodes, weights, want):
    assert figures(nodes, **weights) == want


def test_floats_that_are_returned_are_made():
    assert figures(f"{DEQUANTISED} y = Conv(xf, wf)", "float", w=W) == (64 + 256, 4096)
    assert figures("y = Identity(xf)", "float") == (64 + 256, 0)


def test_weights_stay_quantised_under_float_activations():
    text = f"g (float[1, 512] x) => (float[] y) {{ {DEQUANTISED} y = MatMul(x, wf) }}"
    plan = lr.plan(model_with(text, w=np.ones((512, 512), np.int8)))
    assert (plan.weight_bytes, plan.activation_peak_bytes) == (512 * 512 + 2 * 64, 2 * 2048)


def test_an_order_may_name_the_models_own_nodes():
    nodes = f"xf = DequantizeLinear(x, s, z) {DEQUANTISED} r = Conv(xf, wf) {QUANTISE}"
    graph = lr.load(model_with(f"g (int8[1, 64, 32, 32] x) => (int8[] y) {{ {nodes} }}", w=W))
    plan = lr.plan(graph, order=[node.name for node in graph.nodes])
    assert plan.activation_peak_bytes == 128 * PIXELS


SQUARE = np.ones((64, 64), np.float32)
FOLDED = "t = Transpose(w) u = Mul(t, t) p = MatMul(x, u)"


def branching(then, otherwise="q = Neg(x)", own=""):
    return f"""If(c) <then_branch = a () => (float[] p) {own} {{ {then} }},
        else_branch = b () => (float[] q) {{ {otherwise} }}>"""


def weights_and_activations(nodes, dims=None):
    text = f"g (float[1, 64] x, bool c) => (float[] y) <int64 trips = {{5}}> {{ {nodes} }}"
    plan = lr.plan(model_with(text, w=SQUARE), dims)
    return plan.weight_bytes // SQUARE.nbytes, plan.activation_peak_bytes


def test_a_branch_folds_what_it_captures():
    assert weights_and_activations(f"y = {branching(FOLDED)}") == (1, 256 + 64 + 256)
    assert weights_and_activations(f"y = {branching(FOLDED, 'q = MatMul(x, w)')}")[0] == 2
    assert weights_and_activations(f"m = {branching(FOLDED)} y = MatMul(m, w)")[0] == 2


def test_a_branch_within_a_branch_folds_its_own_weights():
    own = f"<float[64, 64] v = {{{', '.join('1' * 4096)}}}>"
    inner = branching(FOLDED.replace("(w)", "(v)"), own=own).replace(" p", " r").replace(" q", " k")
    assert weights_and_activations(f"y = {branching(f'p = {inner}')}") == (1, 256 + 64 + 256)


def test_a_loop_folds_once_for_all_its_trips():
    loop = f"""y = Loop(trips, , x)
        <body = l (int64 i, bool go, float[] old) => (bool on, float[] new)
        {{ on = Identity(go) {FOLDED} new = Concat<axis = 0>(old, p) }}>"""
    weights, activations = weights_and_activations(loop)
    assert weights == 1 and activations < SQUARE.nbytes


def test_a_group_within_a_branch():
    then = f"{DEQUANTISED} p = MatMul(x, wf)"
    text = f"g (float[1, 64] x, bool c) => (float[] y) {{ y = {branching(then)} }}"
    plan = lr.plan(model_with(text, w=SQUARE.astype(np.int8)))
    assert (plan.weight_bytes, plan.activation_peak_bytes) == (4096 + 2 * 64, 256 + 64 + 256)
