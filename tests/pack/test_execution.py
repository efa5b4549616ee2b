"""Models run inside one byte array, at the planned offsets, give onnxruntime's outputs."""

import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import liverange as lr

from support.onnx_text import model_of

ENCODER = Path(__file__).parents[2] / "examples" / "encoder.onnx"
MOVES_NO_DATA = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
# These read each element before they write the one at the same place, and no other after it.
ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Relu", "Sigmoid", "Tanh", "Erf", "Sqrt", "Gelu"),
    *("Where", "And", "Not", "Cast"),
}

RESIDUAL_NETWORK = """
net (float[batch, 3, 8, 8] x) => (float[batch, 5] y, float[batch, 4, 8, 8] early)
<int64[2] flat = {0, -1}> {
    stem = Conv<pads = [1, 1, 1, 1]>(x, w0)
    early = Relu(stem)
    c1 = Conv<pads = [1, 1, 1, 1]>(early, w1)
    r1 = Relu(c1)
    gate = Sigmoid(r1)
    gated = Mul(r1, gate)
    sum = Add(early, gated)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(sum)
    mean = GlobalAveragePool(sum)
    scaled = Mul(mean, pooled)
    both = Concat<axis = 1>(pooled, scaled)
    rows = Reshape(both, flat)
    folded = Transpose(w2)
    y = MatMul(rows, folded)
}"""
# `a` dies at Relu, but its view is read later, so Relu must not write over it.
VIEWS_THAT_OUTLIVE = """
views (float[batch, 6, 4] x) => (float[batch, 24] y, float[batch, 6, 2] kept)
<int64[2] flat = {0, -1}, int64[1] first = {0}> {
    a = Neg(x)
    view = Reshape(a, flat)
    b = Relu(a)
    turned = Transpose<perm = [0, 2, 1]>(b)
    turned_flat = Flatten(turned)
    wide = Unsqueeze(view, first)
    c = Tanh(wide)
    narrow = Squeeze(c, first)
    unused = Sigmoid(narrow)
    left, kept = Split<axis = 2, num_outputs = 2>(b)
    doubled = Concat<axis = 2>(left, left)
    doubled_flat = Flatten(doubled)
    square = Mul(narrow, narrow)
    mixed = Add(square, turned_flat)
    y = Sub(doubled_flat, mixed)
}"""


class Machine:
    """Keeps no tensor but in the arena. A buffer that has died is filled with NaNs."""

    def __init__(self, model, arena, weights):
        self.arena = arena
        self.memory = np.full(arena.arena_bytes, 0xFF, np.uint8)
        self.home = {name: buffer for buffer in arena.buffers for name in buffer.tensors}
        self.nodes = {node.name: node for node in model.graph.node}
        self.makers = {name: node for node in model.graph.node for name in node.output}
        self.opsets = {entry.domain: entry.version for entry in model.opset_import}
        self.constants, self.views = dict(weights), {}
        self.viewed = self.reused = 0

    def run(self, feeds):
        for name, value in feeds.items():
            self.view(name, value)[...] = value
        for step in self.arena.plan.steps:
            for buffer in self.arena.buffers:
                if buffer.upper == step.index:
                    self.memory[buffer.offset : buffer.offset + buffer.size] = 0xFF
            self.execute(self.nodes[step.node])

    def execute(self, node):
        for name, value in zip(node.output, self.compute(node)):
            target = self.view(name, value)
            under = [
                self.views[source]
                for source in node.input
                if source in self.views and np.shares_memory(self.views[source], target)
            ]
            if under and node.op_type in MOVES_NO_DATA:
                self.viewed += 1
                continue
            for source in under:
                assert node.op_type in ELEMENTWISE, f"{node.name} writes over what it reads"
                assert (source.ctypes.data, source.size) == (target.ctypes.data, target.size)
                self.reused += 1
            target[...] = value

    def view(self, name, like):
        buffer = self.home[name]
        assert buffer.offset % 64 == 0 and like.nbytes <= buffer.size
        self.views[name] = np.ndarray(like.shape, like.dtype, self.memory, buffer.offset)
        return self.views[name]

    def read(self, name):
        if name in self.home:
            return self.views[name]
        if name not in self.constants:
            maker = self.makers[name]
            assert not self.home.keys() & set(maker.input), f"{name} has no place"
            self.constants.update(zip(maker.output, self.compute(maker)))
        return self.constants[name]

    def compute(self, node):
        feeds = {name: self.read(name) for name in node.input if name}
        untyped = helper.make_empty_tensor_value_info
        graph = helper.make_graph([node], "", map(untyped, feeds), map(untyped, node.output))
        results = ReferenceEvaluator(graph, opsets=self.opsets).run(None, feeds)
        return [np.array(result) for result in results]


