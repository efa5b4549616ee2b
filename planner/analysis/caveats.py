"""Why a plan is a bound or may mislead: the first node responsible, and what to do about it."""

from collections.abc import Iterator
from itertools import islice

from liverange.analysis.binding import Binding, dim_flags
from liverange.analysis.lookups import overruns
from liverange.ir.graph import Graph
from liverange.ir.tensors import Tensor


def caveats(binding: Binding) -> Iterator[str]:
    for lookup, rows, needed in islice(overruns(binding), 1):
        yield (
            f"node {lookup.name!r} looks up {needed:,} positions in a table of {rows:,}, so the "
            "model cannot run at these dimensions. The figures are those of a run that could."
        )
    tensor = binding.first_unsized if binding.has_unsized else None
    if tensor and not _is_explained(binding.graph, tensor):
        node = binding.graph.producers.get(tensor)
        if tensor.dtype.name == "string":
            yield f"{tensor.name!r} holds strings, which have no fixed size and are not counted."
        elif node is None and tensor in binding.graph.inputs:
            remedy = f"Give it with --input {tensor.name}=2x3x224x224."
            yield f"input {tensor.name!r} has no declared shape, so it is not counted. {remedy}"
        else:
            source = f" from node {node.name!r} ({node.op.name})" if node else ""
            yield (
                f"the size of {tensor.name!r}{source} is not known, so the figures are lower "
                "bounds. Bind every dimension, declare its shape in the model, or register a rule."
            )
    causes = [(found.name, found.unknown) for found in binding.data_dependent if found.unknown]
    if causes:
        name, cause = next((pair for pair in causes if pair[1].bound is None), causes[0])
        taken = "its bound" if binding.accuracy == "upper_bound" else "its least"
        others = [other for other, _ in causes if other != name]
        verb = "does" if len(others) == 1 else "do"
        more = f" So {verb} {len(others):,} more: {', '.join(others[:3])}" if others else ""
        yield (
            f"a size at node {cause.node!r} ({cause.op}) depends on the data, and is taken at "
            f"{taken}. Bind it with {dim_flags([name])}."
            f"{more}{', ...' if len(others) > 3 else '.' if others else ''}"
        )


def _is_explained(graph: Graph, unsized: Tensor) -> bool:
    """Whether the graph's own warnings name the cause already, with its remedy."""
    node = graph.producers.get(unsized)
    cause = f"at node {node.name!r}:" if node else f"input {unsized.name!r} declares no shape"
    told = (warning for warning in graph.warnings if cause in warning)
    return any(node is None or "lower bounds" in warning for warning in told)
