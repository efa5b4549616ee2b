"""A small model for every kernel of TFLite Micro. Each case adds its operators to a `Net`."""

import numpy as np

from liverange.frontends.tflite.model import DTYPES, RESOURCE
from liverange.frontends.tflite.windows import SAME, VALID
from liverange.ir import dtypes

from support.tflite_nets import BIAS, Net

IMAGE = (1, 6, 4, 8)
CASES = {}


def case(*names):
    def register(build):
        CASES.update(
            {name: lambda net, name=name: build(net, name.split(":")[0]) for name in names}
        )
        return build

    return register


def simple(name, shape, *constants, table="", dtype=None, **options):
    """An operator with one image and some int32 constants as its inputs."""

    def build(net, _):
        x = net.input(IMAGE)
        y = net.tensor(shape, dtype) if dtype else net.like(x, shape)
        net.add(name, [x, *map(net.constant, constants)], y, table, **options)

    case(name)(build)


@case(
    *[
        "ABS",
        "CEIL",
        "COS",
        "ELU",
        "EXP",
        "FLOOR",
        "HARD_SWISH",
        "LEAKY_RELU",
        "LOG",
        "LOGICAL_NOT",
        "LOGISTIC",
        "NEG",
    ]
)
@case(
    *["RELU", "RELU6", "ROUND", "RSQRT", "SIN", "SOFTMAX", "SQRT", "SQUARE", "TANH", "ZEROS_LIKE"]
)
def _(net, name):
    net.unary(name, net.input(IMAGE))


@case("ADD", "SUB", "MUL", "DIV")
def _(net, name):
    net.binary(name, net.input(IMAGE), net.input(IMAGE))


@case(
    *[
        "FLOOR_DIV",
        "FLOOR_MOD",
        "MAXIMUM",
        "MINIMUM",
        "SQUARED_DIFFERENCE",
        "LOGICAL_AND",
        "LOGICAL_OR",
    ]
)
def _(net, name):
    net.add(name, [net.input(IMAGE), net.input(IMAGE)], net.tensor(IMAGE))


@case("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")
def _(net, name):
    net.add(name, [net.input(IMAGE), net.input(IMAGE)], net.tensor(IMAGE, "bool"))


@case("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL")
def _(net, name):
    net.reduce(net.input(IMAGE), [1, 2], name)


