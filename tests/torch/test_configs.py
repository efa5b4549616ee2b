"""Configs of no built-in family, and built-in families beside transformers' own code."""

import pytest
import torch

import liverange as lr
from liverange.frontends.transformer.net import Net

from support.torch_models import built, config, tokens
from support.torch_runs import LiveBytes, training_peak

STARCODER = config(
    "starcoder2", num_key_value_heads=2, sliding_window=48, bos_token_id=0, eos_token_id=0
)
_HYBRID = {"num_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "linear_num_value_heads": 2}
_HYBRID |= {"linear_num_key_heads": 2, "mamba_ssm_dtype": "float32"}


@pytest.mark.parametrize("seq", [40, 100])
def test_serving_has_the_models_own_cache(seq):
    model, ids = built(STARCODER, dtype=torch.bfloat16).eval(), tokens(3, seq)
    with LiveBytes([*model.parameters(), *model.buffers()], ids) as live, torch.no_grad():
        model(ids, use_cache=True, logits_to_keep=1)
    plan = lr.serve(STARCODER, batch=3, seq=seq, backend="cpu")
    a_token = 5 * 2 * 2 * 16 * 2  # Layers, keys and values, heads, their width, bytes.
    assert plan.kv_cache_bytes == 3 * min(seq, 47) * a_token + 5 * 8  # And each window's size.
    assert plan.kv_bytes_per_token == a_token
    assert plan.peak_bytes == pytest.approx(live.peak, rel=0.001)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_next"])
def test_a_trace_gives_the_cache_and_the_pool_of_the_built_in_family(family):
    keys = config(family, num_key_value_heads=2, max_position_embeddings=512)
    keys |= {"mistral": {"sliding_window": 48}, "qwen3_next": _HYBRID}.get(family, {})
    asked = {"batch": 2, "seq": 256, "budget": "4GiB", "sizes": "fixed"}
    ours, traced = (lr.serve(keys, trace=trace, **asked) for trace in (False, True))
    assert traced.kv_bytes_per_token == ours.kv_bytes_per_token
    assert traced.kv_capacity_tokens == pytest.approx(ours.kv_capacity_tokens, rel=0.01)
    held = traced.weight_bytes + traced.kv_cache_bytes
    assert held < traced.decode_peak_bytes < 1.02 * ours.decode_peak_bytes
    asked |= {"kernels": "vllm", "max_seqs": 8}
    ours, traced = (lr.serve(keys, trace=trace, **asked) for trace in (False, True))
    assert traced.weight_bytes == pytest.approx(ours.weight_bytes, rel=0.02)
    assert 0.97 < traced.max_concurrency / ours.max_concurrency < 1.01


def test_a_traced_hybrid_model_can_be_split_over_devices():
    keys = {"model_type": "lfm2", "hidden_size": 256, "vocab_size": 1024, "num_hidden_layers": 4}
    keys |= {"num_attention_heads": 4, "num_key_value_heads": 2, "full_attn_idxs": [1, 3]}
    asked = {"kernels": "vllm", "batch": 1, "seq": 64, "device": "l4-24gb"}
    whole, split = (lr.serve(keys, tp=tp, **asked) for tp in (1, 2))
    assert "keep a state for each sequence" in " ".join(str(split).split())
    assert 0.5 <= split.weight_bytes / whole.weight_bytes < 0.7  # Each has the rotary table.


def test_fit_lays_out_a_traced_model():
    asked = {"seq": 128, "allocator": "none", "overhead": 0}
    whole = lr.train(STARCODER, batch=4, **asked).peak_bytes
    found = lr.fit(STARCODER, devices=2, global_batch=8, budget=whole - 1, **asked)
    best = found.layouts[0].options
    assert (best["framework"], best["dp"], best["batch"] * best["microbatches"]) == (
        "trainer",
        2,
        4,
    )
    for layout in found.layouts:
        plan = lr.train(STARCODER, budget=whole - 1, **asked, **layout.options)
        assert plan.fits and plan.peak_bytes == layout.peak_bytes
    assert "--microbatches" in str(found)


def test_an_image_model_gets_images():
    keys = config("vit", image_size=32, patch_size=8, num_labels=7)
    model = built(keys, "AutoModelForImageClassification")
    inputs = {"pixel_values": torch.zeros(9, 3, 32, 32), "labels": torch.zeros(9, dtype=torch.long)}
    plan = lr.train(keys, batch=9, precision="fp32", backend="cpu")
    assert plan.parameters == model.num_parameters()
    assert plan.peak_bytes == pytest.approx(training_peak(model, inputs), rel=0.003)


def test_no_code_that_a_config_names_is_run(tmp_path):
    named = {
        "auto_map": {"AutoModelForCausalLM": "code.Model"},
        "attn_implementation": "some/kernel",
    }
    with pytest.raises(lr.UsageError, match="No repository's code is run"):
        lr.load({"model_type": "unheard_of", **named})
    assert lr.load(STARCODER | named, set={"num_hidden_layers": "1"}).blocks.repeats == ()


@pytest.mark.parametrize("options", [{"chunk": 4}, {"weights": "int4"}, {"tp": 2}])
def test_serving_refuses_by_name(options):
    with pytest.raises(lr.UsageError, match=f"--{next(iter(options))} "):
        lr.serve(STARCODER, batch=1, seq=8, **options)


def test_a_built_in_family_agrees_with_a_trace_unless_the_builder_is_wrong(monkeypatch):
    keys = config("llama", hidden_size=256, intermediate_size=1024, num_key_value_heads=2)
    sizes = {"batch": 4, "seq": 256}
    check = lr.check(keys, trace=True, **sizes)
    assert check.agrees and "saved in layer 0 and 4 alike" in str(check)
    assert lr.check(keys, trace=True, serve=True, **sizes).agrees
    monkeypatch.setattr(Net, "norm", lambda self, name, x, *_, **__: x)
    assert not lr.check(keys, trace=True, **sizes).agrees


@pytest.mark.parametrize("preset", ["qwen3-vl-4b", "deepseek-v2-lite", "gpt-oss-20b"])
def test_a_preset_is_the_same_model_to_transformers(preset):
    sizes = {"batch": 2, "seq": 128, "set": {"num_hidden_layers": 2}}
    assert lr.check(preset, trace=True, serve=True, **sizes).rows[0].unexplained_bytes == 0


def test_quantised_weights_count_as_stored_and_leave_the_verdict_open():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    plain = {"model_type": "llama", "num_hidden_layers": 6, "vocab_size": 64, **sizes}
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    config = plain | {"quantization_config": scheme | {"dynamic": {r"-:.*layers\.3\.": {}}}}
    asked = {"batch": 1, "seq": 8, "trace": True, "budget": "8GB"}
    floats, quantised = lr.serve(plain, **asked), lr.serve(config, **asked)
    values = 5 * (4 * 128 * 128 + 3 * 128 * 256)  # Layer 3 stays in bf16.
    stored = values // 2 + values // 128 * (16 + 4) // 8  # A scale and a zero point for each group.
    assert floats.weight_bytes - quantised.weight_bytes == 2 * values - stored
    assert (floats.fits, quantised.fits) == (True, None)
    assert lr.serve(config, **asked, set={"quantization_config": "none"}).fits
    assert lr.serve(config, **asked, weights="bf16").weight_bytes == floats.weight_bytes
