"""No byte is unexplained, whatever the family and the options."""

import random

import pytest

import liverange as lr
from liverange.frontends.transformer.families import base as families

from support.random_transformers import (
    FAMILIES,
    WHOLE_CONTEXT,
    random_config,
    random_serving,
    random_training,
)
from support.slow import mostly_slow


def unexplained(result):
    assert all(d.what and d.bytes for row in result.rows for d in row.differences)
    return {row.name: row.unexplained_bytes for row in result.rows if row.unexplained_bytes}


def test_the_random_configs_have_every_family():
    assert {families.known_families()[name] for name in FAMILIES} == set(
        families.known_families().values()
    )


@pytest.mark.parametrize("family", mostly_slow(FAMILIES))
def test_random_training_steps_agree(family):
    rng = random.Random(family)
    for _ in range(12):
        config = random_config(rng, family, most_layers=4)
        options = random_training(rng, config)
        result = lr.check(config, **options)
        assert unexplained(result) == {}, (config, options)
        assert "lora" in options or "frozen weights" not in str(result)


@pytest.mark.parametrize("family", mostly_slow(FAMILIES))
def test_split_contexts_and_offloading_agree(family):
    rng = random.Random(f"{family} offloaded")
    for _ in range(6):
        config = random_config(rng, family, most_layers=5)
        options = random_training(rng, config)
        kinds = ["optimizer", "activations", *["parameters"] * (options["zero"] == 3)]
        options["offload"] = rng.sample(kinds, rng.randint(0, len(kinds)))
        options["cp"] = rng.choice([2, 3]) if options["attention"] == "flash" else 1
        options["cp"] = 1 if family in WHOLE_CONTEXT else options["cp"]
        assert unexplained(lr.check(config, **options)) == {}, (config, options)


def test_what_has_no_closed_form_is_refused_or_left_out():
    with pytest.raises(lr.UsageError, match="no terms for --framework trainer"):
        lr.check("tiny", batch=1, seq=8, framework="trainer")
    sizes = {"batch": 1, "attention": "sdpa", "set": {"num_hidden_layers": 1, "sliding_window": 8}}
    short, long = (lr.check("mistral-7b", seq=seq, **sizes) for seq in (7, 8))
    assert {row.name for row in short.rows} - {row.name for row in long.rows} == {
        "layer_activations",
        "other_activations",
    }
    assert "Not checked: layer_activations, other_activations" in long.warnings[0]


@pytest.mark.parametrize("family", mostly_slow(FAMILIES))
def test_random_prefill_steps_agree(family):
    rng = random.Random(family)
    for _ in range(16):
        config = random_config(rng, family, most_layers=3)
        options = random_serving(rng, config)
        assert unexplained(lr.check(config, serve=True, **options)) == {}, (config, options)


def test_an_interleaved_stage_is_planned_when_its_heavier_chunk_holds_most():
    """Below the first adapter nothing is kept, so the first chunk is lighter than the second."""
    layout = {"pp": 2, "interleave": 2, "microbatches": 8, "set": {"num_hidden_layers": 4}}
    assert (
        unexplained(lr.check("tiny", batch=1, seq=16, lora=2, lora_targets="down", **layout)) == {}
    )


@pytest.mark.parametrize("seed", range(8))
def test_interleaved_chunks_of_unlike_layers_agree(seed):
    rng = random.Random(seed)
    config = random_config(rng, "deepseek_v3") | {
        "num_hidden_layers": 5,
        "first_k_dense_replace": 2,
    }
    layout = {"pp": 2, "interleave": 2, "microbatches": 8, "schedule": "1f1b"}
    assert unexplained(lr.check(config, **random_training(rng, config) | layout)) == {}


def test_a_new_family_gets_rows_for_parameters_and_state_and_says_what_it_lacks():
    served = lr.check("qwen3-next-80b-a3b", serve=True, batch=1, seq=4096)
    # transformers' own count and cache, from a model without weights.
    expected = {"weights": 2 * 79_674_391_296, "kv_cache": 178_520_064}
    assert {row.name: row.formula_bytes for row in served.rows[1:]} == expected
    assert served.agrees
    assert "Not checked: prefill_activations" in served.warnings[0]
    trained = lr.check("qwen3-next-80b-a3b", batch=1, seq=64, lora=8)
    assert [row.name for row in trained.rows] == ["whole_model_in_16_bits"]
    assert "parameters, gradients" in trained.warnings[0]


def test_a_tower_is_a_named_difference():
    row = lr.check("gemma-3-4b", serve=True, batch=1, seq=64).rows[0]
    assert [(d.what, d.bytes) for d in row.differences] == [
        ("the vision and audio towers", 2 * 419_816_304)
    ]


def test_llamas_differences_are_what_its_kernels_keep():
    result = lr.check("llama-3-8b", batch=1, seq=4096)
    row = next(row for row in result.rows if row.name == "layer_activations")
    tokens, hidden = 32 * 4096, 4096
    assert result.agrees
    assert row.formula_bytes == 24_696_061_952
    assert {d.what: d.bytes for d in row.differences} == {
        "RMSNorm keeps its input in fp32": 2 * tokens * hidden * (4 - 2),
        "RMSNorm's normalised values, before its weight": 2 * tokens * hidden * 2,
        "narrower grouped-query keys and values": -2 * tokens * (32 - 8) * 128 * 2,
        "no dropout, so no masks": -2 * tokens * hidden,
        "flash attention's log-sum-exp": tokens * 32 * 4,
        "norm statistics": 2 * tokens * 4,
    }


def test_the_papers_gpt_differs_only_by_norm_statistics():
    result = lr.check("gpt2", batch=8, seq=1024, kernels="megatron", attention="eager")
    row = next(row for row in result.rows if row.name == "layer_activations")
    assert row.formula_bytes == 8_606_711_808
    assert [(d.what, d.bytes) for d in row.differences] == [("norm statistics", 24 * 8192 * 8)]
    assert result.agrees
