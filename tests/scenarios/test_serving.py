import json

import numpy as np
import pytest

import liverange as lr

from support.textbook import TENSORS_ONLY

GIB = 2**30
LLAMA = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 448,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 2000,
}
TOKEN = 2 * 4 * 2 * 16 * 2
MATRICES = 4 * (2 * 128 * 128 + 2 * 32 * 128 + 3 * 128 * 448)
OTHERS = 2 * 2000 * 128 + 9 * 128


# Measured with torch 2.13 and transformers 5.27 on the CPU.
@pytest.mark.parametrize(
    ("precision", "attention", "logits", "peak"),
    [
        ("fp32", "eager", "all", 28_718_656),
        ("bf16", "eager", "last", 28_519_744),
        ("bf16", "sdpa", "all", 6_398_272),
        ("bf16", "sdpa", "last", 6_008_128),
    ],
)
def test_prefill_needs_what_pytorch_was_measured_to(precision, attention, logits, peak):
    plan = lr.serve(
        LLAMA,
        batch=2,
        seq=384,
        precision=precision,
        attention=attention,
        logits=logits,
        sizes="fixed",
    )
    assert plan.peak_bytes == pytest.approx(peak, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, 3 * 100 * TOKEN),
        ({"kv_dtype": "fp8"}, 3 * 100 * TOKEN // 2),
        ({"kernels": "vllm"}, 3 * 112 * TOKEN),
        ({"tp": 2}, 3 * 100 * TOKEN // 2),
        ({"tp": 8}, 3 * 100 * TOKEN // 2),
        ({"pp": 2}, 3 * 100 * TOKEN // 2),
        ({"set": {"model_type": "mistral", "sliding_window": 30}}, 3 * 30 * TOKEN),
        ({"set": {"model_type": "gemma2", "sliding_window": 30, "head_dim": 16}}, 3 * 65 * TOKEN),
    ],
)
def test_the_cache_follows_the_architecture_and_the_layout(options, size):
    assert lr.serve(LLAMA, batch=3, seq=100, **options).kv_cache_bytes == size


def test_a_latent_cache_holds_one_short_vector_on_every_rank():
    plan = lr.serve("deepseek-v3", set={"num_hidden_layers": 4}, tp=8)
    assert plan.kv_bytes_per_token == 4 * (512 + 64) * 2


def test_a_chunk_bounds_the_activations_and_not_the_cache():
    step = {"batch": 4, "attention": "flash", "sizes": "fixed"}
    chunked, short = lr.serve(LLAMA, seq=4096, chunk=256, **step), lr.serve(LLAMA, seq=64, **step)
    assert chunked.activation_peak_bytes == short.activation_peak_bytes
    assert chunked.kv_cache_bytes == 64 * short.kv_cache_bytes
    assert chunked.decode_peak_bytes < chunked.peak_bytes


@pytest.mark.parametrize(
    ("quantization", "bits"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, 4 + 20 / 32),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4 + 32 / 64),
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, 8 + 32 / 256),
    ],
)
def test_a_configs_own_quantisation_is_honoured(quantization, bits):
    config = LLAMA | {"quantization_config": quantization}
    assert lr.serve(config).weight_bytes == MATRICES * bits / 8 + 2 * OTHERS
    assert lr.serve(config, weights="bf16").weight_bytes == 2 * (MATRICES + OTHERS)


def test_an_unknown_quantisation_is_not_guessed():
    with pytest.raises(lr.UsageError, match=r"hqq.*--weights"):
        lr.serve(LLAMA | {"quantization_config": {"quant_method": "hqq"}})


def test_the_table_and_the_frontier_give_the_last_values_that_fit():
    budget = 20_000_000

    def fits(batch, seq, **options):
        return lr.serve(LLAMA, batch=batch, seq=seq, **options).peak_bytes <= budget

    plan = lr.serve(LLAMA, batch=4, seq=256, budget=budget, **TENSORS_ONLY)
    assert [row.weights for row in plan.precisions] == ["fp32", "bf16", "fp8", "int8", "int4"]
    for row in plan.precisions:
        assert fits(row.max_batch, 256, weights=row.weights)
        assert not fits(row.max_batch + 1, 256, weights=row.weights)
        assert fits(4, row.max_seq, weights=row.weights)
        assert not fits(4, row.max_seq + 1, weights=row.weights)
    point = plan.frontier[1]
    assert fits(2, point.max_seq) and not fits(2, point.max_seq + 1)
    assert fits(2, point.max_seq_chunked, chunk=2048)
    assert not fits(2, point.max_seq_chunked + 1, chunk=2048)
    assert "context limit of 2,048" in str(plan)


