"""Every rank of a sharded model runs in numpy, and together they get the unsharded gradients."""

import itertools
from functools import cache

import numpy as np
import pytest

from liverange.frontends.transformer.blocks.delta import DeltaNet
from liverange.frontends.transformer.blocks.mamba import Mamba2

from support.interpreter import Run
from support.tiny_models import FAMILIES, SIZES, stages_of, whole_feed


def side_by_side(block):
    """The widths of what lies in one matrix of a recurrent block."""
    if isinstance(block, Mamba2):
        channels = [block.width, *[block.groups * block.state_dim] * 2]
        return {"convolution": channels, "in": [block.width, *channels, block.heads]}
    channels = [*[block.key_heads * block.key_dim] * 2, block.heads * block.value_dim]
    fused = {"qkvz": [*channels, channels[2]], "ba": [block.heads] * 2}
    return {"convolution": channels, "qkv": channels, **fused}


def own_part(parameter, model, rank, ranks):
    """The index of a rank's part. A fused matrix is cut within each of those that it stands for."""
    whole, own = parameter.shape, parameter.tensor.shape
    if whole == own:
        return ...
    (axis,) = (i for i in range(len(whole)) if whole[i] != own[i])
    name, units, counts = parameter.tensor.name, 1, [whole[axis]]
    block = model.layers[int(name.split(".")[1]) if name.startswith("layers.") else 0].mixer
    if isinstance(block, DeltaNet | Mamba2) and axis == 0:
        counts = side_by_side(block).get(name.split(".")[-2], counts)
    elif ".qkv." in name and axis == 0:
        units, counts = block.head_dim, [block.heads, block.kv_heads, block.kv_heads]
    elif (".k." in name or ".v." in name) and axis == 0:
        units, counts = block.head_dim, [block.kv_heads]
    elif "gate_up" in name:
        counts = [whole[axis] // 2] * 2
    taken = [
        start + rank * count // ranks + np.arange(max(count // ranks, 1))
        for start, count in zip(itertools.accumulate(counts, initial=0), counts)
    ]
    rows = (np.concatenate(taken)[:, None] * units + np.arange(units)).ravel()
    return (*[slice(None)] * axis, rows)


def run_everywhere(stages):
    """The loss, and each gradient put together from the ranks and stages that have some of it."""
    model, setup = stages[0].model.architecture, stages[0].setup
    by_stage = [stage.passes_without({}, setup.recompute) for stage in stages]
    chunks = [chunk for same_turn in zip(*by_stage) for chunk in same_turn]
    ranks, mailbox = range(setup.tp), []
    runs = []
    for chunk in chunks:
        whole = whole_feed(chunk.parameters) | {
            tensor.name: np.zeros(0) for tensor in chunk.graph.inputs if tensor.shape == (0,)
        }
        feeds = [
            whole
            | {
                p.tensor.name: whole[p.tensor.name][own_part(p, model, rank, setup.tp)]
                for p in chunk.parameters
            }
            for rank in ranks
        ]
        runs.append(Run(chunk.graph, feeds, SIZES, mailbox).through("forward"))
    gradients = {}
    for chunk, run in reversed(list(zip(chunks, runs))):
        run.through("recompute", "backward")
        for parameter in (p for p in chunk.parameters if p.tensor in chunk.gradients):
            parts = run.values[chunk.gradients[parameter.tensor]]
            total = gradients.setdefault(parameter.tensor.name, np.zeros(parameter.shape))
            if parameter.shape == parameter.tensor.shape:  # Each rank steps its own copy.
                assert all(np.allclose(part, parts[0]) for part in parts), parameter.tensor.name
                parts = parts[:1]
            for rank, part in enumerate(parts):
                total[own_part(parameter, model, rank, setup.tp)] += part
    assert not mailbox
    return runs[-1][chunks[-1].graph.outputs[0]], gradients


@cache
def unsharded(family, layers, **options):
    return run_everywhere(stages_of(family, {"num_hidden_layers": layers}, **options))


def expect_unsharded(family, layout, layers=2, **options):
    loss, expected = unsharded(family, layers, **options)
    stages = stages_of(family, {"num_hidden_layers": layers}, **layout, **options)
    found_loss, found = run_everywhere(stages)
    assert found_loss == pytest.approx(loss)
    assert found.keys() == expected.keys()
    for name, grad in expected.items():
        assert np.allclose(found[name], grad, rtol=1e-6, atol=1e-9), name


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_tensor_and_sequence_parallelism(family, split):
    kernels = (
        "megatron" if family in ("gpt2", "llama", "mixtral", "qwen3_5_text") else "transformers"
    )
    layers = 4 if family in ("nemotron_h", "gemma4_text") else 2
    expect_unsharded(family, {"tp": 2, "sequence_parallel": split}, layers, kernels=kernels)


def test_fewer_kv_heads_than_ranks():
    expect_unsharded("llama", {"tp": 4}, attention="eager")


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_adapters(family, split):
    expect_unsharded(family, {"tp": 2, "sequence_parallel": split}, lora=2, lora_targets="all")


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_recomputation_and_a_chunked_loss_on_split_sequences(recompute):
    layout = {"tp": 2, "sequence_parallel": True, "recompute": recompute, "loss_chunks": 2}
    expect_unsharded("gpt2", layout, kernels="megatron", attention="eager")


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("gpt2", {"pp": 3}),
        ("llama", {"pp": 2, "interleave": 2, "microbatches": 2, "recompute": "full"}),
        ("gemma2", {"pp": 2, "tp": 2, "sequence_parallel": True}),
    ],
    ids=str,
)
def test_pipeline_stages(family, layout):
    expect_unsharded(family, layout, layers=4)
