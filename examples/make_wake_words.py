"""Writes examples/wake_words.tflite: a small int8 network that says whether a camera sees a person.

It has the shape that such models have on microcontrollers: a 96 x 96 image, a strided convolution,
and then inverted residual blocks. Its weights are random, so it runs but recognises nothing.
"""

import math
from pathlib import Path

import numpy as np

from liverange.frontends.tflite.model import (
    Model,
    Operator,
    Options,
    Quantization,
    Subgraph,
    TensorDef,
)
from liverange.frontends.tflite.writer import serialized
from liverange.ir.dtypes import INT8, INT32

BLOCKS = [(16, 2), (16, 1), (24, 2), (24, 1), (32, 2)]  # Output channels and stride.
EXPANSION, RELU6 = 4, 3
SCALE = Quantization(np.array([0.05]), np.array([-20]))

random = np.random.default_rng(0)
image = TensorDef("image", INT8, (1, 96, 96, 3), SCALE)
operators: list[Operator] = []


def add(op, name, inputs, shape, table, scale=SCALE, **options):
    result = TensorDef(name, INT8, shape, scale)
    operators.append(Operator(op, tuple(inputs), (result,), Options(table, options)))
    return result


def parameters(name, shape, axis):
    """Weights with a scale for each output channel, and their bias."""
    count = shape[axis]
    scales, zeros = np.full(count, math.sqrt(count / math.prod(shape)) / 56), np.zeros(count)
    values = random.integers(-127, 128, shape, np.int8).tobytes()
    of_bias = Quantization(scales * SCALE.scales, zeros)
    return (
        TensorDef(f"{name}/weights", INT8, shape, Quantization(scales, zeros, axis), values),
        TensorDef(f"{name}/bias", INT32, (count,), of_bias, bytes(4 * count)),
    )


def conv(name, x, channels, kernel=1, stride=1, activation=RELU6):
    """With no `channels` it is depthwise."""
    options = {"stride_h": stride, "stride_w": stride, "fused_activation_function": activation}
    shape = (1, x.shape[1] // stride, x.shape[2] // stride, channels or x.shape[3])
    if channels:
        inputs = [x, *parameters(name, (channels, kernel, kernel, x.shape[3]), 0)]
        return add("CONV_2D", name, inputs, shape, "Conv2DOptions", **options)
    inputs, table = (
        [x, *parameters(name, (1, kernel, kernel, shape[3]), 3)],
        "DepthwiseConv2DOptions",
    )
    return add("DEPTHWISE_CONV_2D", name, inputs, shape, table, depth_multiplier=1, **options)


x = conv("stem", image, 16, kernel=3, stride=2)
for index, (channels, stride) in enumerate(BLOCKS):
    y = conv(f"block{index}/expand", x, EXPANSION * x.shape[3])
    y = conv(f"block{index}/depthwise", y, None, kernel=3, stride=stride)
    y = conv(f"block{index}/project", y, channels, activation=0)
    x = add("ADD", f"block{index}/sum", [x, y], y.shape, "AddOptions") if stride == 1 else y
axes = TensorDef("pool/axes", INT32, (2,), data=np.array([1, 2], "<i4").tobytes())
x = add("MEAN", "pool", [x, axes], (1, x.shape[3]), "ReducerOptions")
inputs = [x, *parameters("logits", (2, x.shape[1]), 0)]
x = add("FULLY_CONNECTED", "logits", inputs, (1, 2), "FullyConnectedOptions")
probability = Quantization(np.array([1 / 256]), np.array([-128]))
x = add("SOFTMAX", "scores", [x], (1, 2), "SoftmaxOptions", probability, beta=1.0)

tensors = dict.fromkeys(tensor for op in operators for tensor in (*op.inputs, *op.outputs))
model = Model((Subgraph(tuple(tensors), tuple(operators), (image,), (x,), "wake_words"),))
Path(__file__).with_name("wake_words.tflite").write_bytes(serialized(model))
