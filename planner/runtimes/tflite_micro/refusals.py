"""Why TFLite Micro would refuse a model, in an arena of any size, and what we cannot tell."""

from collections.abc import Callable, Iterator, Sequence

from liverange.frontends.tflite import schema
from liverange.frontends.tflite.model import MAX_CONCATENATED, Model, Operator, TensorDef
from liverange.runtimes.tflite_micro.builds import Build
from liverange.runtimes.tflite_micro.kernels import Kernel, find_kernel
from liverange.runtimes.tflite_micro.requests import MALFORMED, is_quantized, operand
from liverange.support.notes import Note

_MAX_TENSOR_BYTES = 2**31 - 1  # The planner counts in `int`.
_SIZELESS = ("string", "variant", "unknown", "int2", "uint4", "float8e4m3fn", "float8e5m2")
_CONVERT = "Convert the model with full integer quantisation, or with none."
_WEIGHTS = {"float32": ("float32",), "int8": ("int8", "int4"), "int16": ("int8",)}
_RESULTS = {
    "ARG_MAX": "int32",
    "ARG_MIN": "int32",
    "CAST": "float32 int8 int16 int32 uint32",
    "DEQUANTIZE": "float32",
    "SHAPE": "int32",
}
_QUANTIZED_TO = {"int8": "int8 uint8 int16 int32", "int16": "int8 int16 int32", "uint8": "int8"}
_INDICES = {"GATHER": 1, "GATHER_ND": 1, "EMBEDDING_LOOKUP": 0, "ARG_MAX": 1, "ARG_MIN": 1}
_INDICES |= dict.fromkeys(["MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL", "CUMSUM"], 1)
_LEAST_INPUTS = {"CALL_ONCE": 0, "VAR_HANDLE": 0, "SELECT_V2": 3, "SLICE": 3} | dict.fromkeys(
    ["ADD", "ASSIGN_VARIABLE", "DIV", "MAXIMUM", "MINIMUM", "MUL", "PRELU", "SUB"], 2
)

Clauses = Iterator[str]
"""Each goes on from "its kernel"."""


def refusals(model: Model, builds: Sequence[Build]) -> list[Note]:
    """One note for each kind of fault, which names the first tensor or operator to have it."""
    found: dict[tuple[str, str], str] = {}
    for tensor in model.tensors():
        for fault in _tensor_faults(tensor):
            found.setdefault(("", fault), f"tensor {tensor.name!r:.80} {fault}")
    for subgraph in model.subgraphs:
        for index, op in enumerate(subgraph.operators):
            for fault in (fault for build in builds for fault in _faults(op, build)):
                found.setdefault((op.name, fault), f"operator {index} is {op.name}, {fault}")
    return [Note("refused", f"the runtime refuses this model: {text}") for text in found.values()]


def unknowns(model: Model, build: Build) -> list[Note]:
    """What takes room that we cannot count."""
    names = (op.name for op in model.operators() if _is_unknown(op, build))
    notes = [
        Note(
            "unknown-operator",
            f"the arena leaves out what the kernel of {name!r:.80} keeps and its scratch, which "
            "only that kernel's source can tell.",
        )
        for name in dict.fromkeys(names)
    ]
    if "COMPRESSION_METADATA" in model.metadata:
        text = "the arena leaves out the room in which compressed weights are unpacked."
        notes.append(Note("compressed-weights", text))
    return notes


def _is_unknown(op: Operator, build: Build) -> bool:
    return not find_kernel(op, build) and (op.is_custom or op.name not in schema.OPERATOR_CODES)


def _tensor_faults(tensor: TensorDef) -> Clauses:
    if tensor.dtype.name in _SIZELESS:
        yield f"is {tensor.dtype}, a type that it lacks. {_CONVERT}"
    if tensor.is_external:
        yield "has its data outside the flatbuffer. Convert the model without buffer offsets."
    if tensor.is_sparse:
        yield "is sparse. Convert the model with dense weights."
    if tensor.nbytes > _MAX_TENSOR_BYTES:
        yield "is larger than 2 GiB."


def _faults(op: Operator, build: Build) -> list[str]:
    kernel = find_kernel(op, build)
    if kernel is None:
        lacking = "for which it has no kernel. Build the model from other operators."
        return [] if _is_unknown(op, build) else [lacking]
    try:
        kernel.requests(op, build)
        clauses = [*_common(op, kernel), *_CHECKS.get(op.name, _no_more)(op)]
        if build.cmsis_nn:
            clauses += _in_cmsis_nn(op)
    except MALFORMED:
        clauses = ["needs inputs, axes or options that it lacks. Convert the model again."]
    return [f"whose kernel {clause}" for clause in clauses[:1]]


