"""Operators without a rule of ours: inferred through ONNX's own definition where it has one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from liverange.frontends.onnx.declared import read_type, stated_shape
from liverange.ir.builder import NOT_KNOWN, Types
from liverange.ir.dtypes import ONNX_DTYPES
from liverange.ir.graph import Graph
from liverange.ir.ops.base import Conflict, Context, Op, variant
from liverange.ir.symbolic.dims import Dim, symbols_of
from liverange.ir.tensors import TensorType
from liverange.support.errors import ShapeError

if TYPE_CHECKING:
    import onnx

Inputs = Sequence[TensorType | None]
Expand = Callable[["onnx.FunctionProto", "onnx.NodeProto", Inputs], Graph]

_DTYPE_NUMBERS = {dtype: number for number, dtype in ONNX_DTYPES.items()}


class UnknownOp(Op):
    """An operator of which nothing is known, not even that it gives the same result twice."""

    random = True
    has_rule = False


class StandardOp(Op):
    """An operator with a schema in the installed onnx package. It stays one node."""

    schema: ClassVar[Any]
    protos: Sequence[onnx.AttributeProto]
    expand: Expand

    def infer(self, ctx: Context, /, *inputs: TensorType | None, **_: Any) -> Types:
        import onnx

        node = onnx.NodeProto(name=ctx.node, op_type=self.name, domain=self.domain)
        node.input.extend("" if kind is None else f"in{i}" for i, kind in enumerate(inputs))
        node.output.extend(f"out{i}" for i in range(ctx.output_count))
        node.attribute.extend(self.protos)
        body = self._through_body(node, inputs)
        if body is None or not _is_decided(_output_types(body), inputs):
            types = self._through_onnx(ctx, node, inputs)
            if body is None or _is_decided(types, inputs):
                return types
        ctx.constraints += [(rule.zeros, rule.reason) for rule in body.constraints]
        ctx.unknown_count += not _is_decided(_output_types(body), inputs)
        return _output_types(body)

    def _through_body(self, node: onnx.NodeProto, inputs: Inputs) -> Graph | None:
        function = self._function(node, inputs)
        if function is None:
            return None
        stated = {attribute.name for attribute in node.attribute}
        for name, attribute in self.schema.attributes.items():
            if name not in stated and attribute.default_value.type:
                function.attribute_proto.append(attribute.default_value)
        try:
            return self.expand(function, node, inputs)
        except ShapeError as error:
            inner = str(error).split(". Its inputs:")[0].partition("): ")[2]
            raise Conflict(f"in ONNX's definition of it, {inner}") from None

    def _function(self, node: onnx.NodeProto, inputs: Inputs) -> onnx.FunctionProto | None:
        import onnx

        schema = self.schema
        fixed = [v for v in schema.function_opset_versions if v <= self.opset]
        varying = [v for v in schema.context_dependent_function_opset_versions if v <= self.opset]
        if fixed:
            data = schema.get_function_with_opset_version(max(fixed))
        elif varying:
            types = [_type_proto(kind, {}).SerializeToString() for kind in inputs]
            try:
                data = schema.get_context_dependent_function_with_opset_version(
                    max(varying), node.SerializeToString(), types
                )
            except Exception:  # From C++, in any class: it has no body for such inputs.
                return None
        else:
            return None
        return onnx.FunctionProto.FromString(data) if data else None

    def _through_onnx(self, ctx: Context, node: onnx.NodeProto, inputs: Inputs) -> Types:
        import onnx

        given = {name: kind for name, kind in zip(node.input, inputs) if kind is not None}
        if any(kind.dtype not in _DTYPE_NUMBERS for kind in given.values()):
            return (NOT_KNOWN,) * ctx.output_count
        sizes: dict[str, Dim] = {}
        types = {name: _type_proto(kind, sizes) for name, kind in given.items()}
        data = {name: value for name, kind in given.items() if (value := tensor_proto(kind))}
        opsets = [onnx.helper.make_opsetid(self.domain, self.opset)]
        try:
            found = onnx.shape_inference.infer_node_outputs(
                self.schema, node, types, data, None, opsets
            )
        except Exception:  # It refuses nodes that runtimes accept, so this proves no conflict.
            return (NOT_KNOWN,) * ctx.output_count
        return tuple(_inferred_type(ctx, found.get(name), sizes) for name in node.output)


def op_class(name: str, domain: str, opset: int) -> type[Op]:
    """The class for an operator that has no rule."""
    import onnx

    try:
        schema = onnx.defs.get_schema(name, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return variant("UnknownOp", (UnknownOp,), name=name, domain=domain)
    is_random = "seed" in schema.attributes
    return variant(name, (StandardOp,), domain=domain, schema=schema, random=is_random)


def _output_types(graph: Graph) -> Types:
    return tuple(tensor.type for tensor in graph.outputs)


def _is_decided(outputs: Types, inputs: Inputs) -> bool:
    """Whether the outputs' sizes follow from the inputs'."""
    if any(kind.known_shape is None and kind.members is None for kind in outputs):
        return False
    given = [kind for kind in inputs if kind is not None]
    known = symbols_of(size for kind in given for size in kind.known_shape or ())
    found = symbols_of(size for kind in outputs for size in kind.known_shape or ())
    return all(name in known or not symbol.unknown for name, symbol in found.items())


def _type_proto(kind: TensorType | None, sizes: dict[str, Dim]) -> onnx.TypeProto:
    """The type as onnx takes it. Each symbolic size gets a name, which is added to `sizes`."""
    from onnx import TypeProto, helper

    if kind is None:
        return TypeProto()
    number = _DTYPE_NUMBERS.get(kind.dtype, 0)
    if kind.members is not None:
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(number, None))
    if kind.known_shape is None:
        return helper.make_tensor_type_proto(number, None)
    shape = [d if isinstance(d, int) and d < 2**63 else f"[{d}]" for d in kind.known_shape]
    sizes.update((name, d) for name, d in zip(shape, kind.known_shape) if isinstance(name, str))
    return helper.make_tensor_type_proto(number, shape)


def tensor_proto(kind: TensorType) -> onnx.TensorProto | None:
    from onnx import helper

    if kind.small_shape is None or not all(isinstance(e, int | float) for e in kind.elements()):
        return None
    try:
        values: Any = list(kind.elements())
        return helper.make_tensor("", _DTYPE_NUMBERS[kind.dtype], kind.small_shape or (), values)
    except (ValueError, TypeError, OverflowError):
        return None


def _inferred_type(ctx: Context, kind: onnx.TypeProto | None, sizes: dict[str, Dim]) -> TensorType:
    if kind is None:
        return NOT_KNOWN
    stated = stated_shape(kind)
    if stated is None:
        return read_type(kind, None, ctx.unknown)
    shape = ctx.shape(sizes.get(dim) if isinstance(dim, str) else dim for dim in stated)
    return read_type(kind, shape, ctx.unknown)
