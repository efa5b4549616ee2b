"""A folded graph gives the trace of the whole one, to the byte and to the name."""

import random
from dataclasses import replace

import pytest

import liverange as lr
from liverange.analysis.analyzer import Analyzer
from liverange.ir.blocks import Blocks
from liverange.runtimes.registry import PLAIN

from support.slow import mostly_slow
from support.textbook import train
from support.tiny_models import FAMILIES, config_of

TRAINING = {
    "precision": ["fp32", "bf16", "autocast", "mixed"],
    "kernels": ["transformers", "megatron"],
    "attention": ["eager", "flash"],
    "recompute": ["none", "selective", "full"],
    "loss_chunks": [1, 1, 2],
    "optimizer_impl": ["loop", "foreach", "fused"],
    "tp": [1, 2],
    "sequence_parallel": [False, True],
    "dp": [1, 2],
    "zero": [0, 1, 2, 3, 3],
    "lora": [0, 0, 2],
    "microbatches": [2, 4],
    "pp": [1, 1, 2],
}
ALTERNATING = ("llama4_text", "qwen3_next", "qwen3_5_text", "nemotron_h")
SERVING = {"kernels": ["transformers", "vllm"], "weights": [None, "nf4"], "pp": [1, 2]}


def described(trace):
    steps = [(trace.name_at(i), trace.scope_at(i), n.phase) for i, n in enumerate(trace.steps)]
    buffers = [(b.first, b.last, b.name, b.scope, b.role, b.size) for b in trace.buffers]
    made = [b.name for b in trace.buffers if not b.resident and "waiting" not in b.name]
    return steps, sorted(buffers, key=lambda buffer: buffer[:3]), made


@pytest.mark.parametrize("seed", mostly_slow(range(60)))
def test_the_trace_is_that_of_the_whole_graph(seed):
    draw = random.Random(seed)
    family = list(FAMILIES)[seed % len(FAMILIES)]
    serves = seed % 7 == 0 and family != "bert"
    options = {name: draw.choice(of) for name, of in (SERVING if serves else TRAINING).items()}
    if not serves and options["pp"] == 1:
        options["microbatches"] = draw.choice([1, 2])
    period = 2 if "sliding_window" in FAMILIES[family] or family in ALTERNATING else 1
    layers = options["pp"] * (period * draw.choice([5, 6]) + draw.choice([0, 1]))
    keys = {"num_hidden_layers": layers}
    if family == "nemotron_h":
        keys["hybrid_override_pattern"] = draw.choice(["ME", "M*"]) * layers
    if family == "gemma4_text":  # A layer with an input of its own is like no other.
        keys |= {"layer_types": ["sliding_attention", "full_attention"] * layers}
        keys |= {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
    config = config_of(family, keys)
    plan = (lr.serve if serves else lr.train)(config, batch=2, seq=4, **options)
    usage = plan.basis.usage
    assert len(usage.lifetimes.steps) < len(plan.graph.nodes)
    assert described(usage.trace) == described(usage.unfolded.trace)
    whole = lr.plan(plan.graph, usage.binding.values)
    assert (plan.total_bytes, plan.peak_step) == (whole.total_bytes, whole.peak_step)
    at = {"batch": 3, "seq": 7, "new_tokens": 2, "step_tokens": 5, "sampled": 2}
    assert eval(plan.peak_formula, dict(at)) == eval(whole.peak_formula, dict(at))


def skipping(names):
    """Each block reads the results of the two before it."""
    builder = lr.GraphBuilder()
    builder.blocks = names
    results = [builder.input("x", [8])] * 2
    results[1] = builder.apply("Relu", results[0])
    for name in names.names:
        with builder.inside(name):
            results.append(builder.apply("Add", *results[-2:]))
    return builder.build(builder.apply("Relu", results[-1]))


def test_blocks_that_reach_past_their_neighbours_are_planned_whole():
    names = [f"block.{i}" for i in range(7)]
    whole = skipping(Blocks(tuple(names)))
    short = replace(skipping(Blocks.folded(names, [0] * 7)), unfolded=lambda: whole)
    usage = Analyzer(short, PLAIN).usage({})
    assert usage.lifetimes.graph is whole
    assert usage.peak == 3 * 8 * 4


def test_the_period_that_spares_most_is_taken():
    kinds = ["dense", *["local", "local", "global"] * 6]
    blocks = Blocks.folded([str(i) for i in range(len(kinds))], kinds)
    assert blocks.names == ("0", "1", "2", "3", "4", "5", "6", "16", "17", "18")
    assert sum(map(blocks.copies, blocks.names)) == len(kinds)


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_layers_that_read_one_layers_keys_have_the_whole_graphs_peak(recompute):
    keys = {"num_hidden_layers": 14, "layer_types": ["sliding_attention", "full_attention"] * 7}
    keys |= {"num_kv_shared_layers": 12, "hidden_size_per_layer_input": 0}
    plan = train(config_of("gemma4_text", keys), batch=2, seq=4, recompute=recompute)
    assert plan.peak_bytes == lr.plan(plan.graph, plan.dims).peak_bytes
