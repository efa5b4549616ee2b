"""Random ONNX models with dynamic sizes, of the operators that `shrink` has rules for."""

import random

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class Maker:
    def __init__(self, seed, opset=17):
        self.rng, self.values, self.opset = random.Random(seed), np.random.default_rng(seed), opset
        self.graph = onnx.GraphProto(name="random")

    def input(self, name, shape, dtype=onnx.TensorProto.FLOAT):
        self.graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def constant(self, values, dtype=np.int64):
        name = f"w{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def weight(self, *shape):
        return self.constant(self.values.normal(size=shape) / np.sqrt(shape[-1] * 2), np.float32)

    def op(self, kind, *inputs, count=1, **attributes):
        name = f"{kind}_{len(self.graph.node)}"
        outputs = [f"{name}.{index}" for index in range(count)]
        self.graph.node.append(helper.make_node(kind, inputs, outputs, name, **attributes))
        return outputs if count > 1 else outputs[0]

    def with_axes(self, kind, x, axes, **attributes):
        if self.opset < 13:
            return self.op(kind, x, axes=axes, **attributes)
        return self.op(kind, x, self.constant(axes), **attributes)

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), self.constant([axis]))

    def shape(self, *sizes):
        parts = [self.constant([size]) if isinstance(size, int) else size for size in sizes]
        return self.op("Concat", *parts, axis=0)

    def model(self, outputs):
        for name, rank in outputs.items():
            self.graph.output.append(helper.make_tensor_value_info(name, 1, [None] * rank))
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(self.graph, ir_version=8, opset_imports=opsets)


