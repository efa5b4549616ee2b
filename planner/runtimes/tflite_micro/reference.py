"""What the portable kernels request, after their sources in tensorflow/lite/micro/kernels."""

from flatbuffers import flexbuffers

from liverange.frontends.tflite.model import Operator, TensorDef
from liverange.runtimes.tflite_micro.builds import Build
from liverange.runtimes.tflite_micro.requests import (
    INT,
    Requests,
    int_array,
    is_quantized,
    multipliers,
    operand,
    operands,
)

_SOFTMAX_TABLE = 513 * 2  # kInt16LUTArraySize values of 16 bits.


def nothing(op: Operator, build: Build) -> Requests:
    return Requests()


def no_prepare(op: Operator, build: Build) -> Requests:
    return Requests(opened=())


def opens_twice(op: Operator, build: Build) -> Requests:
    return Requests(opened=2 * operands(op))


def opens_input_twice(op: Operator, build: Build) -> Requests:
    return Requests(opened=[operand(op, 0), *operands(op)])


def opens_inputs(op: Operator, build: Build) -> Requests:
    return Requests(opened=op.reads)


def copies_shape(op: Operator, build: Build) -> Requests:
    """The kernel works out its output's shape, in a copy that it can write to."""
    return Requests([int_array(len(op.outputs[0].shape))])


def opened_by_convolution(op: Operator) -> list[TensorDef]:
    """Those of a quantised one are opened again, with the bias, to work out the multipliers."""
    first = [op.outputs[0], operand(op, 0), operand(op, 1)]
    return first + operands(op)


def conv(op: Operator, build: Build) -> Requests:
    weights = operand(op, 1)
    channels = weights.shape[3 if op.name == "DEPTHWISE_CONV_2D" else 0]
    return Requests(multipliers(channels), _unpacked(weights), opened=opened_by_convolution(op))


def fully_connected(op: Operator, build: Build) -> Requests:
    return Requests(per_channel_constants(op), _unpacked(operand(op, 1)))


def per_channel_constants(op: Operator) -> list[int]:
    scales = operand(op, 1).quantization
    is_per_channel = is_quantized(operand(op, 0)) and scales and scales.channels > 1
    return multipliers(scales.channels) if scales and is_per_channel else []


def _unpacked(weights: TensorDef) -> list[int]:
    """Weights of 4 bits are widened to 8 for each invocation."""
    return [weights.size] if weights.dtype.name == "int4" else []


def transpose_conv(op: Operator, build: Build) -> Requests:
    weights, x, y = operand(op, 1), operand(op, 2), op.outputs[0]
    bias = op.inputs[3] if len(op.inputs) > 3 else None
    opened, scratch = [y, x, weights], []
    if is_quantized(x):
        opened += [x, weights, y, *filter(None, [bias])]
        scratch.append(y.size * (INT if x.dtype.name == "int8" else 8))
    if x.dtype.name == "int16" and bias and bias.dtype.name == "int16":
        scratch.append(8 * bias.size)
    return Requests(multipliers(weights.shape[0]), scratch, opened=opened)


def batch_matmul(op: Operator, build: Build) -> Requests:
    """A transposed copy of an operand stays in the tail for good, even that of a weight."""
    left, right = operand(op, 0), operand(op, 1)
    persistent = [build.sizeof("QuantizationOpDataBatchMatmul")] if is_quantized(left) else []
    for tensor, is_copied in (
        (left, op.options.get("adj_x")),
        (right, not op.options.get("adj_y")),
    ):
        if is_copied:
            record = build.sizeof("TfLiteEvalTensor")
            persistent += [record, int_array(len(tensor.shape)), tensor.nbytes]
    return Requests([*persistent, int_array(len(op.outputs[0].shape))])


def softmax(op: Operator, build: Build) -> Requests:
    return Requests([_SOFTMAX_TABLE, _SOFTMAX_TABLE] if operand(op, 0).dtype.bits == 16 else [])


def reduce(op: Operator, build: Build) -> Requests:
    x, axes, y = operand(op, 0), operand(op, 1), op.outputs[0]
    sums = [INT * y.size] if op.name in ("MEAN", "SUM") and is_quantized(x) else []
    opened = [x, y, axes, x, axes, *([y] if x.dtype.name == "int8" else [])]
    return Requests((), [*sums, INT * len(x.shape), INT * axes.size], opened=opened)


def mirror_pad(op: Operator, build: Build) -> Requests:
    return Requests(scratch=2 * [INT * len(operand(op, 0).shape)])


def add_n(op: Operator, build: Build) -> Requests:
    persistent = [build.sizeof("add_n::OpData")] if is_quantized(op.outputs[0]) else []
    return Requests(persistent, [build.pointer * len(op.inputs)])


def cumsum(op: Operator, build: Build) -> Requests:
    return Requests([build.sizeof("cumsum::OpData")] if is_quantized(op.outputs[0]) else [])


def log_softmax(op: Operator, build: Build) -> Requests:
    return Requests([build.sizeof("LogSoftmaxOpData")] if is_quantized(op.outputs[0]) else [])


def embedding_lookup(op: Operator, build: Build) -> Requests:
    shape = int_array(len(op.outputs[0].shape))
    return Requests([shape, build.sizeof("embedding_lookup::OpData")])


def svdf(op: Operator, build: Build) -> Requests:
    x, filters = operand(op, 0), operand(op, 1).shape[0]
    batch, units = x.shape[0], filters // op.options["rank"]
    sums = [INT * batch * units] if is_quantized(x) else []
    return Requests(scratch=[INT * batch * filters, *sums])


def lstm(op: Operator, build: Build) -> Requests:
    return Requests(scratch=4 * [lstm_gate_bytes(op)])


def lstm_gate_bytes(op: Operator) -> int:
    batch = operand(op, 0).shape[1 if op.options.get("time_major") else 0]
    hidden, cell = operand(op, 18), operand(op, 19)
    return batch * hidden.shape[1] * cell.dtype.bits // 8


def detection_postprocess(op: Operator, build: Build) -> Requests:
    boxes, scores = operand(op, 0).shape[1], operand(op, 1).shape
    most, classes = custom_option(op, "max_detections"), custom_option(op, "num_classes")
    per_box = [4, 1, 1, 1, most, most, most, max(classes, most), min(boxes, most)]
    scratch = [boxes, INT * scores[1] * scores[2], *(INT * boxes * count for count in per_box)]
    return Requests(scratch=scratch, opened=op.reads)


def custom_option(op: Operator, key: str) -> int:
    """A custom operator's options are a FlexBuffers map."""
    options = b"" if op.custom_options is None else bytes(op.custom_options)
    value = int(flexbuffers.GetRoot(options).AsMap[key].AsInt)
    if value < 0:
        raise ValueError(key)
    return value
