"""What the kernels of the signal library request, after their sources in signal/micro/kernels."""

from liverange.frontends.tflite.model import DTYPES, Operator
from liverange.runtimes.tflite_micro.builds import Build, aligned
from liverange.runtimes.tflite_micro.reference import custom_option
from liverange.runtimes.tflite_micro.requests import INT, Requests, operand

_FFT_FACTORS = 64  # kiss_fft_state has room for 32 pairs, after its length and its direction.


def rfft(op: Operator, build: Build) -> Requests:
    length, width = _transform(op)
    return Requests(initial=[_fft_state(length, width, build)], scratch=[length * width])


def irfft(op: Operator, build: Build) -> Requests:
    length, width = _transform(op)
    is_float = DTYPES[custom_option(op, "T")].kind == "float"
    header = 2 * build.pointer if is_float else 0  # IrfftFloatState.
    return Requests(initial=[header + _fft_state(length, width, build)])


def _transform(op: Operator) -> tuple[int, int]:
    """The length of the transform, and the bytes of one real value."""
    return custom_option(op, "fft_length"), DTYPES[custom_option(op, "T")].bits // 8


def _fft_state(length: int, width: int, build: Build) -> int:
    """That of KISS FFT: a complex transform of half the length, a work area, and twiddles."""
    half = length // 2
    return 3 * build.pointer + INT * (2 + _FFT_FACTORS) + 2 * width * (half + half * 3 // 2)


def filter_bank(op: Operator, build: Build) -> Requests:
    return Requests(initial=[8 * (custom_option(op, "num_channels") + 1)])


def spectral_subtraction(op: Operator, build: Build) -> Requests:
    return Requests(initial=[INT * custom_option(op, "num_channels")])


def stacker(op: Operator, build: Build) -> Requests:
    context = custom_option(op, "stacker_left_context") + custom_option(op, "stacker_right_context")
    capacity = custom_option(op, "num_channels") * (context + 1)
    return Requests(initial=[_circular_buffer(capacity, build)])


def delay(op: Operator, build: Build) -> Requests:
    frame = operand(op, 0).shape[-1]
    return _buffer_for_each_row(op, frame + custom_option(op, "delay_length"), build)


def framer(op: Operator, build: Build) -> Requests:
    capacity = aligned(custom_option(op, "frame_size"), custom_option(op, "frame_step"))
    return _buffer_for_each_row(op, capacity, build)


def overlap_add(op: Operator, build: Build) -> Requests:
    x = operand(op, 0)
    rows, frame_bytes = x.size // (x.shape[-1] * x.shape[-2]), x.shape[-1] * x.dtype.bits // 8
    return Requests([rows * build.pointer, rows * aligned(frame_bytes)])


def _buffer_for_each_row(op: Operator, capacity: int, build: Build) -> Requests:
    x = operand(op, 0)
    rows = x.size // x.shape[-1]
    buffers = rows * aligned(_circular_buffer(capacity, build))
    return Requests([rows * build.pointer, rows * build.pointer, buffers])


def _circular_buffer(capacity: int, build: Build) -> int:
    """It holds every 16-bit sample twice, so that any window is contiguous."""
    return build.sizeof("CircularBuffer") + 4 * capacity
