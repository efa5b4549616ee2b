"""What the kernels request in a build with CMSIS-NN.

The rules follow kernels/cmsis_nn in TFLite Micro, compiled for speed as is its default, and the
`*_get_buffer_size` functions of CMSIS-NN. Where GCC and Arm Compiler differ, they take the larger.
"""

from dataclasses import dataclass, replace

from liverange.frontends.tflite.model import Operator
from liverange.frontends.tflite.windows import window
from liverange.runtimes.tflite_micro import reference
from liverange.runtimes.tflite_micro.builds import Build, aligned
from liverange.runtimes.tflite_micro.requests import (
    INT,
    Requests,
    Rule,
    is_quantized,
    multipliers,
    operand,
)

_MVE_CHANNEL_BLOCK = 124  # CH_IN_BLOCK_MVE.
_REVERSE_CONV_CHANNELS = 16  # REVERSE_TCOL_EFFICIENT_THRESHOLD.


@dataclass(frozen=True)
class _Conv:
    """The sizes by which CMSIS-NN picks a routine. Pairs are of the height and the width."""

    input: tuple[int, ...]
    output: tuple[int, ...]
    kernel: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    padding: tuple[int, int]
    is_grouped: bool = False

    @staticmethod
    def of(op: Operator) -> "_Conv":
        rows, columns = window(op, 1), window(op, 2)
        return _Conv(
            operand(op, 0).shape,
            op.outputs[0].shape,
            (rows.kernel, columns.kernel),
            (rows.stride, columns.stride),
            (rows.dilation, columns.dilation),
            (rows.before, columns.before),
        )

    @property
    def channels(self) -> int:
        return self.input[3]

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]


def conv(op: Operator, build: Build) -> Requests:
    x, weights = operand(op, 0), operand(op, 1)
    opened = reference.opened_by_convolution(op)
    if not is_quantized(x):
        return Requests(opened=opened)
    sizes = replace(_Conv.of(op), is_grouped=x.shape[3] != weights.shape[3])
    column = sizes.channels * sizes.taps
    if x.dtype.bits == 8:
        scratch = _conv_s8(sizes, build)
    else:
        scratch = 8 * aligned(column, 8) if build.cmsis_nn == "mve" else 4 * column
    return Requests(multipliers(weights.shape[0]), _if_any(scratch), opened=opened)


def _conv_s8(conv: _Conv, build: Build) -> int:
    is_pointwise = conv.kernel == conv.dilation == (1, 1) and conv.padding == (0, 0)
    if is_pointwise and not conv.is_grouped:
        return _pointwise(conv.channels, build) if conv.stride == (1, 1) else 0
    is_one_row = conv.input[1] == conv.kernel[0] == conv.dilation[1] == 1 and not conv.is_grouped
    if build.cmsis_nn == "mve" and is_one_row and conv.stride[1] * conv.channels % 4 == 0:
        return _one_row_mve(conv, build)
    return _im2col(conv.channels * conv.taps, build)


def _pointwise(channels: int, build: Build) -> int:
    """Only Arm Compiler's routine for the DSP extension has a buffer."""
    return 4 * channels if build.cmsis_nn == "dsp" else 0


def _im2col(column: int, build: Build) -> int:
    """Four columns of bytes with MVE, and otherwise two of 16-bit values."""
    return 4 * aligned(column, 16 if build.cmsis_nn == "mve" else 4)


