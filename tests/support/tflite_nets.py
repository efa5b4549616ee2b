"""Builds .tflite models layer by layer, by hand or at random."""

import math
import random

import numpy as np
from flatbuffers import flexbuffers

from liverange.frontends.tflite.model import (
    Model,
    Operator,
    Options,
    Quantization,
    Subgraph,
    TensorDef,
)
from liverange.frontends.tflite.windows import SAME, VALID
from liverange.ir import dtypes

BIAS = {"int8": "int32", "int16": "int64"}


class Net:
    """One subgraph, whose activations have `dtype` unless a layer says otherwise."""

    def __init__(self, dtype="int8", seed=0):
        self.dtype, self.random = dtype, np.random.default_rng(seed)
        self.tensors, self.operators, self.inputs = [], [], []
        self.called = []

    def tensor(self, shape, dtype=None, scale=0.05, zero=None, data=None, axis=0, **fields):
        dtype = dtype or self.dtype
        quantization = None
        if dtype in ("int4", "int8", "int16", "uint8") or np.ndim(scale):
            scales = np.atleast_1d(scale).astype("f4")
            zero = (-3 if dtype == "int8" else 0) if zero is None else zero
            quantization = Quantization(scales, np.full(len(scales), zero), axis)
        kind = dtypes.dtype(dtype) if isinstance(dtype, str) else dtype
        name = f"t{len(self.tensors)}"
        self.tensors.append(TensorDef(name, kind, tuple(shape), quantization, data, **fields))
        return self.tensors[-1]

    def like(self, x, shape=None):
        """A tensor with the dtype, the scale and the zero point of another."""
        shape = x.shape if shape is None else tuple(shape)
        self.tensors.append(TensorDef(f"t{len(self.tensors)}", x.dtype, shape, x.quantization))
        return self.tensors[-1]

    def input(self, shape, dtype=None, **fields):
        self.inputs.append(self.tensor(shape, dtype, **fields))
        return self.inputs[-1]

    def constant(self, values, dtype="int32", **fields):
        values = np.asarray(values, dtype)
        return self.tensor(values.shape, dtype, data=values.tobytes(), **fields)

    def weights(self, shape, dtype=None, axis=None):
        """Random, with a scale for each index of `axis`, small enough that few sums saturate."""
        dtype = dtype or ("int8" if self.dtype in BIAS else self.dtype)
        fan_in = math.prod(shape) / shape[axis or 0]
        values, scale = self.random.integers(-127, 128, shape), 1 / (64 * math.sqrt(fan_in))
        if dtype == "float32":
            return self.constant(values * scale, dtype)
        if axis is not None:
            scale = scale * self.random.uniform(0.8, 1.2, shape[axis])
        data = values.astype("int8" if dtype == "int4" else dtype).tobytes()
        return self.tensor(shape, dtype, scale, 0, data, axis or 0)

    def bias(self, x, weights, count):
        values = self.random.integers(-50, 50, count)
        if x.dtype.name not in BIAS or not weights.quantization:
            return self.constant(values / 100, "float32")
        scales = x.quantization.scales[0] * weights.quantization.scales
        return self.constant(values, BIAS[x.dtype.name], scale=scales)

    def add(self, name, inputs, outputs, table="", **options):
        outputs = outputs if isinstance(outputs, list) else [outputs]
        operator = Operator(name, tuple(inputs), tuple(outputs), Options(table, options))
        self.operators.append(operator)
        return outputs[0] if outputs else None

    def custom(self, name, inputs, outputs, **options):
        outputs = outputs if isinstance(outputs, list) else [outputs]
        data = bytes(flexbuffers.Dumps(options))
        operator = Operator(name, tuple(inputs), tuple(outputs), Options(), True, data)
        self.operators.append(operator)
        return outputs[0]

    def conv(self, x, channels, kernel=3, stride=1, padding=SAME, dilation=1, weights=None):
        kernel = np.broadcast_to(kernel, 2).tolist()
        w = self.weights((channels, *kernel, x.shape[3]), weights, 0)
        return self._convolve("CONV_2D", "Conv2DOptions", x, w, channels, stride, padding, dilation)

    def depthwise(self, x, kernel=3, stride=1, padding=SAME, dilation=1, times=1, weights=None):
        kernel, channels = np.broadcast_to(kernel, 2).tolist(), x.shape[3] * times
        w = self.weights((1, *kernel, channels), weights, 3)
        names = "DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions"
        settings = channels, stride, padding, dilation
        return self._convolve(*names, x, w, *settings, depth_multiplier=times)

    def _convolve(self, name, table, x, w, channels, stride, padding, dilation, **options):
        reaches = [(k - 1) * dilation + 1 for k in w.shape[1:3]]
        y = self.tensor(_slid(x, reaches, stride, padding, channels))
        options |= {"stride_h": stride, "stride_w": stride, "padding": padding}
        options |= {"dilation_h_factor": dilation, "dilation_w_factor": dilation}
        return self.add(name, [x, w, self.bias(x, w, channels)], y, table, **options)

    def pool(self, x, name="MAX_POOL_2D", kernel=2, stride=2, padding=VALID):
        y = self.like(x, _slid(x, [kernel, kernel], stride, padding, x.shape[3]))
        options = {"stride_h": stride, "stride_w": stride, "padding": padding}
        options |= {"filter_height": kernel, "filter_width": kernel}
        return self.add(name, [x], y, "Pool2DOptions", **options)

    def dense(self, x, units, axis=None, weights=None):
        w, y = self.weights((units, x.shape[-1]), weights, axis), (*x.shape[:-1], units)
        inputs, options = [x, w, self.bias(x, w, units)], {"keep_num_dims": len(y) > 2}
        return self.add(
            "FULLY_CONNECTED", inputs, self.tensor(y), "FullyConnectedOptions", **options
        )

    def binary(self, name, a, b):
        y = self.tensor(np.broadcast_shapes(a.shape, b.shape), scale=0.08)
        return self.add(name, [a, b], y, f"{name.title()}Options")

    def unary(self, name, x):
        fixed = {"LOGISTIC": (1 / 256, -128), "TANH": (1 / 128, 0), "SOFTMAX": (1 / 256, -128)}
        scale, zero = fixed.get(name, (0.05, None))
        if name in fixed and self.dtype == "int16":
            scale, zero = 1 / 32768, 0
        y = self.tensor(x.shape, scale=scale, zero=zero)
        if name == "SOFTMAX":
            return self.add(name, [x], y, "SoftmaxOptions", beta=1.0)
        if name == "LEAKY_RELU":
            return self.add(name, [x], y, "LeakyReluOptions", alpha=0.2)
        return self.add(name, [x], y)

    def reshape(self, x, shape):
        return self.add("RESHAPE", [x, self.constant(shape)], self.like(x, shape))

    def pad(self, x, paddings):
        shape = [size + sum(pair) for size, pair in zip(x.shape, paddings)]
        return self.add("PAD", [x, self.constant(paddings)], self.like(x, shape))

    def slice(self, x, begin, size):
        inputs = [x, self.constant(begin), self.constant(size)]
        return self.add("SLICE", inputs, self.like(x, size))

    def concat(self, parts, axis):
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        y = self.like(parts[0], shape)
        return self.add("CONCATENATION", parts, y, "ConcatenationOptions", axis=axis)

    def reduce(self, x, axes, name="MEAN"):
        y = self.like(x, [1 if axis in axes else size for axis, size in enumerate(x.shape)])
        return self.add(name, [x, self.constant(axes)], y, "ReducerOptions", keep_dims=True)

    def call(self, subgraph):
        """Its index in the model."""
        self.called.append(subgraph)
        return len(self.called)

    def subgraph(self, *outputs):
        return Subgraph(tuple(self.tensors), tuple(self.operators), tuple(self.inputs), outputs)

    def model(self, *outputs):
        outputs = outputs or self.operators[-1].outputs
        return Model((self.subgraph(*outputs), *self.called))


