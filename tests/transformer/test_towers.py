"""Towers are resident, and one of unknown size makes a plan a lower bound."""

import pytest

import liverange as lr
from liverange.frontends.transformer.config import presets

from support.textbook import train

TEXT = presets()["tiny"]


# Counted by transformers 5.27 on the meta device, at each class's defaults.
@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ({"model_type": "llava"}, 324_487_168),
        ({"model_type": "llava_next"}, 324_491_264),
        ({"model_type": "voxtral"}, 662_134_784),
        ({"model_type": "mistral3"}, 428_472_320),
        ({"model_type": "gemma3"}, 94_654_464),
        ({"model_type": "gemma4"}, 0),
        ({"model_type": "gemma4", "vision_config": {}, "audio_config": {}}, 477_497_632),
        ({"model_type": "qwen2_5_vl"}, 3_083_025_152),
        ({"model_type": "qwen3_vl_moe"}, 566_949_104),
        ({"model_type": "qwen3_5_moe"}, 453_650_672),
        ({"model_type": "llama4"}, 455_178_240),
        ({"model_type": "kimi_k25"}, 471_143_920),
    ],
    ids=str,
)
def test_towers_are_in_the_weights_and_not_in_the_parameters(keys, count):
    plan = lr.serve(keys | {"text_config": {}}, set={"num_hidden_layers": 2})
    assert plan.weight_bytes == 2 * (plan.parameters + count)
    assert plan.accuracy == "exact"


def test_training_holds_a_tower_without_gradients_or_state():
    config = {"model_type": "novel", "text_config": TEXT, "vision_config": {}}
    alone = train(TEXT, batch=1, seq=8)
    both = train(config, batch=1, seq=8, set={"vision_parameters": 1000})
    assert (
        both.peak_bytes - alone.peak_bytes == both.parameter_bytes - alone.parameter_bytes == 2000
    )
    assert (both.parameters, both.accuracy) == (alone.parameters, "exact")


@pytest.mark.parametrize(
    ("ask", "options"),
    [
        (lr.train, {"dp": 2, "zero": 3}),
        (lr.train, {"pp": 2}),
        (lr.serve, {}),
        (lr.serve, {"kernels": "vllm", "utilization": 0.9}),
    ],
)
def test_a_tower_of_unknown_size_never_gives_a_fit(ask, options):
    config = {"model_type": "novel", "text_config": TEXT, "speech_config": {"hidden_size": 8}}
    plan = ask(config, batch=1, seq=8, device="l4", **options)
    assert (plan.accuracy, plan.fits) == ("lower_bound", None)
    assert "--set speech_parameters=N" in " ".join(plan.warnings)
    assert "at least" in str(plan)