def _one_row_mve(conv: _Conv, build: Build) -> int:
    """Only the ends of the row, where windows reach into the padding, are copied."""
    kernel, stride, before, outputs = (
        conv.kernel[1],
        conv.stride[1],
        conv.padding[1],
        conv.output[2],
    )
    excess = (outputs - 1) * stride + kernel - conv.input[2]
    odd = excess % 2 if excess >= 0 else -(excess % 2)  # C's remainder has the dividend's sign.
    right = max(1, (before + odd + stride - 1) // stride) if before + odd else 0
    left = max(1, (before + stride - 1) // stride) if before else 0
    if left + right > outputs:
        return _im2col(conv.channels * conv.taps, build)
    return conv.channels * max(kernel + before, kernel - 1 + (right if odd else before))


def depthwise_conv(op: Operator, build: Build) -> Requests:
    x, weights = operand(op, 0), operand(op, 1)
    persistent = multipliers(weights.shape[3]) if is_quantized(x) else []
    scratch = _depthwise_s8(op, build) if x.dtype.name == "int8" else 0
    return Requests(persistent, _if_any(scratch), opened=reference.opened_by_convolution(op))


def _depthwise_s8(op: Operator, build: Build) -> int:
    conv, weights = _Conv.of(op), operand(op, 1)
    is_int4, is_mve = weights.dtype.bits == 4, build.cmsis_nn == "mve"
    if is_mve and not is_int4 and conv.channels == 1 and conv.output[3] > 1:
        return _conv_s8(conv, build) + weights.size  # It runs as a convolution, on a transpose.
    if conv.channels != conv.output[3] or conv.input[0] != 1 or conv.dilation != (1, 1):
        return 0
    if is_mve:
        return 4 * _MVE_CHANNEL_BLOCK * conv.taps
    has_3x3_routine = conv.kernel == (3, 3) and max(conv.padding) <= 1
    if not is_int4 and (has_3x3_routine or build.cmsis_nn == "plain"):
        return 0
    return 2 * conv.channels * conv.taps


def fully_connected(op: Operator, build: Build) -> Requests:
    x, weights, y = operand(op, 0), operand(op, 1), op.outputs[0]
    constants, depth, units = reference.per_channel_constants(op), weights.shape[-1], y.shape[-1]
    if x.dtype.name != "int8" or weights.dtype.name != "int8":
        return Requests(constants)
    if len(y.shape) > 2 and depth % 4 == 0:  # It runs as a pointwise convolution.
        spread = [] if constants else [2 * INT * units]
        return Requests(constants, spread + _if_any(_pointwise(depth, build)))
    sums = _kernel_sums(units, build)
    if all(tensor.is_constant for tensor in op.reads[1:]):
        return Requests(constants + sums)
    return Requests(constants, sums)


def transpose_conv(op: Operator, build: Build) -> Requests:
    portable = reference.transpose_conv(op, build)
    weights, x, y = operand(op, 1), operand(op, 2), op.outputs[0]
    if x.dtype.name != "int8":
        return portable
    (_, rows, columns, _), channels = weights.shape, x.shape[3]
    down, across = op.options["stride_h"], op.options["stride_w"]
    if max(down, across) <= 2 and channels > _REVERSE_CONV_CHANNELS:
        scratch = [_im2col(channels * rows * columns, build), weights.size]
    else:
        width = (x.shape[2] - 1) * across + max(columns, down)
        scratch = [INT * width * y.shape[3] * max(rows, down), 0]
    return replace(portable, scratch=scratch)


def average_pool(op: Operator, build: Build) -> Requests:
    x = operand(op, 0)
    has_sums = is_quantized(x) and build.cmsis_nn == "dsp"
    return Requests(scratch=[INT * x.shape[3]] if has_sums else [], opened=2 * [x, op.outputs[0]])


def batch_matmul(op: Operator, build: Build) -> Requests:
    is_int8 = operand(op, 0).dtype.name == "int8"
    sums = _kernel_sums(op.outputs[0].shape[-1], build) if is_int8 else []
    return replace(reference.batch_matmul(op, build), scratch=sums)


def svdf(op: Operator, build: Build) -> Requests:
    sums = _kernel_sums(operand(op, 1).shape[0], build) if is_quantized(operand(op, 0)) else []
    return replace(reference.svdf(op, build), persistent=sums)


def lstm(op: Operator, build: Build) -> Requests:
    x, units = operand(op, 0), operand(op, 18).shape[1]
    if not is_quantized(x):
        return reference.lstm(op, build)
    sums = units * (INT if x.dtype.bits == 8 else 8)
    return Requests(8 * [sums], 3 * [reference.lstm_gate_bytes(op)])


def _kernel_sums(rows: int, build: Build) -> list[int]:
    """With MVE, the sum of each row of weights is worked out ahead."""
    return [INT * rows] if build.cmsis_nn == "mve" else []


def _if_any(size: int) -> list[int]:
    return [size] if size > 0 else []


# The kernels that request otherwise than the portable ones: each one's record, and its rule.
KERNELS: dict[str, tuple[str, Rule]] = {
    "ADD": ("cmsis_nn/add::OpData", reference.nothing),
    "AVERAGE_POOL_2D": ("cmsis_nn/pooling::OpData", average_pool),
    "BATCH_MATMUL": ("cmsis_nn/batch_matmul::OpData", batch_matmul),
    "CONV_2D": ("cmsis_nn/conv::OpData", conv),
    "DEPTHWISE_CONV_2D": ("cmsis_nn/depthwise_conv::OpData", depthwise_conv),
    "FULLY_CONNECTED": ("cmsis_nn/fully_connected::OpData", fully_connected),
    "MAX_POOL_2D": ("cmsis_nn/pooling::OpData", reference.nothing),
    "SOFTMAX": ("CMSISNNSoftmaxParams", reference.softmax),
    "SVDF": ("CmsisNnOpDataSvdf", svdf),
    "TRANSPOSE_CONV": ("cmsis_nn/transpose_conv::OpData", transpose_conv),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": ("cmsis_nn/unidirectional_sequence_lstm::OpData", lstm),
}