def _common(op: Operator, kernel: Kernel) -> Clauses:
    if any(tensor.nbytes for tensor in op.intermediates):
        yield "has no room for intermediate tensors. Convert the model again."
    if any(not tensor.size and tensor.shape != (0,) for tensor in op.outputs):
        yield "cannot write an empty tensor. Convert the model with fixed input shapes."
    if not op.outputs and op.name not in ("ASSIGN_VARIABLE", "CALL_ONCE", "IF"):
        raise IndexError
    for position in range(_LEAST_INPUTS.get(op.name, 1)):
        operand(op, position)
    if not op.inputs:
        return
    x = operand(op, kernel.main)
    if kernel.dtypes and x.dtype.name not in kernel.dtypes.split():
        yield f"takes {_either(kernel.dtypes)}, and not {x.dtype}. {_CONVERT}"
    if op.outputs and not kernel.converts and op.outputs[0].dtype != x.dtype:
        yield f"cannot make {op.outputs[0].dtype} from {x.dtype}. {_CONVERT}"
    if op.name in _RESULTS and op.outputs[0].dtype.name not in _RESULTS[op.name].split():
        yield f"gives {_either(_RESULTS[op.name])}, and not {op.outputs[0].dtype}."
    if op.name in _INDICES and operand(op, _INDICES[op.name]).dtype.name != "int32":
        yield "takes only int32 indices. Cast them before you convert the model."
    if kernel.max_rank and len(x.shape) > kernel.max_rank:
        yield f"takes at most {kernel.max_rank} axes."
    for position in kernel.constants:
        if not operand(op, position).is_constant:
            yield f"needs a constant as input {position}. Convert the model with fixed shapes."


def _no_more(op: Operator) -> Clauses:
    return iter(())


def _weighted(op: Operator) -> Clauses:
    x, weights = operand(op, 2 if op.name == "TRANSPOSE_CONV" else 0), operand(op, 1)
    if weights.dtype.name not in _WEIGHTS.get(x.dtype.name, ()):
        yield f"runs no hybrid of {x.dtype} inputs and {weights.dtype} weights. {_CONVERT}"
    elif is_quantized(x) and not weights.quantization and op.name.endswith(("CONV", "CONV_2D")):
        yield f"needs the scales of its weights. {_CONVERT}"


def _fully_connected(op: Operator) -> Clauses:
    yield from _weighted(op)
    weights = operand(op, 1)
    if weights.dtype.bits == 4 and weights.quantization and weights.quantization.channels > 1:
        yield "takes 4-bit weights with only one scale."


def _lstm(op: Operator) -> Clauses:
    yield from _weighted(op)
    present = {position for position, tensor in enumerate(op.inputs) if tensor}
    if len(op.inputs) != 24 or present != {*range(9), *range(12, 16), 18, 19}:
        yield "has all four gates, and no peepholes, projection or layer normalisation."
    elif not operand(op, 18).is_variable or not operand(op, 19).is_variable:
        yield "keeps its state in variable tensors. Convert the model with a fixed batch size."


def _same_dtypes(op: Operator) -> Clauses:
    if len({tensor.dtype for tensor in op.reads}) > 1:
        yield f"takes inputs of one type. {_CONVERT}"


def _same_scales(op: Operator) -> Clauses:
    (scale, zero), tolerance = _scale(op.outputs[0]), 1e-6 if op.name.endswith("POOL_2D") else 0
    for tensor in filter(is_quantized, op.reads):
        if _scale(tensor)[1] != zero or abs(_scale(tensor)[0] - scale) > tolerance:
            yield "cannot rescale: its inputs need their output's scale and zero point."


def _concatenation(op: Operator) -> Clauses:
    if len(op.inputs) > MAX_CONCATENATED:
        yield f"takes at most {MAX_CONCATENATED} inputs. Concatenate them in groups."
    if op.options.get("fused_activation_function"):
        yield "has no fused activation."
    yield from _same_dtypes(op)
    if op.outputs[0].dtype.name == "int8":
        yield from _same_scales(op)


def _quantize(op: Operator) -> Clauses:
    x, y = operand(op, 0), op.outputs[0]
    if y.dtype.name not in _QUANTIZED_TO.get(x.dtype.name, "int8 int16").split():
        yield f"cannot make {y.dtype} from {x.dtype}. {_CONVERT}"


def _softmax(op: Operator) -> Clauses:
    x, y = operand(op, 0), op.outputs[0]
    if x.dtype != y.dtype and (x.dtype.name, y.dtype.name) != ("int8", "int16"):
        yield f"cannot make {y.dtype} from {x.dtype}. {_CONVERT}"
    elif y.dtype.name == "int8" and _scale(y) != (1 / 256, -128):
        yield "gives int8 only with a scale of 1/256 and a zero point of -128."


def _in_cmsis_nn(op: Operator) -> Clauses:
    hint = "Without CMSIS-NN, name --kernels reference-32."
    if op.name == "BATCH_MATMUL" and max(len(tensor.shape) for tensor in op.reads) > 4:
        yield f"in CMSIS-NN takes at most 4 axes. {hint}"
    if op.name == "FULLY_CONNECTED" and operand(op, 0).dtype.name == "int16":
        scales = operand(op, 1).quantization
        if scales and scales.channels > 1:
            yield f"in CMSIS-NN takes int16 only with one scale for all weights. {hint}"


def _scale(tensor: TensorDef) -> tuple[float, int]:
    found = tensor.quantization
    return (float(found.scales[0]), int(found.zero_points[0])) if found else (0.0, 0)


def _either(names: str) -> str:
    *others, last = names.split()
    return f"{', '.join(others)} or {last}" if others else last


_CHECKS: dict[str, Callable[[Operator], Clauses]] = {
    **dict.fromkeys(["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "SVDF"], _weighted),
    **dict.fromkeys(["ADD_N", "BATCH_MATMUL", "DIV", "MUL", "SQUARED_DIFFERENCE"], _same_dtypes),
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN"], _same_scales),
    "CONCATENATION": _concatenation,
    "FULLY_CONNECTED": _fully_connected,
    "QUANTIZE": _quantize,
    "SOFTMAX": _softmax,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
}
