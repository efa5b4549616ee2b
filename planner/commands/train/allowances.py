"""Bounds on what a transformer's training step holds beyond its graph."""

from collections import Counter
from collections.abc import Iterator

from liverange.analysis.usage import Usage
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.gemma4 import SharingAttention
from liverange.ir.ops.kernels.collectives import AllToAll
from liverange.jobs.job import Allowance

ASSUMED_IMBALANCE = 1.5
"""A published Mixtral 8x7B run under Megatron-LM took as much as an imbalance of 1.35 would."""


def allowances(model: Architecture, setup: TrainingSetup, usage: Usage) -> Iterator[Allowance]:
    if setup.ep > 1 and setup.imbalance == 1:
        yield Allowance(_for_uneven_routing(usage), "uneven routing")
    if setup.has_fsdp or (setup.engine and setup.zero == 3):
        # It is loaded and gathered whole, and shards can pin the block that it came in.
        yield Allowance(4 * model.vocab * model.hidden, "the whole embedding", is_block=True)
    elif setup.code.kernels == "transformers" and setup.replicas > 1:
        yield Allowance(0, "gradient buckets", is_block=True)
    is_checkpointed = setup.kernels == "transformers" and setup.recompute in ("full", "auto")
    if is_checkpointed and model.blocks_of(SharingAttention):
        yield Allowance(2 * _recomputed_attention(usage), "two layers' shared keys and values")


def for_padding(usage: Usage, is_checkpointed: bool) -> int:
    """What a mask would add to a trace's sdpa: its additive copy, and keys and values for every
    head. Each layer saves those, unless it is checkpointed."""
    sizes, mask = [], 0
    for node in usage.trace.steps:
        if node.phase == "forward" and node.op.name.startswith("_scaled_dot_product"):
            q, k, v = node.reads[:3]
            rows, heads, tokens, _ = q.shape
            mask = usage.number(rows * tokens * k.shape[2]) or 0
            repeated = rows * (heads - k.shape[1]) * k.shape[2] * (k.shape[3] + v.shape[3])
            sizes.append((mask + (usage.number(repeated) or 0)) * q.dtype.bits // 8)
    return mask + (max(sizes, default=0) if is_checkpointed else sum(sizes))


def _for_uneven_routing(usage: Usage) -> int:
    """By how much the peak rises if every tensor with a row for each routed token grows."""
    nodes = usage.lifetimes.graph.nodes
    rows = {node.op.attrs["rows"] for node in nodes if isinstance(node.op, AllToAll)}
    routed = [
        buffer
        for buffer in usage.trace.transients
        if not rows.isdisjoint((buffer.tensors[0].type.known_shape or ())[:1])
    ]
    steps = zip(usage.resident_timeline or (), usage.timeline(routed) or ())
    peak = max((live + int(own * (ASSUMED_IMBALANCE - 1)) for live, own in steps), default=0)
    return peak - (usage.peak or 0)


def _recomputed_attention(usage: Usage) -> int:
    """The most that one layer's attention and its norm save when they are recomputed.

    Gemma 4 keeps the shared keys and values in a dict, and with them the graph that made them.
    """
    trace, blocks, sizes = usage.trace, usage.lifetimes.graph.blocks, Counter[str]()
    for buffer in trace.transients:
        phases = trace.steps[buffer.first].phase, trace.steps[buffer.last].phase
        if phases == ("recompute", "backward") and "attention" in buffer.scope:
            sizes[blocks.of(buffer.scope)] += usage.number(buffer.size) or 0
    return max(sizes.values(), default=0)
