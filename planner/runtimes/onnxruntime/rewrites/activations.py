"""Activations that exporters spell out, as one node each."""

import math

from liverange.ir.dtypes import FLOAT32
from liverange.ir.passes import match, on
from liverange.ir.rewriter import MutableNode
from liverange.runtimes.onnxruntime.graph import OrtGraph

FIRST_OPSET_OF_GELU = 20

_ERF = ("Add", ("Erf", ("Div", "x", math.sqrt(2))), 1.0)
_HALF = ("Mul", "x", 0.5)
_GELU = ("Mul", _HALF, _ERF), ("Mul", ("Mul", "x", _ERF), 0.5)

_SCALE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_BY_POWER = ("Mul", ("Add", "x", ("Mul", ("Pow", "x", 3.0), _CUBIC)), _SCALE)
_BY_PRODUCTS = ("Mul", ("Mul", "x", _SCALE), ("Add", ("Mul", ("Mul", "x", _CUBIC), "x"), 1.0))
_TANH_GELU = [("Mul", _HALF, ("Add", ("Tanh", inner), 1.0)) for inner in (_BY_POWER, _BY_PRODUCTS)]


@on("Mul")
def fuse_gelu(graph: OrtGraph, node: MutableNode) -> None:
    if graph.kinds["Erf"] and (found := match(graph, node, *_GELU)):
        kind = "Gelu" if graph.opset >= FIRST_OPSET_OF_GELU else "ms.Gelu"
        graph.fuse(found.nodes, graph.op(kind), [found.tensors["x"]])


@on("Mul")
def fuse_tanh_gelu(graph: OrtGraph, node: MutableNode) -> None:
    if not graph.kinds["Tanh"] or node.y.dtype != FLOAT32 or node.y in graph.outputs:
        return
    if found := match(graph, node, *_TANH_GELU):
        graph.fuse(found.nodes, graph.op("ms.FastGelu"), [found.tensors["x"]])


@on("Add")
def fuse_bias_and_gelu(graph: OrtGraph, node: MutableNode) -> None:
    gelu = graph.only_consumer(node.y, "Gelu", "ms.Gelu", "ms.FastGelu")
    first, second = map(graph.shape, node.reads)
    if not gelu or len(gelu.reads) > 1 or not first or not second or first[-1] != second[-1]:
        return
    if first[-1] is not None and 1 in (len(first), len(second)):
        is_tanh = gelu.kind == "ms.FastGelu" or gelu.op.attrs.get("approximate") == "tanh"
        inputs = node.reads[::-1] if len(first) == 1 else node.reads
        graph.fuse([node, gelu], graph.op("ms.FastGelu" if is_tanh else "ms.BiasGelu"), inputs)


@on("Mul")
def fuse_swish(graph: OrtGraph, node: MutableNode) -> None:
    """`x * sigmoid(alpha * x)`, which the runtime calls QuickGelu."""
    scaled, plain = ("Mul", "x", ("Sigmoid", ("Mul", "x", "alpha"))), ("Mul", "x", ("Sigmoid", "x"))
    if graph.kinds["Sigmoid"] and (found := match(graph, node, scaled, plain)):
        alpha = graph.scalar(found.tensors["alpha"]) if "alpha" in found.tensors else 1.0
        if alpha is not None:
            graph.fuse(found.nodes, graph.op("ms.QuickGelu", alpha=alpha), [found.tensors["x"]])
