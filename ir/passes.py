"""Passes over a `Rewriter`, and the patterns by which they find their nodes.

A pass states what it requires of the graph and what it ensures. `run_passes` checks both, and any
failure names the pass.

The pattern `("Mul", "x", ("Sigmoid", "x"))` matches `x * sigmoid(x)` with its operands either way
round. A string stands for any tensor, the same one wherever it recurs, and a float for a constant.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from liverange.ir.rewriter import MutableNode, Rewriter
from liverange.ir.tensors import Tensor
from liverange.support.errors import GraphError, LiverangeError

Pattern = Any
_COMMUTATIVE = ("Add", "Mul")


class Invariant(NamedTuple):
    claim: str
    holds: Callable[[Any], bool]


class Pass(NamedTuple):
    name: str
    run: Callable[[Any], None]
    """Takes the rewriter, which may be of a runtime's own subclass."""
    requires: Sequence[Invariant] = ()
    ensures: Sequence[Invariant] = ()


def graph_pass(
    requires: Sequence[Invariant] = (), ensures: Sequence[Invariant] = ()
) -> Callable[[Callable[[Any], None]], Pass]:
    """Makes a function a pass of that name."""
    return lambda function: Pass(function.__name__, function, requires, ensures)


def run_passes(graph: Rewriter, passes: Iterable[Pass]) -> bool:
    """Returns whether anything changed."""
    start = graph.changes
    for each in passes:
        _check(graph, each, "requires", each.requires)
        try:
            each.run(graph)
            graph.after_pass()
        except (LiverangeError, MemoryError):
            raise
        except Exception as error:
            raise _failure(graph, each, f"{type(error).__name__}: {error}") from error
        _check(graph, each, "should ensure", each.ensures)
    return graph.changes != start


def _check(graph: Rewriter, each: Pass, verb: str, invariants: Sequence[Invariant]) -> None:
    for invariant in invariants:
        if not invariant.holds(graph):
            raise _failure(graph, each, f"it {verb} that {invariant.claim}")


def _failure(graph: Rewriter, each: Pass, cause: str) -> GraphError:
    return GraphError(
        f"the pass {each.name} failed on graph {graph.source.name!r}: {cause}. Check the model, "
        "or plan it as it is written with --target plain.",
        code="pass-failed",
    )


class Rule(NamedTuple):
    kinds: Sequence[str]
    apply: Callable[[Any, MutableNode], None]


def on(*kinds: str) -> Callable[[Callable[[Any, MutableNode], None]], Rule]:
    """Makes a function the rule for each node of these kinds."""
    return lambda function: Rule(kinds, function)


def sweep(*rules: Rule) -> Pass:
    """One pass through the graph, which tries the rules at each node."""
    kinds = {kind for rule in rules for kind in rule.kinds}

    def run(graph: Rewriter) -> None:
        if any(graph.kinds[kind] for kind in kinds):
            for node in [node for node in graph.order() if graph.is_a(node, kinds)]:
                for rule in rules:
                    if node.kind in rule.kinds and node in graph.nodes and node.writes:
                        rule.apply(graph, node)

    return Pass("+".join(rule.apply.__name__ for rule in rules), run)


def operand_orders(node: MutableNode) -> list[list[Tensor]]:
    """Its inputs, and for a commutative operator also the other way round."""
    return [node.reads, node.reads[::-1]] if node.kind in _COMMUTATIVE else [node.reads]


class Match(NamedTuple):
    nodes: list[MutableNode]
    """Ends with the one that was asked about."""
    tensors: dict[str, Tensor]


def match(graph: Rewriter, last: MutableNode, *patterns: Pattern) -> Match | None:
    """The first way that a pattern ends at this node, with no result on the way used elsewhere."""
    for pattern in patterns:
        for found in _matches(graph, last.y, pattern, Match([], {})):
            nodes = list(dict.fromkeys(found.nodes))
            inner = [tensor for node in nodes[:-1] for tensor in node.writes]
            if all(t not in graph.outputs and set(graph.consumers[t]) <= set(nodes) for t in inner):
                return Match(nodes, found.tensors)
    return None


def _matches(graph: Rewriter, tensor: Tensor, pattern: Pattern, so_far: Match) -> Iterator[Match]:
    if isinstance(pattern, str):
        if so_far.tensors.get(pattern, tensor) is tensor:
            yield Match(so_far.nodes, {**so_far.tensors, pattern: tensor})
    elif isinstance(pattern, float):
        value = graph.scalar(tensor)
        if value is not None and math.isclose(value, pattern, rel_tol=1e-5):
            yield so_far
    elif (node := graph.producer(tensor, pattern[0])) and len(node.reads) >= len(pattern) - 1:
        for reads in operand_orders(node):
            found = [so_far]
            for read, part in zip(reads, pattern[1:]):
                found = [more for each in found for more in _matches(graph, read, part, each)]
            yield from (Match([*each.nodes, node], each.tensors) for each in found)
