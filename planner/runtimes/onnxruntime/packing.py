"""The copies of their weights that kernels lay out for themselves when a session starts.

Each node packs its own, and then drops it if another node of the graph has made the same. The
original goes once every node that reads it has packed it. If a body packs it, it goes only at the
end, so its memory serves no other copy. The sizes come from tracing each kernel's allocations.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import cast

from liverange.ir.dtypes import FLOAT32, UINT8
from liverange.ir.rewriter import MutableNode
from liverange.ir.tensors import Tensor, TensorType
from liverange.runtimes.onnxruntime.graph import NewWeight, OrtGraph

_COLUMNS = 16
"""The products work on panels of this many columns."""
_FLOAT_PRODUCTS = ("MatMul", "Gemm", "ms.FusedMatMul", "ms.FusedGemm")
_BYTE_PRODUCTS = {
    **dict.fromkeys(("MatMulInteger", "ms.DynamicQuantizeMatMul", "ms.MatMulIntegerToFloat"), 1),
    **dict.fromkeys(("QLinearMatMul", "ms.QGemm"), 3),
    "ms.QAttention": 1,
}
_LAID_OUT_AGAIN = {
    **dict.fromkeys(("LSTM", "GRU", "ms.DynamicQuantizeLSTM"), (1, 2)),
    **dict.fromkeys(("ConvTranspose", "ms.Attention"), (1,)),
    **dict.fromkeys(("QLinearConv", "ms.QLinearConv"), (3,)),
}
_INTO_THE_ARENA = ("ConvTranspose",)
_PINNED_HOLES = 8
"""So many freed copies of one size were seen to stay in the heap before one was reused."""
_NOTHING = Tensor("", TensorType(UINT8, (0,)))


def pack_weights(graphs: Sequence[OrtGraph]) -> None:
    """Adds to the history of a graph, which is followed by the bodies within it."""
    nodes = [(graph, node) for graph in graphs for node in graph.nodes if not node.bodies]
    unpacked = Counter(tensor for _, node in nodes for tensor in node.reads)
    unpacked.update(tensor for graph in graphs for tensor in graph.outputs)
    history, made, repeats = graphs[0].history, set[object](), Counter[int]()
    captured: list[Tensor] = []
    for graph, node in nodes:
        for weight, size in _packed(graph, node):
            if node.kind in _INTO_THE_ARENA:
                graphs[0].in_arena.append(size)
            else:
                packed, key = Tensor("", TensorType(UINT8, (size,))), (graph, weight, node.op)
                if key in made:  # The copy is made only to be compared.
                    repeats[size] += 1
                    copies = [packed] if repeats[size] <= _PINNED_HOLES else [_NOTHING, packed]
                    history.append(NewWeight(_NOTHING, [weight], copies))
                else:
                    history.append(NewWeight(packed, [weight], ()))
                made.add(key)
            unpacked[weight] -= 1
            if not unpacked[weight] and graph is graphs[0]:
                history.append(weight)
            elif not unpacked[weight] and _is_captured(graph, weight):
                captured.append(weight)
    history += captured


def _is_captured(body: OrtGraph, weight: Tensor) -> bool:
    """A body keeps its own weights beside their packed copies."""
    return weight in body.borrowed and not weight.name.startswith(f"{body.source.name}/")


def _packed(graph: OrtGraph, node: MutableNode) -> Iterator[tuple[Tensor, int]]:
    for index in _LAID_OUT_AGAIN.get(node.kind, (_BYTE_PRODUCTS.get(node.kind, 1),)):
        weight = node.input(index)
        size = weight.type.nbytes if weight and weight in graph.constants else None
        if weight and isinstance(size, int) and size and (packed := _size(node, weight, size)):
            yield weight, packed


def _size(node: MutableNode, weight: Tensor, size: int) -> int:
    kind, attrs = node.kind, node.op.attrs
    if kind == "ms.MatMulNBits":
        blocks = attrs["N"] * -(-attrs["K"] // attrs["block_size"])
        if attrs.get("accuracy_level") == 4:  # With a scale and a sum for each block.
            return size + 8 * int(blocks)
        return size if attrs.get("bits", 4) == 4 else 0
    if kind in _LAID_OUT_AGAIN or weight.type.rank != 2:
        return size if kind in _LAID_OUT_AGAIN else 0
    inner, outer = cast(tuple[int, int], weight.shape[:: -1 if attrs.get("transB") else 1])
    columns = -(-outer // _COLUMNS) * _COLUMNS
    if kind in _BYTE_PRODUCTS:  # With the sum of each column.
        return columns * (-(-inner // 4) * 4 + 4)
    return 4 * columns * inner if kind in _FLOAT_PRODUCTS and weight.dtype == FLOAT32 else 0