def test_overhead_comes_off_a_pool_and_is_no_part_of_the_peak():
    def pool(overhead, batch=1):
        options = {"budget": "200MB", "utilization": 0.5, "overhead": overhead, "kernels": "vllm"}
        return lr.serve(LLAMA, batch=batch, seq=16, vllm_version="0.32", **options)

    tokens = pool(0).kv_capacity_tokens
    assert tokens - pool(1600 * TOKEN).kv_capacity_tokens == 1600
    assert 100_000_000 - 16 * TOKEN < pool(0).peak_bytes <= 100_000_000
    assert (pool(0, tokens // 16).fits, pool(0, tokens // 16 + 1).fits) == (True, False)
    assert pool("1GB").fits is False


def test_transformers_pads_a_batch_and_picks_the_attention():
    def peaks(batch):
        return [lr.serve(LLAMA, batch=batch, seq=2048, sizes=s).peak_bytes for s in (None, "fixed")]

    assert len(set(peaks(1))) == 1
    padded, plain = peaks(2)
    assert padded - plain > 2 * 2048 * 2048  # At least the mask, a byte for each pair of tokens.
    assert [lr.serve(m).settings["attention"] for m in (LLAMA, "gemma-2-2b")] == ["sdpa", "eager"]


def test_decoding_holds_the_copy_that_a_growing_cache_makes():
    plan = lr.serve(LLAMA, batch=1, seq=2048)
    keys = plan.kv_cache_bytes // (2 * LLAMA["num_hidden_layers"])
    assert (
        0.99 * keys < plan.decode_peak_bytes - plan.weight_bytes - plan.kv_cache_bytes < 1.1 * keys
    )


def test_an_encoder_has_no_cache():
    plan = lr.serve("bert-base", batch=2, seq=128, budget="1GB")
    assert (plan.kv_cache_bytes, plan.kv_capacity_tokens) == (0, None)
    assert plan.precisions[1].max_seq == 512
    assert any("add --logits all" in note for note in plan.warnings)
    with pytest.raises(lr.UsageError, match="encoder"):
        lr.serve("bert-base", chunk=16)


def test_a_decoding_step_keeps_to_vllms_limits():
    plan = lr.serve(LLAMA, kernels="vllm", batch=64, seq=16, chunk=8, max_seqs=32)
    assert plan.decode_peak_bytes <= plan.peak_bytes
    assert any("--max-seqs 64" in warning for warning in plan.warnings)
    with pytest.raises(lr.UsageError, match="--kernels vllm"):
        lr.serve(LLAMA, max_seqs=32)


def test_each_precision_has_its_pool():
    options = {"kernels": "vllm", "budget": "100MB", "utilization": 0.9, "overhead": 0}
    plan = lr.serve(LLAMA, **options)
    for row in plan.precisions:
        alone = lr.serve(LLAMA, weights=row.weights, **options)
        assert (row.kv_capacity_tokens, row.fits) == (alone.kv_capacity_tokens, alone.fits)
    assert f"{plan.precisions[-1].kv_capacity_tokens:,}" in str(plan)
    assert "max batch" not in str(plan)


def test_a_length_with_no_limit_is_shown_at_the_models_context():
    config = LLAMA | {"model_type": "mistral", "sliding_window": 30, "max_position_embeddings": 99}
    plan = lr.serve(config, batch=1, chunk=8, max="seq", budget="1GB")
    assert (plan.max.value, plan.dims["seq"], plan.kv_cache_bytes) == (None, 99, 30 * TOKEN)


@pytest.mark.parametrize("asked", [{"dims": {"new_tokens": 9}}, {"max": "new_tokens"}])
def test_a_step_is_no_longer_than_its_sequences(asked):
    with pytest.raises(lr.UsageError, match="new_tokens"):
        lr.serve(LLAMA, batch=1, seq=8, budget="1GB", **asked)


def test_numpys_numbers_serve_as_options():
    options = {"pp": np.int64(2), "block_size": np.int64(4), "utilization": np.float64(0.5)}
    plan = lr.serve(LLAMA, batch=1, seq=8, budget="1GB", **options)
    assert json.loads(json.dumps(plan.settings))["block_size"] == 4


def test_a_config_for_another_head_is_noted():
    def notes(name):
        return " ".join(lr.serve(LLAMA | {"architectures": [name]}).warnings)

    assert "LlamaForSequenceClassification" in notes("LlamaForSequenceClassification")
    assert notes("LlamaForCausalLM") == ""


@pytest.mark.parametrize("target", ["plain", "onnxruntime"])
def test_no_target_counts_an_updated_cache_twice(target):
    assert lr.serve(LLAMA, batch=3, seq=100, target=target).kv_cache_bytes == 300 * TOKEN


# From transformers 5.27's own cache after a prefill of 4,096 tokens, with no weights.
@pytest.mark.parametrize(
    ("preset", "size"),
    [
        ("qwen3.5-27b", 423_362_560),
        ("nemotron-3-nano-30b-a3b", 74_530_816),
        ("deepseek-v3.2", 351_797_248),
        ("llama-4-scout", 805_306_368),
    ],
)
def test_the_cache_has_recurrent_states_and_an_indexs_keys(preset, size):
    assert lr.serve(preset, batch=3, seq=4096).kv_cache_bytes == 3 * size


def test_a_hybrids_capacity_is_what_its_sequences_states_leave():
    hybrid = LLAMA | {"model_type": "qwen3_5", "head_dim": 16, "num_hidden_layers": 4}
    plan = lr.serve(hybrid, batch=5, seq=8, budget="1GB", **TENSORS_ONLY)
    state, token = 3 * (8192 * 4 * 2 + 32 * 128 * 128 * 4), 2 * 2 * 16 * 2
    assert (plan.kv_bytes_per_token, plan.kv_cache_bytes) == (token, 5 * (state + 8 * token))
    spare = 10**9 - plan.weight_bytes - plan.activation_peak_bytes - 5 * state
    assert plan.kv_capacity_tokens == spare // token


def test_a_stage_with_no_attention_is_planned():
    keys = {"model_type": "nemotron_h", "hybrid_override_pattern": "M-*-", "head_dim": 16}
    for engine in ({}, {"kernels": "vllm", "max_seqs": 2}):
        plan = lr.serve(LLAMA | keys, batch=2, seq=8, pp=4, budget="8GB", **engine)
        assert plan.fits


def test_layers_that_share_across_stages_are_refused():
    with pytest.raises(lr.UsageError, match="--pp"):
        lr.serve("gemma-4-31b", set={"num_kv_shared_layers": 40}, pp=2)
