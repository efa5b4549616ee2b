"""A graph as readable text, a line a node."""

from collections.abc import Iterator

from liverange.ir.graph import Graph, Node


def graph_text(graph: Graph) -> str:
    return "\n".join(_lines(graph))


def _lines(graph: Graph) -> Iterator[str]:
    yield f"graph {graph.name}"
    for tensor in (*graph.inputs, *graph.resident):
        yield f"  {graph.role(tensor)} {tensor}"
    for node in graph.nodes:
        yield f"  {_node_text(node)}"
        for body in node.bodies:
            yield from (f"    {line}" for line in _lines(body))
    yield f"  return {', '.join(tensor.name for tensor in graph.outputs)}"


def _node_text(node: Node) -> str:
    arguments = [tensor.name if tensor else "_" for tensor in node.inputs]
    plain = (int, float, str, tuple)
    arguments += [f"{k}={v!r:.60}" for k, v in node.op.attrs.items() if isinstance(v, plain)]
    note = "" if node.overwrites is None else "  # in place"
    return f"{', '.join(map(repr, node.writes))} = {node.op.name}({', '.join(arguments)}){note}"
