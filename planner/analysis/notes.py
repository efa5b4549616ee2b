"""Why a plan is a bound or may mislead: the first node responsible, and what to do about it."""

from collections.abc import Iterator, Mapping
from itertools import islice

from liverange.analysis.binding import Binding, dim_flags
from liverange.analysis.position_tables import overruns
from liverange.analysis.rounding import loses_value
from liverange.ir.graph import Graph, Node
from liverange.ir.symbolic.dims import Unknown
from liverange.ir.tensors import Role, Tensor
from liverange.support.notes import Note

_NO_FORMULA = "follows from the dimensions by no formula that liverange can keep"
_REASONS = {"length": _NO_FORMULA, "setting": "follows from a setting that the caller passes"}
_MOST_REASONS = 4


def caveats(binding: Binding) -> Iterator[str]:
    for lookup, rows, needed in islice(overruns(binding), 1):
        yield Note(
            "past-position-table",
            f"node {lookup.name!r} looks up {needed:,} positions in a table of {rows:,}, so the "
            "model cannot run at these dimensions. The figures are those of a run that could.",
        )
    tensor = binding.first_unsized if binding.has_unsized else None
    if tensor and not _is_explained(binding.graph, tensor):
        node = binding.graph.producers.get(tensor)
        if tensor.dtype.name == "string":
            yield Note(
                "string-tensor",
                f"{tensor.name!r} holds strings, which have no fixed size and are not counted.",
            )
        elif node is None and tensor in binding.graph.inputs:
            remedy = f"Give it with --input {tensor.name}=2x3x224x224."
            yield Note(
                "unshaped-input",
                f"input {tensor.name!r} has no declared shape, so it is not counted. {remedy}",
                "inputs",
            )
        else:
            source = f" from node {node.name!r} ({node.op.name})" if node else ""
            yield Note(
                "unknown-size",
                f"the size of {tensor.name!r}{source} is not known, so the figures are lower "
                "bounds. Bind every dimension, declare its shape in the model, or register a rule.",
            )
    yield from binding.graph.omissions
    yield from _open_sizes(binding)


def _open_sizes(binding: Binding) -> Iterator[Note]:
    """A sentence for each reason why sizes are not known, with the first of those sizes."""
    blamed = dict(_blame(binding.graph, {})) if binding.data_dependent else {}
    by_reason: dict[str, list[tuple[str, Unknown]]] = {}
    for found in binding.data_dependent:
        if cause := found.unknown:
            reason = _REASONS.get(cause.cause) or blamed.get(cause.node, "depends on the data")
            by_reason.setdefault(reason, []).append((found.name, cause))
    for reason, causes in islice(by_reason.items(), _MOST_REASONS):
        name, cause = next((pair for pair in causes if pair[1].bound is None), causes[0])
        start = f"a size at node {cause.node!r} ({cause.op})"
        if reason == _NO_FORMULA and binding.open:
            yield Note(
                "no-formula",
                f"{start} {reason}, so the formula leaves it out. Give every dimension.",
                "dims",
            )
            continue
        taken = "its bound" if binding.accuracy == "upper_bound" else "its least"
        others = [other for other, _ in causes if other != name]
        verb = "does" if len(others) == 1 else "do"
        more = f" So {verb} {len(others):,} more: {', '.join(others[:3])}" if others else ""
        yield Note(
            "data-dependent",
            f"{start} {reason}, and is taken at {taken}. Bind it with {dim_flags([name])}."
            f"{more}{', ...' if len(others) > 3 else '.' if others else ''}",
            "dims",
        )


def _blame(graph: Graph, outer: Mapping[Tensor, str]) -> Iterator[tuple[str, str]]:
    """The nodes that lack a shape or a value through no fault of the data, each with the reason."""
    lacking = {inner: outer[tensor] for inner, tensor in graph.outer.items() if tensor in outer}
    for tensor in (*graph.inputs, *graph.resident):
        if tensor.type.known_shape is None and tensor.type.members is None:
            lacking.setdefault(tensor, f"follows from the unknown shape of {tensor.name!r}")
        elif tensor.role is Role.WEIGHT and _could_be_sizes(tensor):
            lacking[tensor] = "follows from weights whose values are not in the file"
    for node in graph.nodes:
        if reason := _reason(node, lacking):
            yield node.name, reason
            unknown = (t for t in node.writes if t.type.nbytes is None or _could_be_sizes(t))
            lacking.update(dict.fromkeys(unknown, reason))
        for body in node.bodies:
            yield from _blame(body, lacking)


def _reason(node: Node, lacking: Mapping[Tensor, str]) -> str | None:
    if not node.op.has_rule:
        return f"comes from the unknown operator {node.op.name}"
    for tensor in node.reads:
        if tensor in lacking and tensor.type.known_shape is None:
            return lacking[tensor]
    if any(tensor.type.known_shape is None and not tensor.type.members for tensor in node.reads):
        return "follows from a shape that is not known"
    inherited = next((lacking[tensor] for tensor in node.reads if tensor in lacking), None)
    is_data = any(t not in lacking and _could_be_sizes(t) for t in node.reads)
    return None if is_data else inherited or (_NO_FORMULA if loses_value(node) else None)


def _could_be_sizes(tensor: Tensor) -> bool:
    """Whether it is a short row of numbers, not all of which are known."""
    shape = tensor.type.known_shape
    is_row = shape is not None and len(shape) <= 1
    is_short = tensor.type.small_shape is not None or tensor.dtype.is_integer
    return is_row and is_short and shape != (0,) and None in (tensor.type.value or (None,))


def _is_explained(graph: Graph, unsized: Tensor) -> bool:
    """Whether the graph's own warnings name the cause already, with its remedy."""
    node = graph.producers.get(unsized)
    cause = f"at node {node.name!r}:" if node else f"input {unsized.name!r} declares no shape"
    told = (warning for warning in graph.warnings if cause in warning)
    return any(node is None or "lower bounds" in warning for warning in told)
