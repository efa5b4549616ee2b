"""Writes examples/keyword_spotter.onnx: a small int8 network, of a kind that microcontrollers run.

It takes 49 frames of 10 audio features through depthwise-separable convolutions, and is in the QDQ
form that quantisers write. Planning needs the weights' shapes only, so they are zeros.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CHANNELS, BLOCKS, WORDS = 64, 4, 12
nodes = []
weights = [
    numpy_helper.from_array(np.array(0.05, np.float32), "scale"),
    numpy_helper.from_array(np.array(0, np.int8), "zero"),
]


def add(op: str, inputs: list[str], name: str, **attributes: object) -> str:
    nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
    return name


def layer(op: str, x: str, name: str, weight: tuple[int, ...] = (), **attributes: object) -> str:
    if weight:
        weights.append(numpy_helper.from_array(np.zeros(weight, np.int8), f"{name}.weight"))
    sources = [x, f"{name}.weight"] if weight else [x]
    floats = [add("DequantizeLinear", [s, "scale", "zero"], f"{s}.float") for s in sources]
    y = add(op, floats, f"{name}.{op.lower()}", **attributes)
    y = add("Relu", [y], f"{name}.relu") if op == "Conv" else y
    return add("QuantizeLinear", [y, "scale", "zero"], name)


x = layer("Conv", "features", "stem", (CHANNELS, 1, 10, 4), strides=[2, 2], pads=[4, 1, 5, 1])
for block in range(BLOCKS):
    x = layer("Conv", x, f"depthwise{block}", (CHANNELS, 1, 3, 3), group=CHANNELS, pads=[1] * 4)
    x = layer("Conv", x, f"pointwise{block}", (CHANNELS, CHANNELS, 1, 1))
x = add("Flatten", [layer("GlobalAveragePool", x, "pooled")], "flat")
layer("MatMul", x, "scores", (CHANNELS, WORDS))

features = helper.make_tensor_value_info("features", TensorProto.INT8, [1, 1, 49, 10])
scores = helper.make_tensor_value_info("scores", TensorProto.INT8, [1, WORDS])
graph = helper.make_graph(nodes, "keyword_spotter", [features], [scores], weights)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
onnx.checker.check_model(model, full_check=True)
onnx.save(model, Path(__file__).with_name("keyword_spotter.onnx"))