@case("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def _(net, name):
    net.pool(net.input(IMAGE), name)


@case("ARG_MAX", "ARG_MIN")
def _(net, name):
    inputs, table = [net.input(IMAGE), net.constant([3])], f"Arg{name[4:].title()}Options"
    net.add(name, inputs, net.tensor(IMAGE[:3], "int32"), table, output_type=2)


for _name, _weights in (("", None), (":int4", "int4"), (":int8", "int8")):
    CASES[f"CONV_2D{_name}"] = lambda n, w=_weights: n.conv(n.input(IMAGE), 5, weights=w)
    CASES[f"DEPTHWISE_CONV_2D{_name}"] = lambda n, w=_weights: n.depthwise(
        n.input(IMAGE), weights=w
    )
    CASES[f"FULLY_CONNECTED{_name}"] = lambda n, w=_weights: n.dense(n.input((2, 9)), 7, weights=w)
CASES["FULLY_CONNECTED:channels"] = lambda net: net.dense(net.input((2, 9)), 7, axis=0)
CASES["FULLY_CONNECTED:image"] = lambda net: net.dense(net.input(IMAGE), 7)
CASES["CONV_2D:wide"] = lambda net: net.conv(net.input((1, 1, 1, 2)), 300, 1)
CASES["CONV_2D:row"] = lambda net: net.conv(net.input((1, 1, 20, 4)), 6, (1, 4))
CASES["DEPTHWISE_CONV_2D:spread"] = lambda net: net.depthwise(net.input((1, 9, 9, 1)), 4, times=8)
CASES["RESHAPE"] = lambda net: net.reshape(net.input(IMAGE), (24, 8))
CASES["PAD"] = lambda net: net.pad(net.input(IMAGE), [[0, 0], [1, 2], [1, 0], [0, 0]])
CASES["SLICE"] = lambda net: net.slice(net.input(IMAGE), [0, 1, 0, 0], [1, 3, 4, 8])
CASES["CONCATENATION"] = lambda net: net.concat([net.input(IMAGE), net.input(IMAGE)], 3)
CASES["CONCATENATION:eleven"] = lambda net: net.concat(11 * [net.input(IMAGE)], 3)

_EDGES = [[0, 0], [1, 1], [1, 1], [0, 0]]
_NO_CROPS = [[0, 0], [0, 0]]
simple("BROADCAST_TO", (2, 6, 4, 8), [2, 6, 4, 8])
simple("CAST", IMAGE, table="CastOptions", dtype="float32")
simple("CUMSUM", IMAGE, 1, table="CumsumOptions")
simple("DEPTH_TO_SPACE", (1, 12, 8, 2), table="DepthToSpaceOptions", block_size=2)
simple("DEQUANTIZE", IMAGE, dtype="float32")
simple("EXPAND_DIMS", (1, *IMAGE), [0])
simple("GATHER", (1, 2, 4, 8), [1, 3], table="GatherOptions", axis=1)
simple("GATHER_ND", (1, 4, 8), [[0, 2]])
simple("GELU", IMAGE)
simple("L2_NORMALIZATION", IMAGE, table="L2NormOptions")
simple("MIRROR_PAD", (1, 8, 6, 8), _EDGES, table="MirrorPadOptions")
simple("QUANTIZE", IMAGE, dtype="int8")
simple("RESIZE_BILINEAR", (1, 12, 8, 8), [12, 8], table="ResizeBilinearOptions")
simple("RESIZE_NEAREST_NEIGHBOR", (1, 12, 8, 8), [12, 8], table="ResizeNearestNeighborOptions")
simple("REVERSE_V2", IMAGE, [1])
simple("SHAPE", (4,), table="ShapeOptions", dtype="int32")
simple("SPACE_TO_BATCH_ND", (4, 3, 2, 8), [2, 2], _NO_CROPS)
simple("SPACE_TO_DEPTH", (1, 3, 2, 32), table="SpaceToDepthOptions", block_size=2)
simple("SQUEEZE", IMAGE[1:], table="SqueezeOptions", squeeze_dims=(0,))
simple("STRIDED_SLICE", (1, 3, 4, 8), [0] * 4, IMAGE, [1, 2, 1, 1], table="StridedSliceOptions")
simple("TILE", (2, 6, 4, 8), [2, 1, 1, 1])
simple("TRANSPOSE", (1, 8, 6, 4), [0, 3, 1, 2])


@case("ADD_N")
def _(net, name):
    net.add(name, [net.input(IMAGE) for _ in range(5)], net.tensor(IMAGE))


@case("BATCH_MATMUL")
def _(net, name):
    a, b = net.input((2, 5, 3)), net.input((2, 3, 7))
    y = net.add(name, [a, b], net.tensor((2, 5, 7)), "BatchMatMulOptions")
    options = {"adj_x": True, "adj_y": True}
    net.add(name, [y, net.input((2, 4, 5))], net.tensor((2, 7, 4)), "BatchMatMulOptions", **options)


@case("BATCH_TO_SPACE_ND")
def _(net, name):
    inputs = [net.input((4, 3, 2, 8)), net.constant([2, 2]), net.constant(_NO_CROPS)]
    net.add(name, inputs, net.tensor(IMAGE))


@case("BROADCAST_ARGS")
def _(net, name):
    shapes = [net.constant(shape, net.dtype) for shape in ([1, 4], [3, 1])]
    net.add(name, shapes, net.tensor((2,)))


@case("DYNAMIC_UPDATE_SLICE")
def _(net, name):
    inputs = [net.input(IMAGE), net.input((1, 2, 4, 8)), net.constant([0, 1, 0, 0])]
    net.add(name, inputs, net.tensor(IMAGE))


@case("EMBEDDING_LOOKUP")
def _(net, name):
    net.add(name, [net.constant([1, 0, 4]), net.input((5, 8))], net.tensor((3, 8)))


@case("FILL")
def _(net, name):
    net.add(name, [net.constant(IMAGE), net.constant(1, net.dtype)], net.tensor(IMAGE))


@case("LOG_SOFTMAX")
def _(net, name):
    net.add(name, [net.input((2, 9))], net.tensor((2, 9), scale=1 / 16, zero=127))


@case("PACK")
def _(net, name):
    inputs = [net.input((3, 5)), net.input((3, 5))]
    net.add(name, inputs, net.tensor((2, 3, 5)), "PackOptions", values_count=2)


@case("UNPACK")
def _(net, name):
    outputs = [net.tensor((3, 5)), net.tensor((3, 5))]
    net.add(name, [net.input((2, 3, 5))], outputs, "UnpackOptions", num=2)


@case("PADV2")
def _(net, name):
    inputs = [net.input(IMAGE), net.constant(_EDGES), net.constant([1], net.dtype)]
    net.add(name, inputs, net.tensor((1, 8, 6, 8)))


@case("PRELU")
def _(net, name):
    net.add(name, [net.input(IMAGE), net.weights((1, 1, 8))], net.tensor(IMAGE))


@case("SELECT_V2")
def _(net, name):
    inputs = [net.input(IMAGE, "bool"), net.input(IMAGE), net.input(IMAGE)]
    net.add(name, inputs, net.tensor(IMAGE))


@case("SPLIT", "SPLIT_V")
def _(net, name):
    x, axis, halves = net.input(IMAGE), net.constant(1), [net.tensor((1, 3, 4, 8)) for _ in "ab"]
    inputs = [axis, x] if name == "SPLIT" else [x, net.constant([3, 3]), axis]
    net.add(name, inputs, halves, f"{name.title().replace('_', '')}Options", num_splits=2)


def transpose_conv(net, channels, stride, padding):
    x, w = net.input((1, 4, 3, channels)), net.weights((5, 3, 3, channels), axis=0)
    shape = (1, *(n * stride if padding == SAME else (n - 1) * stride + 3 for n in (4, 3)), 5)
    inputs = [net.constant(shape), w, x, net.bias(x, w, 5)]
    options = {"stride_h": stride, "stride_w": stride, "padding": padding}
    net.add("TRANSPOSE_CONV", inputs, net.tensor(shape), "TransposeConvOptions", **options)


CASES["TRANSPOSE_CONV"] = lambda net: transpose_conv(net, 4, 3, VALID)
CASES["TRANSPOSE_CONV:deep"] = lambda net: transpose_conv(net, 20, 2, SAME)


@case("SVDF")
def _(net, name):
    x, is_float = net.input((2, 9)), net.dtype == "float32"
    wide = "float32" if is_float else "int16"
    state, time = net.tensor((2, 12 * 5), wide, is_variable=True), net.weights((12, 5), wide)
    bias = net.bias(state, time, 6)
    if not is_float:
        bias = net.constant(range(6), scale=bias.quantization.scales)
    inputs = [x, net.weights((12, 9)), time, bias, state]
    net.add(name, inputs, net.tensor((2, 6)), "SVDFOptions", rank=2, fused_activation_function=1)


@case("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _(net, name):
    x, units = net.input((2, 3, 5)), 11
    weights = [net.weights((units, size)) for size in 4 * [5] + 4 * [units]]
    biases = [net.bias(x, w, units) for w in weights[:4]]
    hidden = net.tensor((2, units), is_variable=True)
    cell = net.tensor((2, units), "int16" if net.dtype in BIAS else None, 2**-11, is_variable=True)
    inputs = [x, *weights, *3 * [None], *biases, None, None, hidden, cell, *4 * [None]]
    table = "UnidirectionalSequenceLSTMOptions"
    net.add(name, inputs, net.tensor((2, 3, units)), table, fused_activation_function=4)


def _body(dtype, width):
    """A subgraph from an image to an image, through a wider one."""
    net = Net(dtype, width)
    return net.subgraph(net.conv(net.conv(net.input(IMAGE), width, 1), IMAGE[3]))


@case("IF")
def _(net, name):
    """The second IF calls the same subgraphs as the first."""
    x = net.input(IMAGE)
    then, otherwise = (net.call(_body(net.dtype, width)) for width in (12, 20))
    for truth in (True, False):
        options = {"then_subgraph_index": then, "else_subgraph_index": otherwise}
        y = net.add(name, [net.constant([truth], "bool"), x], net.like(x), "IfOptions", **options)
        x = net.binary("ADD", x, net.unary("RELU", y))


@case("WHILE")
def _(net, name):
    cond, body = Net(net.dtype), Net(net.dtype)
    count, _ = cond.input((1,), "int32"), cond.input(IMAGE)
    cond.add("LESS", [count, cond.constant([3])], cond.tensor((1,), "bool"))
    count, x = body.input((1,), "int32"), body.input(IMAGE)
    count = body.add("ADD", [count, body.constant([1])], body.like(count), "AddOptions")
    options = {
        "cond_subgraph_index": net.call(cond.subgraph(cond.tensors[-1])),
        "body_subgraph_index": net.call(body.subgraph(count, body.conv(body.conv(x, 20), 8))),
    }
    inputs = [net.constant([0]), net.unary("RELU", net.input(IMAGE))]
    results = [net.like(tensor) for tensor in inputs]
    net.add(name, inputs, results, "WhileOptions", **options)
    net.unary("RELU", results[1])


def _handle(net, name):
    handle = net.tensor((), RESOURCE)
    return net.add("VAR_HANDLE", [], handle, "VarHandleOptions", container="", shared_name=name)


@case("VAR_HANDLE", "CALL_ONCE", "READ_VARIABLE", "ASSIGN_VARIABLE")
def _(net, name):
    """A streaming model: each layer keeps the last rows of its input in a resource variable."""
    start, x = Net(net.dtype), net.input((1, 1, 4, 8))
    for layer in "ab":
        zeros = start.constant(np.zeros((1, 2, 4, 8)), net.dtype)
        start.add("ASSIGN_VARIABLE", [_handle(start, layer), zeros], [])
    net.add("CALL_ONCE", [], [], "CallOnceOptions", init_subgraph_index=net.call(start.subgraph()))
    for layer in "ab":
        handle = _handle(net, layer)
        rows = net.concat([net.add("READ_VARIABLE", [handle], net.like(x, (1, 2, 4, 8))), x], 1)
        net.add("ASSIGN_VARIABLE", [handle, net.slice(rows, [0, 1, 0, 0], [1, 2, 4, 8])], [])
        x = net.conv(rows, 8, (3, 1), padding=VALID)


@case("CIRCULAR_BUFFER")
def _(net, name):
    net.custom(name, [net.input((1, 1, 1, 8))], net.tensor((1, 5, 1, 8)), cycles_max=1)


@case("TFLite_Detection_PostProcess")
def _(net, name):
    inputs = [net.input((1, 9, 4)), net.input((1, 9, 3)), net.constant(np.ones((9, 4)), "float32")]
    outputs = [net.tensor(shape, "float32") for shape in [(1, 3, 4), (1, 3), (1, 3), (1,)]]
    options = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2}
    options |= dict.fromkeys(["x_scale", "y_scale", "h_scale", "w_scale"], 100.0)
    net.custom(name, inputs, outputs, nms_score_threshold=0.1, nms_iou_threshold=0.5, **options)


def signal(name, shape, outputs, constants=(), has_type=False, **options):
    """Outputs are shapes with a dtype, or None for the input's. Constants are values with one."""

    def build(net, _):
        inputs = [net.input(shape), *(net.constant(*constant) for constant in constants)]
        kind = {"T": DTYPES.index(dtypes.dtype(net.dtype))} if has_type else {}
        net.custom(name, inputs, [net.tensor(*output) for output in outputs], **kind, **options)

    case(name)(build)


_BANK = [(values, "int16") for values in ([1] * 16, [1] * 16, [0, 2, 4], [0, 2, 4], [2, 2, 2])]
_NOISE = {"alternate_one_minus_smoothing": 1, "alternate_smoothing": 1, "clamping": False}
_NOISE |= {"min_signal_remaining": 1, "num_channels": 9, "one_minus_smoothing": 1, "smoothing": 1}
_NOISE |= {"smoothing_bits": 1, "spectral_subtraction_bits": 14}
_STACK = {"stacker_left_context": 2, "stacker_right_context": 1, "stacker_step": 1}
_FRAMES = {"frame_size": 25, "frame_step": 10, "prefill": True}
_LOG = {"input_correction_bits": 1, "output_scale": 2}
_GAIN = [([5] * 9, "uint32"), ([1] * 128, "int16")]
signal("SignalDelay", (3, 20), [((3, 20), None)], delay_length=7)
signal("SignalEnergy", (20,), [((10,), "uint32")], end_index=10, start_index=0)
signal("SignalFftAutoScale", (20,), [((20,), None), ((), "int32")])
signal("SignalFilterBank", (16,), [((2,), "uint64")], _BANK, num_channels=2)
signal("SignalFilterBankLog", (9,), [((9,), "int16")], **_LOG)
signal("SignalFilterBankSpectralSubtraction", (9,), [((9,), None), ((9,), None)], **_NOISE)
signal("SignalFilterBankSquareRoot", (9,), [((9,), "uint32")], [(1, "int32")])
signal("SignalFramer", (3, 10), [((3, 1, 25), None), ((), "bool")], **_FRAMES)
signal("SignalIrfft", (66,), [((64,), None)], has_type=True, fft_length=64)
signal("SignalOverlapAdd", (3, 2, 21), [((3, 20), None)], has_type=True, frame_step=10)
signal("SignalPCAN", (9,), [((9,), None)], _GAIN, snr_shift=6)
signal("SignalRfft", (60,), [((66,), None)], has_type=True, fft_length=64)
signal("SignalStacker", (9,), [((36,), None), ((), "bool")], num_channels=9, **_STACK)
signal("SignalWindow", (2, 20), [((2, 20), None)], [([9] * 20, "int16")], shift=2)


def single(name, dtype):
    net = Net(dtype)
    CASES[name](net)
    return net.model()
