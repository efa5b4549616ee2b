"""The shapes that ONNX Runtime knows before a run. They decide what it fuses and reuses.

It has what the file declares and what onnx's own inference adds, so each axis is a number, a name
or nothing. Of `Reshape(x, [0, 0, 12, -1])` for an x of `[batch, seq, 384]` it knows
`[batch, seq, 12, 32]`. Of a Reshape to a computed shape it knows the rank at most.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import onnx
from onnx import helper

from liverange.frontends.onnx.values import text
from liverange.ir.dtypes import ONNX_DTYPES, DType
from liverange.ir.graph import Graph
from liverange.ir.ops.base import Op
from liverange.ir.tensors import Tensor

Axis = int | str | None
Known = tuple[Axis, ...] | None

_DTYPE_NUMBERS = {dtype: number for number, dtype in ONNX_DTYPES.items()}
# Operators outside ONNX that have the shapes of one within it, and which inputs that takes.
_STAND_INS = {
    **dict.fromkeys(("Conv", "FusedConv"), ("Conv", (0, 1))),
    **{name: (name, (0,)) for name in ("MaxPool", "AveragePool", "GlobalAveragePool")},
    "GlobalMaxPool": ("GlobalMaxPool", (0,)),
    "FusedGemm": ("Gemm", (0, 1, 2)),
}


class Operand(NamedTuple):
    dtype: DType
    shape: Known
    value: tuple[Any, ...] | None


def is_fixed(shape: Known) -> bool:
    return shape is not None and all(isinstance(axis, int) for axis in shape)


def is_whole(shape: Known) -> bool:
    return shape is not None and None not in shape


def same_shape(a: Known, b: Known) -> bool:
    return is_whole(a) and a == b


def merged(old: Known, new: Known) -> Known:
    """A number is better than a name, and the first name stays."""
    if old is None or new is None or len(old) != len(new):
        return old if new is None else new
    return tuple(b if a is None or isinstance(b, int) else a for a, b in zip(old, new))


def as_written(tensor: Tensor) -> Known:
    """Its shape, as an exporter would declare it."""
    shape = tensor.type.known_shape
    return None if shape is None else tuple(d if isinstance(d, int) else str(d) for d in shape)


def declared_shapes(
    graph: Graph, protos: Sequence[onnx.GraphProto]
) -> Iterator[tuple[Tensor, Known]]:
    """Sizes that were given to us for a dynamic model are not known to the runtime."""
    yield from ((tensor, as_written(tensor)) for tensor in graph.resident)
    if not protos:
        yield from ((tensor, as_written(tensor)) for tensor in graph.inputs)
        return
    values = (
        value for proto in protos for value in (*proto.value_info, *proto.output, *proto.input)
    )
    types = {text(value.name): value.type for value in values}
    for tensor in (*graph.inputs, *graph.producers):
        if tensor.name in types:
            yield tensor, _shape_in(types[tensor.name])


def _shape_in(kind: onnx.TypeProto | None) -> Known:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    return tuple(
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else text(axis.dim_param) or None
        for axis in kind.tensor_type.shape.dim
    )


@lru_cache(maxsize=4096)
def by_onnx(op: Op, operands: tuple[Operand | None, ...], count: int) -> tuple[Known, ...] | None:
    """What onnx infers for a node's outputs, or None if it has no rule for such a node."""
    name, domain, opset = op.name, op.domain, op.opset
    if domain.startswith("com.microsoft") and name in _STAND_INS:
        name, taken = _STAND_INS[name]
        domain, opset = "", onnx.defs.onnx_opset_version()
        operands = tuple(operands[index] for index in taken if index < len(operands))
    try:
        schema = onnx.defs.get_schema(name, opset, domain)
        node = node_proto(op, schema, operands, count)
        given = {key: operand for key, operand in zip(node.input, operands) if operand}
        types = {key: type_proto(operand) for key, operand in given.items()}
        data = {key: _tensor_proto(x) for key, x in given.items() if x.value is not None}
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except Exception:  # From C++, in any class.
        return None
    return tuple(_shape_in(found.get(output)) for output in node.output)


def node_proto(op: Op, schema: Any, operands: Sequence[Operand | None], count: int) -> Any:
    inputs = [f"in{index}" if operand else "" for index, operand in enumerate(operands)]
    outputs = [f"out{index}" for index in range(count)]
    node = helper.make_node(schema.name, inputs, outputs, domain=schema.domain)
    for name, value in op.attrs.items():
        plain = _DTYPE_NUMBERS[value] if isinstance(value, DType) else value
        if name in schema.attributes and isinstance(plain, int | float | str | tuple):
            kind: Any = int(schema.attributes[name].type)
            node.attribute.append(helper.make_attribute(name, plain, attr_type=kind))
    return node


def type_proto(operand: Operand | None) -> onnx.TypeProto:
    if operand is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(_DTYPE_NUMBERS[operand.dtype], operand.shape)


def _tensor_proto(operand: Operand) -> onnx.TensorProto:
    shape: Any = operand.shape
    return helper.make_tensor("", _DTYPE_NUMBERS[operand.dtype], shape, operand.value or ())


def by_likeness(output: Tensor, inputs: Sequence[tuple[Tensor, Known]]) -> Known:
    """For the runtime's own operators, whose rules pass axes on and take widths from weights."""
    shape = output.type.known_shape
    if shape is None or not inputs or inputs[0][1] is None:
        return None
    all_fixed = all(is_fixed(known) for _, known in inputs)
    alike = [
        (tensor.shape, known)
        for tensor, known in inputs
        if known is not None and len(tensor.type.known_shape or ()) == len(known)
        if tensor is inputs[0][0] or len(known) == len(shape)
    ]

    def axis(index: int) -> Axis:
        size = shape[index]
        for sizes, known in alike:
            if index < len(sizes) and sizes[index] == size and known[index] is not None:
                return known[index]
        return size if isinstance(size, int) and (all_fixed or index == len(shape) - 1) else None

    return tuple(map(axis, range(len(shape))))
