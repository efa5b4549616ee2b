"""Whole training steps are well formed under ZeRO, pipelines and experts."""

import random

import pytest

from liverange.frameworks.libraries import has_liger
from liverange.frontends.transformer.config import read_architecture
from liverange.ir.tensors import Role

from support.tiny_models import FAMILIES, config_of, stages_of

CHOICES = {
    "precision": ["fp32", "bf16", "autocast", "mixed"],
    "kernels": ["transformers", "megatron"],
    "attention": ["eager", "flash"],
    "recompute": ["none", "selective", "full"],
    "loss_chunks": [1, 1, 2],
    "optimizer": ["adamw", "adamw8bit", "sgd"],
    "optimizer_impl": ["loop", "foreach", "fused"],
    "fp32_gradients": [False, True],
    "tp": [1, 2],
    "sequence_parallel": [False, True],
    "dp": [1, 2, 6],
    "zero": [0, 1, 2, 3, 3],
    "lora": [0, 0, 2],
    "schedule": ["1f1b", "gpipe"],
}
PIPELINES = [{}, {"microbatches": 3}, {"pp": 2}, {"pp": 2, "interleave": 2, "microbatches": 4}]
EXTRAS = [
    {},
    {"framework": "pytorch", "loss": "liger"},
    {"framework": "pytorch", "offload": "parameters,activations"},
    {"framework": "trainer", "loss": "liger", "optimizer": "paged_adamw8bit"},
    {"framework": "trainer", "precision": "fp16", "cp": 2},
    {"framework": "deepspeed", "offload": "optimizer"},
    {"framework": "deepspeed", "offload": "parameters"},
    {"framework": "megatron", "loss": "fused", "offload": "activations,optimizer"},
]


@pytest.mark.parametrize("seed", range(90))
def test_a_step_is_well_formed_and_updates_each_trained_weight_once(seed):
    draw = random.Random(seed)
    family = list(FAMILIES)[seed % len(FAMILIES)]
    options = {name: draw.choice(values) for name, values in CHOICES.items()}
    options |= draw.choice(PIPELINES)
    if "num_local_experts" in FAMILIES[family]:
        options["ep"] = draw.choice([1, 2])
    if options["lora"]:
        options["weights"] = draw.choice([None, "nf4"])
    options |= draw.choice(EXTRAS) if options["tp"] == 1 else {}
    if options.get("framework"):
        del options["kernels"]
    if "loss" in options or "cp" in options:
        options |= {"loss_chunks": 1, "attention": "flash"}
    if "parameters" in options.get("offload", ""):
        options["zero"] = 3
    if options.get("optimizer") == "paged_adamw8bit":
        options["zero"] = min(options["zero"], 2)  # It crashes on FSDP2.
    if options.get("loss") == "liger" and not has_liger(read_architecture(config_of(family))):
        del options["loss"]
    layers = 2 * options.get("interleave", 1)
    keys = {"num_hidden_layers": layers}
    if family == "gemma4_text":  # What its layers share cannot cross stages.
        keys |= {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    for stage in stages_of(family, keys, **options):
        graph = stage.step.graph
        graph.verify()
        defined = {*graph.inputs, *graph.resident}
        for node in graph.nodes:
            defined.update(node.writes)
            assert defined.issuperset(node.holds), node
        updates = (n.reads[0] for n in graph.nodes if n.op.name == "Update")
        updated = [t.name.removesuffix(".shard") for t in updates if t.role is Role.WEIGHT]
        trained = [p.tensor.name for c in stage.chunks for p in c.parameters if p.trainable]
        if updated == ["partition"]:  # DeepSpeed steps one flat buffer.
            assert stage.setup.framework == "deepspeed"
        else:
            assert sorted(updated) == sorted(trained)
