"""Seeded random ONNX models, of the layers that exporters write, with real weights."""

import math
import random
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Net:
    """Builds an ONNX model, a call a node. An input that is not a name becomes a constant."""

    def __init__(self, seed=0, opset=18, dtype="float32"):
        self.rng, self.opset, self.dtype = random.Random(seed), opset, np.dtype(dtype)
        self.values = np.random.default_rng(seed)
        self.graph = helper.make_graph([], "net", [], [])

    def input(self, *shape, dtype=None):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        name = f"x{len(self.graph.input)}"
        self.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, values):
        values = np.asarray(values, self.dtype if isinstance(values, float) else None)
        name = f"w{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def weight(self, *shape):
        return self.constant(
            (self.values.random(shape, np.float32) * 0.1 + 0.01).astype(self.dtype)
        )

    def __call__(self, op, *inputs, **attrs):
        name = f"{op}_{len(self.graph.node)}"
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.graph.node.append(helper.make_node(op, names, [name], name, **attrs))
        return name

    def model(self, *outputs):
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.graph.output.extend(helper.make_tensor_value_info(y, kind, None) for y in outputs)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(self.graph, ir_version=10, opset_imports=opsets)

    def activation(self, x, *kinds):
        kind = self.rng.choice(kinds)
        if kind == "Clip":
            return self(kind, x, 0.0, 6.0)
        if kind == "silu":
            return self("Mul", x, self("Sigmoid", x))
        if kind == "gelu":
            gate = self("Add", self("Erf", self("Div", x, math.sqrt(2))), 1.0)
            return self("Mul", self("Mul", x, gate), 0.5)
        if kind == "tanh gelu":
            cubic = self("Add", x, self("Mul", self("Pow", x, 3.0), 0.044715))
            gate = self("Add", self("Tanh", self("Mul", cubic, math.sqrt(2 / math.pi))), 1.0)
            return self("Mul", self("Mul", x, 0.5), gate)
        return self(kind, x) if kind else x

    def linear(self, x, inner, outer, biased=True):
        y = self("MatMul", x, self.weight(inner, outer))
        return self("Add", *self.rng.sample([y, self.weight(outer)], 2)) if biased else y

    def norm(self, x, width, kind):
        if kind == "whole":
            return self("LayerNormalization", x, self.weight(width), self.weight(width))

        def mean(y):
            return (
                self("ReduceMean", y, [-1])
                if self.opset >= 18
                else self("ReduceMean", y, axes=[-1])
            )

        x = x if kind == "rms" else self("Sub", x, mean(x))
        spread = self("Sqrt", self("Add", mean(self("Pow", x, 2.0)), 1e-5))
        y = self("Mul", self("Div", x, spread), self.weight(width))
        return y if kind == "rms" else self("Add", y, self.weight(width))

    def conv(self, x, inner, outer, kernel=1, stride=1, group=1):
        inputs, pads = [x, self.weight(outer, inner // group, kernel, kernel)], kernel // 2
        inputs += [self.weight(outer)] * (self.rng.random() < 0.7)
        if pads and self.rng.random() < 0.2:
            inputs[0], pads = self("Pad", x, [0, 0, pads, pads] * 2), 0
        y = self("Conv", *inputs, pads=[pads] * 4, strides=[stride] * 2, group=group)
        if self.rng.random() < 0.4:
            y = self("BatchNormalization", y, *(self.weight(outer) for _ in range(4)))
        return y


def _sizes(net, **dims):
    """Names for the sizes, or in one model of three the numbers themselves."""
    return (list(dims.values()), {}) if net.rng.random() < 1 / 3 else (list(dims), dims)


def _declared(net, model):
    """One model in three declares what onnx can infer, as many tools leave it."""
    is_declared = net.rng.random() < 1 / 3
    return onnx.shape_inference.infer_shapes(model, data_prop=True) if is_declared else model


def convolutional(seed, scale=1):
    """A model and its dimensions. `scale` multiplies its channels and its image's side."""
    net = Net(seed, 17)
    rng, activations = net.rng, ("Relu", "Relu", "Clip", "LeakyRelu", "silu", "HardSwish", "")
    (batch, side), dims = _sizes(net, batch=rng.randint(1, 3), side=32 * scale)
    width = rng.choice([8, 16, 24]) * scale
    x = net.activation(net.conv(net.input(batch, 3, side, side), 3, width, 3), *activations)
    for _ in range(rng.randint(3, 6)):
        block, other = rng.randrange(7), rng.choice([6, 12, 16, 20, 32, 48]) * scale
        if block == 0:
            x, width = net.activation(net.conv(x, width, other, 3, 2), *activations), other
        elif block == 1:
            y = net.activation(net.conv(x, width, other, 3), *activations)
            x = net.activation(net("Add", net.conv(y, other, width), x), *activations)
        elif block == 2:
            y = net.activation(net.conv(x, width, other), *activations)
            y = net.activation(net.conv(y, other, other, 3, group=other), *activations)
            x = net("Add", x, net.conv(y, other, width))
        elif block == 3:
            y = net("Relu", net.conv(net("GlobalAveragePool", x), width, other))
            x = net("Mul", x, net("Sigmoid", net.conv(y, other, width)))
        elif block == 4:
            pool = rng.choice(["MaxPool", "AveragePool"])
            y = net(pool, x, kernel_shape=[3, 3], pads=[1] * 4)
            x, width = net("Concat", net.conv(x, width, other), y, axis=1), width + other
        elif block == 5:
            y = net("Transpose", net.conv(x, width, width, 3, group=width), perm=[0, 2, 3, 1])
            y = net.activation(net.linear(net.norm(y, width, "whole"), width, other), "gelu")
            x = net("Add", x, net("Transpose", net.linear(y, other, width), perm=[0, 3, 1, 2]))
        else:
            modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            y = net("Resize", x, "", np.float32([1, 1, 2, 2]), **modes)
            x, width = net.conv(y, width, other, 3, 2), other
    y = net.linear(net("Flatten", net("GlobalAveragePool", x)), width, 10 * scale)
    return _declared(net, net.model(y)), dims


def transformer(seed, scale=1, dtype="float32"):
    """A model and its dimensions. `scale` multiplies its width and its length."""
    net = Net(seed, random.Random(seed).choice([14, 17, 20]), dtype)
    rng = net.rng
    (batch, seq), dims = _sizes(net, batch=rng.randint(1, 3), seq=rng.choice([24, 40]) * scale)
    heads, size = rng.choice([2, 4]) * scale, rng.choice([16, 32])
    width, vocabulary, biased = heads * size, 1000 * scale, rng.random() < 0.7
    kind = rng.choice(["spelled", "rms", *["whole"] * (net.opset >= 17)])
    is_pre_norm, computes_shapes = rng.random() < 0.5, rng.random() < 0.5
    table, mask = net.weight(vocabulary, width), net.input(batch, 1, seq, seq, dtype="bool")
    x = net("Gather", table, net.input(batch, seq, dtype="int64"))

    def reshaped(y, *last):
        if not computes_shapes:
            return net("Reshape", y, [0, 0, *last])
        sizes = [net("Unsqueeze", net("Gather", net("Shape", y), axis), [0]) for axis in (0, 1)]
        return net("Reshape", y, net("Concat", *sizes, list(last), axis=0))

    def attention(y):
        q, k, v = (reshaped(net.linear(y, width, width, biased), heads, size) for _ in range(3))
        q, k, v = (net("Transpose", part, perm=[0, 2, 1, 3]) for part in (q, k, v))
        scores = net("Div", net("MatMul", q, net("Transpose", k, perm=[0, 1, 3, 2])), size**0.5)
        scores = net("Where", mask, scores, -1e4) if rng.random() < 0.5 else scores
        mixed = net("Transpose", net("MatMul", net("Softmax", scores), v), perm=[0, 2, 1, 3])
        return net.linear(reshaped(mixed, width), width, width, biased)

    def feed_forward(y):
        wide = net.activation(
            net.linear(y, width, 4 * width, biased), "gelu", "tanh gelu", "silu", "Relu"
        )
        if rng.random() < 0.3:
            wide = net("Mul", wide, net.linear(y, width, 4 * width, biased))
        return net.linear(wide, 4 * width, width, biased)

    for block in [attention, feed_forward] * rng.randint(1, 2 * scale):
        if is_pre_norm:
            x = net("Add", x, block(net.norm(x, width, kind)))
        else:
            x = net.norm(net("Add", block(x), x), width, kind)
    if rng.random() < 0.5:
        x = net("MatMul", x, net("Transpose", table, perm=[1, 0]))
    return _declared(net, net.model(x)), dims


def tangle(seed, scale=1, transposes=True):
    """Nodes of a few shapes that read each other at random, some of them for nothing."""
    net = Net(seed)
    rng, side = net.rng, 8 * scale
    (rows,), dims = _sizes(net, rows=side)
    names = [net.input(rows, side, side), net.input(side, side, side)]
    for _ in range(24):
        a, b = rng.choices(names[-6:], k=2)
        unary = rng.choice(["Relu", "Exp", "Neg", "Tanh", "Softmax", "Identity", "Sigmoid"])
        calls = [(unary, a), (unary, a), (rng.choice(["Add", "Mul", "Sub", "MatMul"]), a, b)]
        op, *inputs = rng.choice(
            [*calls, *[("Transpose", a)] * transposes, ("Reshape", a, [0, -1, side])]
        )
        attrs = {"perm": rng.sample(range(3), 3)} if op == "Transpose" else {}
        names.append(net(op, *inputs, **attrs))
    return net.model(names[-1], rng.choice(names[2:-1])), dims


def feeds_for(model, dims):
    def ones(kind):
        shape = [dims.get(axis.dim_param, axis.dim_value) for axis in kind.shape.dim]
        return np.ones(shape, helper.tensor_dtype_to_np_dtype(kind.elem_type))

    weights = {tensor.name for tensor in model.graph.initializer}
    return {x.name: ones(x.type.tensor_type) for x in model.graph.input if x.name not in weights}


def quantised(model, dims, how):
    """By onnxruntime's own tools: `dynamic`, or statically to `QInt8` or `QUInt8`."""
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        left = iter([feeds_for(model, dims)])

        def get_next(self):
            return next(self.left, None)

    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "floats.onnx"), Path(folder, "bytes.onnx")
        onnx.save(model, source)
        if how == "dynamic":
            quantization.quantize_dynamic(source, result, op_types_to_quantize=["MatMul"])
        else:
            kind = quantization.QuantType[how]
            quantization.quantize_static(source, result, Samples(), activation_type=kind)
        return onnx.load(result), dims
