"""What a rewrite is, and the patterns by which it finds its nodes.

`("Mul", "x", ("Sigmoid", "x"))` matches `x * sigmoid(x)` with its operands either way round. A
string stands for any tensor, the same one wherever it recurs, and a number for a constant.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from liverange.ir.tensors import Tensor
from liverange.runtimes.onnxruntime.draft import Draft, Step

Pattern = Any
Pass = Callable[[Draft], None]
_COMMUTATIVE = ("Add", "Mul")


class Rule(NamedTuple):
    kinds: Sequence[str]
    apply: Callable[[Draft, Step], None]


def on(*kinds: str) -> Callable[[Callable[[Draft, Step], None]], Rule]:
    """Makes a function the rule for each step of these kinds."""
    return lambda function: Rule(kinds, function)


def sweep(*rules: Rule) -> Pass:
    """One pass through the graph, which tries the rules at each step."""
    kinds = {kind for rule in rules for kind in rule.kinds}

    def run(draft: Draft) -> None:
        if any(draft.kinds[kind] for kind in kinds):
            for step in [step for step in draft.order() if draft.is_a(step, kinds)]:
                for rule in rules:
                    if step.kind in rule.kinds and step in draft.steps and step.writes:
                        rule.apply(draft, step)

    return run


class Match(NamedTuple):
    steps: list[Step]
    """Ends with the one that was asked about."""
    tensors: dict[str, Tensor]


def match(draft: Draft, last: Step, *patterns: Pattern) -> Match | None:
    """The first way that a pattern ends at this step, with no result on the way used elsewhere."""
    for pattern in patterns:
        for found in _matches(draft, last.y, pattern, Match([], {})):
            steps = list(dict.fromkeys(found.steps))
            inner = [tensor for step in steps[:-1] for tensor in step.writes]
            if all(t not in draft.outputs and set(draft.readers[t]) <= set(steps) for t in inner):
                return Match(steps, found.tensors)
    return None


def _matches(draft: Draft, tensor: Tensor, pattern: Pattern, so_far: Match) -> Iterator[Match]:
    if isinstance(pattern, str):
        if so_far.tensors.get(pattern, tensor) is tensor:
            yield Match(so_far.steps, {**so_far.tensors, pattern: tensor})
    elif isinstance(pattern, float):
        value = draft.scalar(tensor)
        if value is not None and math.isclose(value, pattern, rel_tol=1e-5):
            yield so_far
    elif (step := draft.maker(tensor, pattern[0])) and len(step.reads) >= len(pattern) - 1:
        for reads in (step.reads, step.reads[::-1])[: 1 + (step.kind in _COMMUTATIVE)]:
            found = [so_far]
            for read, part in zip(reads, pattern[1:]):
                found = [more for each in found for more in _matches(draft, read, part, each)]
            yield from (Match([*each.steps, step], each.tensors) for each in found)
