"""Graphs as onnxruntime's own optimiser saves them, with its fused and blocked operators."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from support.operators import expect_like_runtime, session_of, text_model


def optimised(model, weights, level, folder):
    rng = np.random.default_rng(0)
    for name, shape in weights.items():
        values = rng.standard_normal(shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    model.graph.output.add(name="y")
    session_of(model, level, folder / "saved.onnx")
    return onnx.load(folder / "saved.onnx")


@pytest.mark.parametrize("level", ["ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL"])
@pytest.mark.parametrize("channels", [3, 20, 24, 32])
def test_a_convolutional_network(level, channels, tmp_path):
    nodes = """
        a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w1) b = Relu(a)
        c = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(b)
        d = Conv(c, w2) e = Add(d, c)
        scales = Constant<value_floats=[1.0, 1.0, 2.0, 2.0]>()
        f = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(e, "", scales)
        g = Conv(f, w3) h = GlobalAveragePool(g) i = Flatten(h)
        j = Gemm(i, w4) y = Relu(j)
    """
    weights = {
        "w1": (32, channels, 3, 3),
        "w2": (32, 32, 1, 1),
        "w3": (10, 32, 1, 1),
        "w4": (10, 4),
    }
    model = optimised(text_model(f"(float[b,{channels},n,m] x)", nodes), weights, level, tmp_path)
    assert any(node.domain for node in model.graph.node)
    expect_like_runtime(model, exact=channels not in (20, 24))


def test_a_transformer_block(tmp_path):
    nodes = """
        q = MatMul(x, w) t = Transpose<perm=[0,2,1]>(x) s = MatMul(q, t) v = MatMul(s, x)
        a = MatMul(v, w) biased = Add(a, bias) gate = Sigmoid(biased) f = Mul(biased, gate)
        r = Add(f, x) y = LayerNormalization(r, bias, bias)
    """
    model = text_model("(float[b,n,8] x)", nodes)
    model = optimised(model, {"w": (8, 8), "bias": (8,)}, "ORT_ENABLE_ALL", tmp_path)
    assert any(node.domain for node in model.graph.node)
    expect_like_runtime(model)
