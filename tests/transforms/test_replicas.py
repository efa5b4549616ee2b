"""Ranks with other data, other tokens or other experts together take the step of one device."""

import numpy as np
import pytest

from liverange.ir.tensors import Role
from liverange.support.errors import UsageError

from support.interpreter import Run, finite_difference
from support.random_transformers import WHOLE_CONTEXT
from support.tiny_models import FAMILIES, SIZES, stages_of, whole_feed

RANKS = 2
PLAIN = {"kernels": "megatron", "precision": "fp32"}


def passes_of(family, **options):
    (stage,) = stages_of(family, **PLAIN | options)
    return stage.passes_without({}, stage.setup.recompute)[0]


def on_one_device(family, **options):
    passes = passes_of(family, **options)
    run = Run(passes.graph, [whole_feed(passes.parameters)], SIZES).through()
    grads = {weight.name: run[grad] for weight, grad in passes.gradients.items()}
    return run[passes.graph.outputs[0]], grads


def split_data(feed, axis):
    parts = np.split(feed["input_ids"], RANKS, axis)
    return [feed | {"input_ids": part, "labels": part} for part in parts]


def expect_mean_of_ranks(family, passes, run):
    loss, expected = on_one_device(family)
    assert np.mean(run.values[passes.graph.outputs[0]]) == pytest.approx(loss)
    for parameter in passes.parameters:
        parts = run.values[passes.gradients[parameter.tensor]]
        total = sum(parts) if parts[0].shape == parameter.shape else np.concatenate(parts)
        assert np.allclose(total / RANKS, expected[parameter.tensor.name]), parameter.tensor.name


@pytest.mark.parametrize("family", [name for name in FAMILIES if name in WHOLE_CONTEXT])
def test_other_blocks_refuse_a_split_context(family):
    with pytest.raises(UsageError, match="--cp is planned only for full or sliding attention"):
        passes_of(family, cp=RANKS)


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in WHOLE_CONTEXT])
def test_context_parallelism(family, recompute):
    passes = passes_of(family, cp=RANKS, recompute=recompute)
    feeds = split_data(whole_feed(passes.parameters), axis=1)
    expect_mean_of_ranks(family, passes, Run(passes.graph, feeds, SIZES).through())


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "gpt_oss"])
def test_expert_parallelism(family):
    passes = passes_of(family, ep=RANKS, imbalance=RANKS)  # Room for any routing.
    feeds = split_data(whole_feed(passes.parameters), axis=0)
    for name in (p.tensor.name for p in passes.parameters if p.is_expert):
        for rank, feed in enumerate(feeds):
            feed[name] = np.split(feed[name], RANKS)[rank]
    expect_mean_of_ranks(family, passes, Run(passes.graph, feeds, SIZES | {"batch": 1}).through())


@pytest.mark.parametrize(
    ("zero", "offload"),
    [(0, "none"), (1, "none"), (2, "none"), (3, "none"), (2, "activations"), (3, "all")],
)
@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_a_step_of_zero_is_a_step_of_sgd(family, zero, offload):
    options = {"dp": RANKS, "zero": zero, "offload": offload, "optimizer": "sgd"}
    (stage,) = stages_of(family, **PLAIN, **options)
    graph, whole = stage.step.graph, whole_feed(stage.chunks[0].parameters)
    feeds = split_data(whole, axis=0)
    for tensor in (t for t in graph.resident if t.name not in whole):
        name = tensor.name.removesuffix(".shard")
        for rank, feed in enumerate(feeds):
            shards = np.split(whole[name].ravel(), RANKS) if name in whole else None
            feed[tensor.name] = shards[rank] if shards else np.zeros(tensor.shape)
    run = Run(graph, feeds, SIZES | {"batch": 1}).through()
    updates = [n for n in graph.nodes if n.op.name == "Update" and n.reads[0].role is Role.WEIGHT]
    stepped = {n.reads[0].name.removesuffix(".shard"): run.values[n.writes[0]] for n in updates}
    _, grads = on_one_device(family)
    assert stepped.keys() == grads.keys()
    for name, parts in stepped.items():
        for found in [np.concatenate(parts)] if zero == 3 else parts:
            assert np.allclose(found.ravel(), (whole[name] - RANKS * grads[name]).ravel()), name


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("kernels", ["transformers", "megatron"])
@pytest.mark.parametrize("family", FAMILIES)
def test_offloaded_activations_come_back(family, kernels, recompute):
    options = {"kernels": kernels, "attention": "eager"}
    _, expected = on_one_device(family, **options)
    _, found = on_one_device(family, **options, recompute=recompute, offload="activations")
    assert all(np.allclose(found[name], grad) for name, grad in expected.items())


def test_a_fused_linear_loss_has_the_plain_gradients():
    (loss, expected), (fused, found) = (on_one_device("llama", loss=k) for k in ("plain", "liger"))
    assert fused == pytest.approx(loss)
    assert all(np.allclose(found[name], grad) for name, grad in expected.items())


def test_megatrons_fused_gate_has_the_gradient_of_its_result():
    passes = passes_of("llama", framework="megatron")
    feed, name = whole_feed(passes.parameters), "layers.0.feed_forward.gate_up.weight"
    (grad,) = (g for weight, g in passes.gradients.items() if weight.name == name)
    found = Run(passes.graph, [feed], SIZES).through()[grad]
    change = finite_difference(passes.graph, feed, {name: found}, SIZES)
    assert change == pytest.approx((found**2).sum(), rel=1e-4)
