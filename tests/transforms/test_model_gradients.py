"""Whole tiny transformers: true gradients, and the same ones however much is recomputed."""

import numpy as np
import pytest

from liverange.frontends.transformer.builder import build_forward
from liverange.transforms.training.min_cut import choices

from support.interpreter import Run, bound, finite_difference
from support.tiny_models import FAMILIES, SIZES, random_for, stages_of, whole_feed

DROPOUT = {"attn_pdrop": 0.2, "embd_pdrop": 0.2, "resid_pdrop": 0.2}
SETUPS = [
    *(
        (family, {}, {"kernels": kernels, "attention": attention})
        for family in FAMILIES
        for kernels in ("transformers", "megatron")
        for attention in ("eager", "flash")
    ),
    *((family, {}, {"precision": "autocast"}) for family in ("bert", "deepseek_v3", "gpt_oss")),
    ("gpt2", DROPOUT, {"attention": "eager", "precision": "autocast"}),
    ("gpt2", DROPOUT, {"attention": "eager", "kernels": "megatron"}),
    ("gpt2", {}, {"lora": 2, "lora_targets": "all"}),
    ("llama", {}, {"lora": 2, "lora_targets": "v,down", "weights": "nf4", "attention": "eager"}),
    ("gpt_oss", {}, {"lora": 2, "weights": "int8"}),
    ("gemma2", {}, {"loss_chunks": 3}),
    ("bert", {}, {"loss_chunks": 3, "kernels": "megatron", "precision": "autocast"}),
]


def gradients_of(stage, graph):
    """From the passes of a whole training step. The optimizer has nothing to add to them."""
    (chunk,) = stage.chunks
    run = Run(graph, [whole_feed(chunk.parameters)], SIZES).through()
    trained = (p.tensor for p in chunk.parameters if p.trainable)
    return {tensor.name: run[chunk.gradients[tensor]] for tensor in trained}


def expect_same(found, expected):
    assert found.keys() == expected.keys()
    for name, grad in expected.items():
        assert np.allclose(found[name], grad, rtol=1e-7, atol=1e-10), name


@pytest.mark.parametrize(("family", "keys", "options"), SETUPS, ids=str)
def test_gradients_are_finite_differences_with_and_without_recomputation(family, keys, options):
    (stage,) = stages_of(family, keys, **options)
    found = gradients_of(stage, stage.chunks[0].graph)
    forward = build_forward(stage.model.architecture, stage.model.recipe(stage.setup))
    direction = {name: random_for(f"along {name}", grad.shape) for name, grad in found.items()}
    expected = finite_difference(forward.graph, whole_feed(forward.parameters), direction, SIZES)
    assert sum((found[n] * direction[n]).sum() for n in found) == pytest.approx(expected, rel=1e-6)
    for recompute in ("selective", "full") if stage.setup.attention == "eager" else ("full",):
        graph = stage.passes_without({}, recompute)[0].graph
        assert any(node.phase == "recompute" for node in graph.nodes)
        expect_same(gradients_of(stage, graph), found)


@pytest.mark.parametrize(
    ("family", "keys", "options"),
    [
        ("gpt2", DROPOUT, {"attention": "eager", "kernels": "megatron"}),
        ("llama", {}, {"lora": 2, "weights": "nf4"}),
        ("gpt_oss", {}, {}),
    ],
    ids=str,
)
def test_every_choice_of_the_minimum_cut_gives_the_same_gradients(family, keys, options):
    (stage,) = stages_of(family, keys | {"num_hidden_layers": 1}, **options)
    graph = stage.chunks[0].graph
    expected = gradients_of(stage, graph)
    found = choices(graph, lambda size: bound(size, SIZES))
    assert len(found) > 2
    for choice in found:
        (passes,) = stage.passes_without({tensor: tensor for tensor in choice.dropped})
        expect_same(gradients_of(stage, passes.graph), expected)


@pytest.mark.parametrize(
    "family", ["gpt2", "llama", "phi3", "gpt_oss", "qwen3_next", "nemotron_h", "gemma4_text"]
)
def test_kernels_attentions_and_chunks_compute_one_function(family):
    norm = "rms" if family in ("qwen3_next", "gemma4_text") else None  # Kernels add no offset.
    (plain,) = stages_of(family, norm=norm, attention="eager")
    expected = gradients_of(plain, plain.chunks[0].graph)
    others = [{"attention": "flash"}, {"loss_chunks": 4}]
    if family != "gpt_oss":  # Its fused rotation has tables of another width.
        others.append({"kernels": "megatron", "attention": "eager"})
    for options in others:
        (stage,) = stages_of(family, norm=norm, **options)
        expect_same(gradients_of(stage, stage.passes_without({})[0].graph), expected)