def _window(m, rank, strides=(1, 1, 2, 3)):
    kernel = [m.rng.choice([1, 2, 3, 3, 5]) for _ in range(rank)]
    found = {"kernel_shape": kernel, "strides": [min(m.rng.choice(strides), k + 1) for k in kernel]}
    if m.rng.random() < 0.25:
        return found | {"auto_pad": m.rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    return found | {"pads": [m.rng.randrange(k) for k in kernel * 2]}


def _convolution(m, x, rank):
    window = _window(m, rank)
    if "pads" in window:
        window["dilations"] = [m.rng.choice([1, 1, 2]) for _ in range(rank)]
    return m.op("Relu", m.op("Conv", x, m.weight(8, 8, *window["kernel_shape"]), **window))


def _same(m, x, rank):
    return m.op("Conv", x, m.weight(8, 8, *[3] * rank), m.weight(8), pads=[1] * 2 * rank)


def _pool(m, x, rank):
    window = _window(m, rank)
    if "pads" in window:
        window["ceil_mode"] = m.rng.randrange(2)
    if m.rng.random() < 0.5:
        return m.op("MaxPool", x, **window)
    return m.op("AveragePool", x, count_include_pad=m.rng.randrange(2), **window)


def _transposed(m, x, rank):
    stride, kernel = m.rng.choice([(1, 3), (2, 2), (2, 3), (2, 4), (3, 5)])
    pads = [m.rng.randrange(kernel) for _ in range(2 * rank)]
    extra = [m.rng.randrange(stride)] * rank
    weight = m.weight(8, 8, *[kernel] * rank)
    return m.op(
        "ConvTranspose", x, weight, strides=[stride] * rank, pads=pads, output_padding=extra
    )


def _resize(m, x, rank):
    grids = ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
    settings = {
        "mode": m.rng.choice(["nearest", "linear", "cubic"] if rank == 2 else ["nearest"]),
        "coordinate_transformation_mode": m.rng.choice(grids),
        "nearest_mode": m.rng.choice(["floor", "ceil", "round_prefer_floor"]),
    }
    factors, nothing = [1, 1, *[m.rng.choice([2, 2, 3])] * rank], m.constant([], np.float32)
    if m.rng.random() < 0.5:
        return m.op("Resize", x, nothing, m.constant(factors, np.float32), **settings)
    sizes = m.op("Mul", m.op("Shape", x), m.constant(factors))
    return m.op("Resize", x, nothing, nothing if m.opset < 13 else "", sizes, **settings)


def _pad(m, x, rank):
    ends = [size for _ in "ab" for size in (0, 0, *(m.rng.randrange(3) for _ in range(rank)))]
    return m.op("Pad", x, m.constant(ends), mode=m.rng.choice(["constant", "reflect", "edge"]))


def _crop(m, x, rank):
    start, end = m.rng.randrange(3), m.rng.choice([-2, -1, 2**63 - 1])
    return m.op("Slice", x, *map(m.constant, ([start], [end], [m.rng.randrange(2, 2 + rank)])))


def _residual(m, x, rank):
    return m.op("Add", x, _same(m, m.op("Relu", _same(m, x, rank)), rank))


def _branches(m, x, rank):
    both = m.op("Concat", _same(m, x, rank), m.op("Tanh", x), axis=1)
    return m.op("Mul", *m.op("Split", both, count=2, axis=1))


def _squeeze_and_excite(m, x, rank):
    return m.op("Mul", x, m.op("Sigmoid", m.op("GlobalAveragePool", x)))


def _shuffle(m, x, rank):
    if rank != 2:
        return m.op("InstanceNormalization", x, m.weight(8), m.weight(8))
    return m.op("DepthToSpace", m.op("Conv", x, m.weight(32, 8, 1, 1)), blocksize=2)


_IMAGE_LAYERS = (
    *(_convolution, _convolution, _same, _pool, _transposed, _resize, _pad, _crop),
    *(_residual, _branches, _squeeze_and_excite, _shuffle),
)


def image_model(seed):
    """A model on [batch, 8, h] or [batch, 8, h, w], which may also return an inner tensor."""
    m = Maker(seed, opset=(11, 13, 17)[seed % 3])
    rank = m.rng.choice([1, 2, 2])
    made = [m.input("x", ["batch", 8, *"hw"[:rank]])]
    layers = _IMAGE_LAYERS
    for _ in range(m.rng.randint(3, 6)):
        layer = m.rng.choice(layers)
        made.append(layer(m, made[-1], rank))
        if layer in (_transposed, _resize, _shuffle) and m.rng.random() < 0.8:
            layers = [each for each in layers if each not in (_transposed, _resize, _shuffle)]
    outputs = [m.op("Conv", made[-1], m.weight(1, 8, *[1] * rank))]
    outputs += m.rng.sample(made[1:], m.rng.choice([0, 0, 1]))
    return m.model(dict.fromkeys(outputs, 2 + rank))


def _attention(m, x, mask):
    def heads(perm):
        projected = m.op("MatMul", x, m.weight(8, 8))
        sizes = [m.size(projected, 0), m.size(projected, 1)] if m.rng.random() < 0.7 else [0, 0]
        return m.op("Transpose", m.op("Reshape", projected, m.shape(*sizes, 4, -1)), perm=perm)

    scores = m.op("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
    if m.rng.random() < 0.5:  # A value that depends on the whole length.
        scores = m.op("Div", scores, m.op("Cast", m.size(scores, 2), to=1))
    weights = m.op("Softmax", m.op("Add", scores, mask), axis=m.rng.choice([3, 3, 3, 2]))
    mixed = m.op("Transpose", m.op("MatMul", weights, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return m.op("Add", x, m.op("Reshape", mixed, m.shape(m.size(mixed, 0), m.size(x, 1), 8)))


def _feed_forward(m, x, mask):
    return m.op("MatMul", m.op("Erf", m.op("MatMul", x, m.weight(8, 64))), m.weight(64, 8))


def _flat_feed_forward(m, x, mask):
    """With the batch and the tokens merged for each product, as in GPT-2."""

    def linear(x, rows, columns):
        flat = m.op("Reshape", x, m.constant([-1, rows]))
        flat = m.op("Gemm", flat, m.weight(rows, columns), m.weight(columns))
        return m.op("Reshape", flat, m.shape(m.size(x, 0), m.size(x, 1), columns))

    return linear(m.op("Tanh", linear(m.op("Neg", x), 8, 64)), 64, 8)


def _norm(m, x, mask):
    if m.opset >= 17:
        return m.op("LayerNormalization", x, m.weight(8), axis=-1)
    return m.op("Sub", x, m.op("ReduceMean", x, axes=[m.rng.choice([0, 1, 2, 2])]))


def _over_tokens(m, x, mask):
    if m.rng.random() < 0.5:
        return m.op("CumSum", x, m.constant(m.rng.randrange(3)))
    return m.op("Add", x, m.op("Expand", m.with_axes("ReduceSum", x, [1]), m.op("Shape", x)))


def _contraction(m, x, mask):
    pairs = m.op("Tanh", m.op("MatMul", x, m.op("Transpose", x, perm=[0, 2, 1])))
    if m.opset < 12:
        return m.op("MatMul", pairs, x)
    return m.op("Einsum", pairs, x, equation=m.rng.choice(["bij,bjd->bid", "bji,bjd->bid"]))


_TEXT_LAYERS = (
    *(_attention, _attention, _feed_forward, _flat_feed_forward),
    *(_norm, _over_tokens, _contraction),
)


def text_model(seed):
    """A model on [batch, h, 8] and a mask, whose batch has a name of its own and may be 1."""
    m = Maker(seed, opset=(11, 13, 17)[seed % 3])
    x = m.input("x", ["batch", "h", 8])
    mask = m.with_axes("Unsqueeze", m.input("mask", ["masks", "h"]), [1, 2])
    if m.rng.random() < 0.5:
        mask = m.op("Expand", mask, m.shape(m.size(x, 0), 1, m.size(x, 1), m.size(x, 1)))
    for _ in range(m.rng.randint(2, 4)):
        x = m.rng.choice(_TEXT_LAYERS)(m, x, mask)
    return m.model({m.op("Tanh", x): 3})


def session(model):
    """With default options, as users run it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def feed(running, dims):
    values = np.random.default_rng(0)
    return {
        given.name: values.normal(size=[dims.get(n, n) for n in given.shape]).astype(np.float32)
        for given in running.get_inputs()
    }


def expect_same(before, after, dims):
    """Of two sessions. Returns False if the original does not run at these sizes."""
    inputs = feed(before, dims)
    try:
        expected = before.run(None, inputs)
    except Exception:
        return False
    for old, new in zip(expected, after.run(None, inputs), strict=True):
        assert old.shape == new.shape, dims
        scale = np.abs(old[np.isfinite(old)]).max(initial=1e-3)
        np.testing.assert_allclose(new, old, rtol=0, atol=1e-3 * scale, err_msg=str(dims))
    return True