def runtime_outputs(model, feeds, weights):
    """The weights go in as inputs, which spares the runtime a copy of them."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    absent = {w.name: weights[w.name] for w in model.graph.initializer if w.external_data}
    inline = [weight for weight in model.graph.initializer if weight.name not in absent]
    del model.graph.initializer[:]
    model.graph.initializer.extend(inline)
    for name, weight in absent.items():
        kind = helper.np_dtype_to_tensor_dtype(weight.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, kind, weight.shape))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, feeds | absent)


def assert_runs_like_the_runtime(model, arena, feeds, weights):
    machine = Machine(model, arena, weights)
    machine.run(feeds)
    for output, expected in zip(model.graph.output, runtime_outputs(model, feeds, weights)):
        assert np.isfinite(expected).all() and expected.std() > 0.01
        np.testing.assert_allclose(machine.read(output.name), expected, rtol=1e-3, atol=1e-3)
    assert machine.viewed and machine.reused
    assert arena.arena_bytes < sum(buffer.size for buffer in arena.buffers)


def small_model(text, shapes):
    rng, model = np.random.default_rng(0), model_of(text)
    for name, shape in shapes.items():
        weight = rng.normal(0, 0.3, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    for node in model.graph.node:
        node.name = f"make_{node.output[0]}"
    shape = [d.dim_value or 3 for d in model.graph.input[0].type.tensor_type.shape.dim]
    weights = {weight.name: numpy_helper.to_array(weight) for weight in model.graph.initializer}
    return model, {"x": rng.normal(size=shape).astype(np.float32)}, weights


@pytest.mark.parametrize("order", ["file", "dfs", "bfs", "best"])
@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        (RESIDUAL_NETWORK, {"w0": (4, 3, 3, 3), "w1": (4, 4, 3, 3), "w2": (5, 128)}),
        (VIEWS_THAT_OUTLIVE, {}),
    ],
    ids=["residual network", "views that outlive"],
)
def test_small_models_run_in_their_arenas(text, shapes, order):
    model, feeds, weights = small_model(text, shapes)
    arena = lr.pack(model, {"batch": 3}, target="static", order=order)
    assert_runs_like_the_runtime(model, arena, feeds, weights)


def test_the_machine_notices_a_wrong_offset():
    model, feeds, weights = small_model(VIEWS_THAT_OUTLIVE, {})
    arena = lr.pack(model, {"batch": 3})
    home = {name: buffer for buffer in arena.buffers for name in buffer.tensors}
    object.__setattr__(home["b"], "offset", home["a"].offset)
    with pytest.raises(AssertionError):
        assert_runs_like_the_runtime(model, arena, feeds, weights)


def test_the_example_encoder_runs_in_its_arena():
    model, rng = onnx.load(ENCODER, load_external_data=False), np.random.default_rng(0)
    # The weights are windows on one pool, each from its own start, which keeps the test small.
    largest = max(math.prod(weight.dims) for weight in model.graph.initializer)
    pool = rng.random(largest + len(model.graph.initializer), np.float32) / 5 - 0.1
    weights = {}
    for start, weight in enumerate(model.graph.initializer):
        if not weight.external_data:
            weights[weight.name] = numpy_helper.to_array(weight)
            continue
        values = pool[start : start + math.prod(weight.dims)].reshape(weight.dims)
        if weight.data_type != onnx.TensorProto.FLOAT:  # Tables of positions and of token types.
            values = np.zeros(weight.dims, helper.tensor_dtype_to_np_dtype(weight.data_type))
        weights[weight.name] = values + 1 if "LayerNorm.weight" in weight.name else values
    feeds = {
        "input_ids": rng.integers(0, 1000, (2, 5)),
        "attention_mask": np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
        "token_type_ids": rng.integers(0, 2, (2, 5)),
    }
    arena = lr.pack(ENCODER, {"batch": 2, "seq": 5})
    assert_runs_like_the_runtime(model, arena, feeds, weights)