def _slid(x, reaches, stride, padding, channels):
    spans = [n if padding == SAME else n - reach + 1 for n, reach in zip(x.shape[1:3], reaches)]
    return (x.shape[0], *(math.ceil(span / stride) for span in spans), channels)


def random_net(seed, layers=(3, 14), sizes=(6, 20)):
    """A convolutional network with branches, skips and views, in int8, int16 or float32."""
    rng = random.Random(seed)
    net = Net(rng.choice(["int8", "int8", "int16", "float32"]), seed)
    made = [net.input((1, rng.randint(*sizes), rng.randint(*sizes), rng.randint(1, 6)))]
    for _ in range(rng.randint(*layers)):
        x = made[-1] if rng.random() < 0.75 else rng.choice(made)
        made.append(_random_layer(net, rng, x, made))
    read = {tensor for operator in net.operators for tensor in operator.inputs}
    return net.model(*[tensor for tensor in made[1:] if tensor not in read])


def _random_layer(net, rng, x, made):
    _, rows, columns, channels = x.shape
    kernel, stride = rng.choice([1, 2, 3, 3, 5]), rng.choice([1, 1, 1, 2, 2, 3])
    dilation = rng.choice([1, 1, 2]) if stride == 1 else 1
    padding = rng.choice([SAME, VALID]) if min(rows, columns) > kernel * dilation else SAME
    equals = [t for t in made if t.shape == x.shape]
    alike = [t for t in made if t.shape[:3] == x.shape[:3] and _scale(t) == _scale(x)]
    activations = ["RELU", "LEAKY_RELU", "LOGISTIC", "TANH"]
    edges = [[0, 0], *([rng.randint(0, 2), rng.randint(0, 2)] for _ in "hw"), [0, 0]]
    skipped = rng.randint(0, rows // 3)
    layers = [
        *3 * [lambda: net.conv(x, rng.randint(1, 24), kernel, stride, padding, dilation)],
        *2 * [lambda: net.depthwise(x, kernel, stride, padding, dilation, rng.choice([1, 1, 2]))],
        *2 * [lambda: net.binary(rng.choice(["ADD", "SUB", "MUL"]), x, rng.choice(equals))],
        lambda: net.binary("MUL", x, net.reduce(x, [1, 2])),
        lambda: net.pool(
            x, rng.choice(["MAX_POOL_2D", "AVERAGE_POOL_2D"]), kernel, stride, padding
        ),
        lambda: net.unary(rng.choice(activations), x),
        lambda: net.pad(x, edges),
        lambda: net.concat([x, rng.choice(alike)], 3),
        lambda: net.concat([x, x], 1),
        lambda: net.slice(x, [0, skipped, 0, 0], [1, rows - skipped, columns, channels]),
        lambda: net.reshape(x, (1, columns, rows, channels)),
        lambda: net.dense(x, rng.randint(1, 12)),
    ]
    return rng.choice(layers)()


def _scale(tensor):
    found = tensor.quantization
    return found and (found.scales[0], found.zero_points[0])
