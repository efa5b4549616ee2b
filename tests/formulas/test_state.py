"""Parameter counts against published models, and state against the papers' own examples."""

import ast
from pathlib import Path

import pytest

from liverange import formulas
from liverange.formulas import Experts, Latent, Model

CLASSIC = {
    "gated": False,
    "norm_bias": True,
    "qkv_bias": True,
    "output_bias": True,
    "ffn_bias": True,
}
BASE = {"layers": 12, "hidden": 768, "heads": 12, "ffn": 3072, "tied": True, **CLASSIC}
SEVEN = {"layers": 32, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336}
LLAMA_3_8B = Model(**SEVEN, vocab=128256)

# The counts are those of the models' classes in transformers.
COUNTS = {
    "gpt2": (124_439_808, Model(**BASE, vocab=50257, positions=1024)),
    "bert-base": (
        109_514_298,
        Model(**BASE, vocab=30522, positions=512, token_types=2, masked_head=True, block="post"),
    ),
    "pythia-1.4b": (
        1_414_647_808,
        Model(layers=24, hidden=2048, heads=16, ffn=8192, vocab=50304, **CLASSIC),
    ),
    "llama-3-8b": (8_030_261_248, LLAMA_3_8B),
    "mixtral-8x7b": (
        46_702_792_704,
        Model(**SEVEN, vocab=32000, experts=Experts(count=8, per_token=2, ffn=14336)),
    ),
    "qwen2.5-7b": (
        7_615_616_512,
        Model(layers=28, hidden=3584, heads=28, kv_heads=4, ffn=18944, vocab=152064, qkv_bias=True),
    ),
    "qwen3-8b": (
        8_190_735_360,
        Model(**SEVEN | {"layers": 36, "ffn": 12288}, vocab=151936, qk_norm=True),
    ),
    "gemma-2-9b": (
        9_241_705_984,
        Model(
            **SEVEN | {"layers": 42, "hidden": 3584, "heads": 16, "head_dim": 256},
            vocab=256000,
            tied=True,
            block="sandwich",
        ),
    ),
    "deepseek-v3": (
        671_026_404_352,
        Model(
            **{"layers": 61, "hidden": 7168, "heads": 128, "head_dim": 192, "ffn": 18432},
            vocab=129280,
            latent=Latent(query_rank=1536, kv_rank=512, rotary_dim=64, value_dim=128),
            experts=Experts(
                count=256, per_token=8, ffn=2048, shared_ffn=2048, dense_layers=frozenset(range(3))
            ),
        ),
    ),
    "gpt-oss-20b": (
        20_914_757_184,
        Model(
            **{"layers": 24, "hidden": 2880, "heads": 64, "kv_heads": 8, "head_dim": 64},
            **{"ffn": 2880, "vocab": 201088, "qkv_bias": True, "output_bias": True, "sinks": True},
            experts=Experts(count=32, per_token=4, ffn=2880, bias=True),
        ),
    ),
}


@pytest.mark.parametrize("name", COUNTS)
def test_parameter_counts(name):
    count, model = COUNTS[name]
    assert formulas.parameters(model) == count


def test_adapters_have_rank_times_inputs_plus_outputs():
    square, narrow = 4096 + 4096, 4096 + 1024
    assert formulas.lora_parameters(LLAMA_3_8B, 16) == 32 * 16 * 2 * (square + narrow)
    assert formulas.lora_parameters(LLAMA_3_8B, 8, ["down"]) == 32 * 8 * (14336 + 4096)


@pytest.mark.parametrize(("zero", "gigabytes"), [(0, 120), (1, 31.4), (2, 16.6), (3, 1.9)])
def test_zero_gives_figure_1_of_its_paper(zero, gigabytes):
    """arXiv 1910.02054: 7.5 billion parameters on 64 devices."""
    state = formulas.model_state(7_500_000_000, dp=64, zero=zero)
    assert round(sum(state) / 1e9, 1) == gigabytes


@pytest.mark.parametrize(
    ("options", "state"),
    [
        ({}, (1600, 1600, 9600)),
        ({"precision": "bf16"}, (1600, 1600, 3200)),
        ({"precision": "autocast"}, (3200, 3200, 6400)),
        ({"optimizer": "adamw8bit", "fp32_gradients": True}, (1600, 3200, 4800)),
        ({"precision": "fp32", "optimizer": "sgd"}, (3200, 3200, 0)),
        ({"tp": 4, "pp": 2}, (200, 200, 1200)),
        ({"in_experts": 400, "ep": 4, "dp": 8}, (1000, 1000, 6000)),
        ({"in_experts": 400, "ep": 4, "dp": 8, "zero": 1}, (1000, 1000, 1200)),
        ({"adapters": 10, "frozen_bits": 4}, (420, 20, 120)),
    ],
)
def test_the_state_of_800_parameters(options, state):
    assert formulas.model_state(800, **options) == state


def test_serving_llama_3_8b():
    assert formulas.serving_weights(8_030_261_248, bits=4, tp=2) == 2_007_565_312
    assert formulas.kv_cache(tokens=1, layers=32, kv_heads=8, head_dim=128) == 128 * 1024
    assert formulas.prefill_activations(tokens=4096, hidden=4096, ffn=14336) == 224 * 2**20
    assert formulas.prefill_activations(tokens=4096, hidden=4096, ffn=14336, tp=8) == 128 * 2**20


def test_impossible_numbers_are_refused():
    with pytest.raises(ValueError, match="head_dim"):
        Model(layers=1, hidden=10, heads=3, ffn=4, vocab=5)
    with pytest.raises(ValueError, match="ep must divide dp"):
        formulas.model_state(800, ep=4, dp=2)
    with pytest.raises(ValueError, match="target"):
        formulas.lora_parameters(LLAMA_3_8B, 8, ["query"])


def test_the_formulas_import_nothing_from_the_graph_side():
    imported = set()
    for path in Path(formulas.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                imported.add("liverange" if node.level else node.module)
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
    ours = {name for name in imported if name.startswith("liverange")}
    assert ours
    assert all(name.startswith("liverange.formulas") for name in ours)
