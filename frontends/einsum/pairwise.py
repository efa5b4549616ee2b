"""An einsum over many operands as a chain of smaller ones, in one of several orders."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from liverange.frontends.einsum.min_memory_path import min_memory_path
from liverange.frontends.einsum.ops import Contraction, Subscripts, axis_names
from liverange.ir.graph import Node
from liverange.ir.ops.einsum import Einsum
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Tensor, TensorType

MOST_SEARCHED = 10
"""The exact searches take time like 3^n in the number of operands."""

Path = Sequence[Sequence[int]]
"""As in opt_einsum: each step takes these operands off the list, and appends their product."""


@dataclass(frozen=True)
class Product:
    """An einsum node, from an einsum graph or from ONNX."""

    node: Node
    operands: tuple[Subscripts, ...]
    result: tuple[str, ...]
    sizes: Mapping[str, Dim]

    @classmethod
    def of(cls, node: Node) -> Self | None:
        """None unless the node is an einsum of three or more operands whose shapes are known."""
        if len(node.reads) < 3 or node.op.name != "Einsum":
            return None
        if any(tensor.type.nbytes is None for tensor in (*node.reads, *node.writes)):
            return None
        if isinstance(node.op, Contraction):
            operands, result = node.op.attrs["operands"], node.op.attrs["results"][0]
            return cls(node, operands, result, node.op.sizes_of_axes(node))
        if not isinstance(node.op, Einsum) or node.op.attrs["equation"].count(",") + 1 < len(
            node.reads
        ):
            return None  # A quantised one reads its scales too.
        terms, output = node.op.terms([tensor.type.rank for tensor in node.reads])
        pairs = [list(zip(term, tensor.shape)) for term, tensor in zip(terms, node.reads)]
        sizes = {axis: size for term in pairs for axis, size in term if size != 1}
        # An axis of size 1 is broadcast, so its one position is read.
        operands = tuple(tuple(axis if size != 1 else 0 for axis, size in term) for term in pairs)
        return cls(node, operands, tuple(axis for axis in output if axis in sizes), sizes)

    def paths(self, numbers: Mapping[str, int], freed: Sequence[int]) -> Iterator[tuple[str, Path]]:
        """Named orders, given the axes' sizes and the bytes that reading each operand frees."""
        from opt_einsum import paths

        count = len(self.operands)
        yield "left to right", [(0, 1), *((left, 0) for left in range(count - 2, 0, -1))]
        axes = [frozenset(axis_names(term)) for term in self.operands]
        problem = (axes, frozenset(self.result), {a: max(n, 1) for a, n in numbers.items()})
        yield "greedy", paths.greedy(*problem)
        if count <= MOST_SEARCHED:
            search = paths.DynamicProgramming("flops", cost_cap=False, search_outer=True)
            yield "fewest FLOPs", search(*problem)
            yield "least memory", min_memory_path(*problem, freed, self.node.writes[0].dtype)

    def chain(self, path: Path) -> list[Node]:
        """Nodes that write the node's output. The intermediates have its dtype."""
        pending = list(zip(self.node.reads, self.operands))
        nodes = []
        for number, step in enumerate(path, 1):
            reads, terms = zip(*(pending[index] for index in step))
            pending = [pair for index, pair in enumerate(pending) if index not in step]
            needed = axis_names(self.result, *(term for _, term in pending))
            axes = tuple(axis for axis in axis_names(*terms) if axis in needed)
            made = self.node.writes[0]
            if number == len(path):
                name, axes = self.node.name, self.result
            else:
                name = f"{self.node.name}/{number}"
                kind = TensorType(made.dtype, tuple(self.sizes[axis] for axis in axes))
                made = Tensor(name, kind, scope=made.scope)
            op = Contraction(operands=terms, results=(axes,), types=(made.type,))
            nodes.append(replace(self.node, name=name, op=op, inputs=reads, outputs=(made,)))
            pending.append((made, axes))
        return nodes


def bracketed(chain: Sequence[Node]) -> str:
    """The order as text, such as `(a (b c))`."""
    texts: dict[Tensor, str] = {}
    for node in chain:
        texts[node.writes[0]] = f"({' '.join(texts.get(x, x.name) for x in node.reads)})"
    return texts[chain[-1].writes[0]]
