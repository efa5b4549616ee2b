"""Why a plan is a bound or may mislead: the first node responsible, and what to do about it."""

from collections.abc import Iterator, Mapping
from itertools import islice

from liverange.analysis.binding import Binding, dim_flags
from liverange.analysis.position_tables import overruns
from liverange.analysis.rounding import loses_value
from liverange.ir.graph import Graph, Node
from liverange.ir.symbolic.dims import Expr, Substitution
from liverange.ir.tensors import Role, Tensor
from liverange.support.notes import Note

_NO_FORMULA = "follows from the dimensions by no formula that liverange can keep"
_REASONS = {"length": _NO_FORMULA, "setting": "follows from a setting that the caller passes"}
_MOST_REASONS = 4
_SHARE_THAT_MATTERS = 0.05
_GUESS = 1000
"""It only ranks the symbols in a note, and is in no figure."""


def overrun_notes(binding: Binding) -> Iterator[Note]:
    for lookup, rows, needed in islice(overruns(binding), 1):
        words = (
            f"node {lookup.name!r} looks up {needed:,} positions in a table of {rows:,}, so the "
            "model cannot run at these dimensions. The figures are those of a run that could."
        )
        yield Note("past-position-table", words, "dims")


def caveats(binding: Binding) -> Iterator[str]:
    yield from overrun_notes(binding)
    tensor = binding.first_unsized if binding.has_unsized else None
    if tensor and not _is_explained(binding.graph, tensor):
        yield _unsized(binding.graph, tensor)
    yield from binding.graph.omissions
    yield from _open_sizes(binding)


def _unsized(graph: Graph, tensor: Tensor) -> Note:
    node, name = graph.producers.get(tensor), tensor.name
    if tensor.dtype.name == "string":
        return Note(
            "string-tensor",
            f"{name!r} holds strings, which have no fixed size and are not counted.",
        )
    if node is None and tensor in graph.inputs:
        words = f"input {name!r} has no declared shape, so it is not counted."
        return Note("unshaped-input", f"{words} Give it with --input {name}=2x3x224x224.", "inputs")
    source = f" from node {node.name!r} ({node.op.name})" if node else ""
    return Note(
        "unknown-size",
        f"the size of {name!r}{source} is not known, so the figures are lower bounds. Bind every "
        "dimension, declare its shape in the model, or register a rule.",
    )


def _open_sizes(binding: Binding) -> Iterator[Note]:
    """A sentence for each reason why sizes are not known, with the sizes that matter most."""
    if not binding.data_dependent:
        return
    blamed, reach = dict(_blame(binding.graph, {})), _largest_tensors(binding)
    causes = {found.name: found.unknown for found in binding.data_dependent if found.unknown}
    by_reason: dict[str, list[str]] = {}
    for name in sorted(causes, key=lambda n: (causes[n].bound is not None, -reach.get(n, 0))):
        cause = causes[name]
        reason = _REASONS.get(cause.cause) or blamed.get(cause.node, "depends on the data")
        by_reason.setdefault(reason, []).append(name)
    least = max(reach.values(), default=0) * _SHARE_THAT_MATTERS
    for reason, (first, *others) in islice(by_reason.items(), _MOST_REASONS):
        start = f"a size at node {causes[first].node!r} ({causes[first].op}) {reason}"
        if reason == _NO_FORMULA and binding.open:
            words = f"{start}, so the formula leaves it out. Give every dimension."
            yield Note("no-formula", words, "dims")
            continue
        taken = "its bound" if binding.accuracy == "upper_bound" else "its least"
        matter = [n for n in others if causes[n].bound is None or reach.get(n, 0) > least]
        words = f"{start}, and is taken at {taken}. Bind it with {dim_flags([first])}."
        if matter:
            listed = ", ".join(matter[:3]) + (", ..." if len(matter) > 3 else ".")
            words += f" So {'does' if len(matter) == 1 else 'do'} {len(matter):,} more: {listed}"
        if minor := len(others) - len(matter):
            words += f" {minor:,} more {'is' if minor == 1 else 'are'} bounded and small."
        yield Note("data-dependent", words, "dims")


def _largest_tensors(binding: Binding) -> dict[str, int]:
    """For each symbol, the bytes of the largest tensor with it. One with no bound is guessed."""
    guessed = Substitution(dict.fromkeys(binding.graph.symbols, _GUESS))
    largest: dict[str, int] = {}
    for size in {kind.nbytes for kind in binding.graph.types}:
        if isinstance(size, Expr) and isinstance(at := guessed(binding.at_bounds(size)), int):
            for found in size.symbols:
                largest[found.name] = max(largest.get(found.name, 0), at)
    return largest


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
