"""An operator without a kernel is replaced by ONNX's definition of it, where it has one.

That goes for float16 too: from opset 13 such a Softmax runs as ReduceMax, Sub, Exp, ReduceSum and
Div, two of which have results as large as its own.
"""

from functools import partial
from typing import Any

import onnx

from liverange.frontends.onnx.declared import read_type
from liverange.frontends.onnx.values import Values
from liverange.ir.builder import GraphBuilder
from liverange.ir.graph import Graph
from liverange.ir.ops.base import find_op
from liverange.ir.passes import Pass
from liverange.ir.rewriter import MutableNode
from liverange.ir.symbolic.dims import symbols_of
from liverange.ir.tensors import Role, Tensor
from liverange.runtimes.onnxruntime import casts, known_shapes
from liverange.runtimes.onnxruntime.graph import CONSTANTS_LIFTED, OrtGraph, names
from liverange.runtimes.onnxruntime.rewrites.trimming import lift_constants
from liverange.support.errors import LiverangeError

WITHOUT_KERNEL = names("""Bernoulli CastLike CausalConvWithState CenterCropPad Expm1 GeGLU
    GroupNormalization GroupedMatMul HardSwish LinearAttention Log1p LogCumSumExp Mish
    NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss SwiGLU Swish""")


def expand_definitions(on_cpu: bool) -> Pass:
    """The CUDA provider has kernels for float16."""
    run = partial(_expand, on_cpu=on_cpu)
    return Pass("expand_definitions", run, [CONSTANTS_LIFTED], [CONSTANTS_LIFTED])


def _expand(graph: OrtGraph, on_cpu: bool) -> None:
    """A definition may use operators that have no kernel either."""
    tried: set[MutableNode] = set()
    while True:
        half = casts.without_kernel(graph) if on_cpu else ()
        nodes = [
            s for s in graph.nodes if (s in half or s.kind in WITHOUT_KERNEL) and s not in tried
        ]
        if not nodes:
            return
        tried.update(nodes)
        for node in nodes:
            if (body := _body(node)) and _is_like(body, node):
                _inline(graph, node, body)
        lift_constants.run(graph)


def _function(node: MutableNode) -> tuple[Any, dict[str, Any]] | None:
    """The definition, and the attributes that it is called with."""
    op = node.op
    if op.domain or not onnx.defs.has(op.name, op.opset):
        return None
    schema: Any = onnx.defs.get_schema(op.name, op.opset)
    operands = [
        known_shapes.Operand(x.dtype, known_shapes.as_written(x), None) if x else None
        for x in node.inputs
    ]
    call = known_shapes.node_proto(op, schema, operands, len(node.outputs))
    defaults = {name: attribute.default_value for name, attribute in schema.attributes.items()}
    attributes = defaults | {attribute.name: attribute for attribute in call.attribute}
    if fixed := [v for v in schema.function_opset_versions if v <= op.opset]:
        data = schema.get_function_with_opset_version(max(fixed))
    elif varying := [v for v in schema.context_dependent_function_opset_versions if v <= op.opset]:
        types = [known_shapes.type_proto(operand).SerializeToString() for operand in operands]
        data = schema.get_context_dependent_function_with_opset_version(
            max(varying), call.SerializeToString(), types
        )
    else:
        return None
    return onnx.FunctionProto.FromString(data), attributes


def _body(node: MutableNode) -> Graph | None:
    try:
        found = _function(node)
    except Exception:  # From C++, in any class: it has no body for such inputs.
        return None
    if found is None:
        return None
    (function, given), builder, values = found, GraphBuilder(), Values(None, read_type)
    for name, tensor in zip(function.input, node.inputs):
        if tensor is not None:
            builder.declare(name, tensor.type, Role.INPUT)
    for inner in function.node:
        rule = find_op(inner.op_type, inner.domain)
        protos = {a.name: given[a.ref_attr_name] if a.ref_attr_name else a for a in inner.attribute}
        if rule is None or any(proto.HasField("g") for proto in protos.values()):
            return None
        attrs = {name: values.attribute(proto) for name, proto in protos.items() if proto.type}
        inputs = [builder.tensors.get(name) for name in inner.input]
        try:
            builder.add(rule(node.op.opset, **attrs), inputs, list(inner.output))
        except LiverangeError:
            return None
    names = [name for name, tensor in zip(function.output, node.outputs) if tensor]
    return builder.build(*(builder.tensors[name] for name in names if name in builder.tensors))


def _is_like(body: Graph, node: MutableNode) -> bool:
    """Whether all its sizes follow from the node's."""
    is_sized = all(kind.nbytes is not None for kind in body.types)
    has_all = len(body.outputs) == len(node.writes) and len(body.inputs) == len(node.reads)
    given = symbols_of(size for x in node.reads for size in x.type.known_shape or ())
    return is_sized and has_all and body.symbols.keys() <= given.keys()


def _inline(graph: OrtGraph, node: MutableNode, body: Graph) -> None:
    ours: dict[Tensor | None, Tensor] = dict(
        zip(body.inputs + body.outputs, node.reads + node.writes)
    )
    for inner in body.nodes:
        for tensor in inner.writes:
            if tensor not in ours:
                ours[tensor] = graph.tensor(node.y, tensor.name, tensor.type)
        inputs, outputs = ([ours.get(t) for t in side] for side in (inner.inputs, inner.outputs))
        if node.y in outputs:
            graph.fuse([node], inner.op, inputs, outputs)
        else:
            graph.add(inner.op, inputs, *filter(None, outputs))
