"""The minimum cut against every way of dropping a small layer's tensors, each really rewritten."""

import itertools
import random

import pytest

from liverange.analysis.aliasing import Storage
from liverange.analysis.liveness import Lifetimes
from liverange.ir.blocks import Blocks
from liverange.ir.builder import GraphBuilder
from liverange.ir.ops.base import make_op
from liverange.runtimes.pytorch.runtime import PYTORCH
from liverange.transforms.training.autodiff import differentiate
from liverange.transforms.training.min_cut import choices
from liverange.transforms.training.recompute import recompute

ROWS = 4


def random_layer(seed):
    """A joint graph, and the tensors inside its one layer."""
    draw, builder = random.Random(seed), GraphBuilder()
    builder.phase, builder.blocks = "forward", Blocks(("layers.0",))
    tensors = [builder.input("x", (ROWS, 3))]

    def product(x, **options):
        weight = builder.weight(f"w{len(builder.nodes)}", (x.shape[1], draw.choice([1, 3, 8])))
        return builder.apply("MatMul", x, weight, **options)

    with builder.inside("layers.0"):
        while len(tensors) < 7:
            x = draw.choice(tensors[-2:])
            kind = draw.choice(
                ["MatMul", "MatMul", "Mul", "Tanh", "Gelu", "FusedDropout", "Identity"]
            )
            if kind == "MatMul":
                tensors.append(product(x))
            elif kind == "Mul":
                alike = [t for t in tensors if t.shape[1] in (1, x.shape[1])]
                tensors.append(builder.apply("Mul", x, draw.choice(alike)))
            else:
                op = make_op("FusedDropout", rate=0.5, seed="") if kind == "FusedDropout" else kind
                tensors += builder.add(op, [x]).writes[:1]
        inside = [tensor for node in builder.nodes for tensor in node.writes]
        result = builder.apply(make_op("Concat", axis=1), *tensors[-2:])
    graph = builder.build(builder.apply("ReduceSum", result))
    return differentiate(graph, [*graph.inputs, *graph.resident])[0], inside


def kept_and_repeated(graph, dropped):
    """Bytes that wait for the backward pass, and work done again: FLOPs, and 1 for each node."""
    lifetimes = Lifetimes(Storage(recompute(graph, {t: t for t in dropped}), PYTORCH))
    end = sum(node.phase == "forward" for node in lifetimes.steps)
    kept = sum(buffer.size for buffer in lifetimes.buffers if buffer.first < end <= buffer.last)
    return kept, sum(n.op.flops(n) + 1 for n in lifetimes.steps if n.phase == "recompute")


@pytest.mark.parametrize("seed", range(25))
def test_the_choices_are_the_lower_hull_of_all_subsets(seed):
    graph, inside = random_layer(seed)
    views = [tensor for tensor in inside if graph.producers[tensor].op.view]
    owners = [tensor for tensor in inside if tensor not in views]
    subsets = (s for n in range(len(owners) + 1) for s in itertools.combinations(owners, n))
    points = {kept_and_repeated(graph, [*views, *subset]) for subset in subsets}
    before = kept_and_repeated(graph, views)
    for choice in choices(graph, int):
        after = kept_and_repeated(graph, choice.dropped)
        assert after[0] < before[0]
        best = min(kept * choice.price + work for kept, work in points)
        assert after[0] * choice.price + after[1] == best == before[0] * choice.price + before[1]
        before = after
    assert before == min(points)
