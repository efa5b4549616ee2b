"""vLLM's accounting, beside its start-up logs and sums worked from its source."""

import pytest

import liverange as lr

GIB = 2**30
H100 = {"kernels": "vllm", "device": "h100-80gb", "utilization": 0.95, "batch": 1, "seq": 8192}


# vLLM 0.19 on H100s, from llm-d-incubation/llm-d-planner, pull request 205.
@pytest.mark.parametrize(
    ("preset", "options", "weights_gib", "tokens", "concurrency"),
    [
        ("llama-3.1-8b", {}, 14.99, 476_000, 58.11),
        ("llama-3.1-8b", {"tp": 2}, 7.51, 1_044_688, 127.53),
        ("llama-3.1-8b", {"weights": "fp8"}, 8.49, 529_248, 64.61),
        ("gemma-2-9b", {}, 17.22, 168_880, 20.6),
        ("gemma-3-4b", {}, 8.58, 468_144, 57.05),
        ("deepseek-v2-lite", {}, 29.43, 1_505_552, 183.78),
        ("mistral-small-3.1-24b", {}, 44.76, 184_752, 22.55),
        ("llama-4-scout", {"tp": 4}, 53.12, 365_968, 44.68),
        ("gpt-oss-20b", {"tp": 2, "utilization": 0.9}, 7.01, 2_591_776, 316.07),
    ],
)
def test_the_pool_is_what_vllm_logged(preset, options, weights_gib, tokens, concurrency):
    plan = lr.serve(preset, vllm_version="0.19", **H100 | options)
    tolerance = 0.01 if preset == "llama-3.1-8b" else 0.02
    assert plan.weight_bytes == pytest.approx(weights_gib * GIB, rel=tolerance)
    assert plan.kv_capacity_tokens == pytest.approx(tokens, rel=tolerance)
    assert plan.max_concurrency == pytest.approx(concurrency, rel=tolerance)
    assert plan.kv_capacity_tokens % 16 == 0


def test_cuda_graphs_now_come_out_of_the_pool():
    now, old = (lr.serve("llama-3.1-8b", vllm_version=v, **H100) for v in ("0.32", "v0.19.1"))
    assert "CUDA graphs" in now.limit.overhead.what and "CUDA graphs" not in old.limit.overhead.what
    assert now.kv_capacity_tokens < old.kv_capacity_tokens
    assert (now.settings["vllm_version"], old.settings["vllm_version"]) == ("0.32", "0.19")
    assert "vLLM 0.19" in " ".join(str(old).split())


@pytest.mark.parametrize("version", ["0.8", "newest", "19"])
def test_a_version_that_is_not_modelled_is_refused(version):
    with pytest.raises(lr.UsageError, match=r"0\.19 or later"):
        lr.serve("tiny", kernels="vllm", vllm_version=version)


# EngineArgs.get_batch_defaults, for the server.
@pytest.mark.parametrize(
    ("where", "limits"),
    [
        ({"device": "h100-80gb"}, (8192, 1024)),
        ({"device": "a100-80gb"}, (2048, 256)),
        ({"device": "l40s-48gb"}, (2048, 256)),
        ({"device": "b200"}, (16384, 1024)),
        ({"device": "b200", "vllm_version": 0.19}, (8192, 1024)),
        ({"device": "gb10"}, (2048, 256)),
        ({"budget": "24GB"}, (2048, 256)),
        ({"budget": "80GB"}, (8192, 1024)),
        ({"device": "l40s-48gb", "chunk": 512, "max_seqs": 32}, (512, 32)),
    ],
)
def test_it_profiles_at_the_limits_of_its_device(where, limits):
    plan = lr.serve("tiny", kernels="vllm", utilization=0.9, **where)
    assert (plan.dims["step_tokens"], plan.dims["sampled"]) == limits


@pytest.mark.parametrize(("version", "in_flight"), [("0.19", 2048), ("0.32", 4096)])
def test_sliding_layers_are_padded_and_hold_the_steps_in_flight(version, in_flight):
    plan = lr.serve("gemma-3-27b", vllm_version=version, **H100 | {"seq": 32768, "chunk": 2048})
    page = 16 * 2 * 16 * 128 * 2
    sliding = -(-(1023 + in_flight) // 16) + 1
    assert plan.kv_needed_bytes == page * (10 * 2048 + 60 * sliding)
    assert "62 take the room of 70" in " ".join(plan.warnings)


def test_today_it_counts_the_tokens_of_whole_sequences():
    plan = lr.serve("gemma-3-27b", **H100 | {"seq": 32768})
    assert plan.kv_capacity_tokens == 32768 * plan.kv_cache_bytes // plan.kv_needed_bytes


def test_narrower_layers_get_longer_pages():
    plan = lr.serve("gemma-4-26b-a4b", kernels="vllm", batch=1, seq=48)
    page = 16 * 2 * 8 * 256 * 2  # A full layer has half of that a token, and so pages of 32.
    assert plan.kv_cache_bytes == page * (25 * (3 + 1) + 5 * 2)


@pytest.mark.parametrize(("version", "states"), [("0.19", 1), ("0.32", 2)])
def test_a_recurrent_state_takes_a_page_that_is_made_to_hold_it(version, states):
    plan = lr.serve("qwen3.5-27b", vllm_version=version, **H100 | {"batch": 3, "seq": 1000})
    token, state = 2 * 4 * 256 * 2, 10240 * 3 * 2 + 48 * 128 * 128 * 4
    assert 768 * token < state <= 784 * token
    assert plan.kv_needed_bytes == 3 * 784 * token * (16 * 2 + 48 * states)
    assert plan.kv_bytes_per_token == 16 * token
    asked = H100 | {"seq": 1000, "vllm_version": version, "enforce_eager": True}
    most = int(lr.serve("qwen3.5-27b", **asked).max_concurrency)
    verdicts = [lr.serve("qwen3.5-27b", **asked | {"batch": n}).fits for n in (most, most + 1)]
    assert verdicts == [True, False]


def test_a_sparse_index_is_cached_in_fp8_with_a_scale():
    plans = (lr.serve("deepseek-v3.2", kernels="vllm", kv_dtype=kind) for kind in ("bf16", "fp8"))
    assert [plan.kv_bytes_per_token for plan in plans] == [61 * (1152 + 132), 61 * (656 + 132)]


def test_mxfp4_experts_are_padded():
    plan = lr.serve("gpt-oss-20b", kernels="vllm")
    assert plan.weight_bytes == pytest.approx(13.72 * GIB, rel=0.005)  # A log from an A100.
    assert plan.parameters == lr.serve("gpt-oss-20b").parameters


@pytest.mark.parametrize(("tp", "ep", "own"), [(1, 4, 2), (2, 4, 2), (4, 4, 2), (1, 3, 3)])
def test_experts_are_spread_whole(tp, ep, own):
    split, spread = (lr.serve("mixtral-8x7b", kernels="vllm", tp=tp, ep=n) for n in (1, ep))
    expert = 32 * 3 * 4096 * 14336 * 2
    assert spread.weight_bytes == split.weight_bytes - 8 * expert // tp + own * expert
    assert spread.parameters == split.parameters


@pytest.mark.parametrize(
    ("preset", "options", "remedy"),
    [
        ("mixtral-8x7b", {"ep": 2}, "--kernels vllm"),
        ("mixtral-8x7b", {"vllm_version": "0.19"}, "--kernels vllm"),
        ("mixtral-8x7b", {"ep": 2, "tp": 4, "kernels": "vllm"}, "multiple of --tp"),
        ("mixtral-8x7b", {"ep": 16, "kernels": "vllm"}, "only 8 experts"),
        ("tiny", {"ep": 2, "kernels": "vllm"}, "no experts"),
    ],
)
def test_a_layout_that_it_cannot_run_is_refused(preset, options, remedy):
    with pytest.raises(lr.UsageError, match=remedy):
        lr.serve(preset, **options)


def test_spare_layers_go_to_the_stages_before_the_last():
    stages = lr.check(
        "tiny", serve=True, kernels="vllm", pp=4, batch=1, seq=16, set={"num_hidden_layers": 6}
    )
    layer = 16 * 2 * 2 * 16 * 2
    caches = {row.stage: row.graph_bytes for row in stages.rows if "kv_cache" in row.name}
    assert (caches[0], caches[3]) == (layer, layer)


# vLLM 0.32, from ShawnNotFound/kvplan's docs/validation.md and, for the H100, a public log.
@pytest.mark.parametrize(
    ("preset", "options", "tokens"),
    [
        ("llama-3.1-8b", {}, 212_240),
        ("llama-3.1-8b", {"enforce_eager": True, "chunk": 2048}, 222_992),
        ("llama-3.1-8b", {"device": "a5000", "tp": 2, "enforce_eager": True}, 212_672),
        ("llama-3.1-8b", {"device": "h100", "utilization": 0.92, "max_seqs": 1024}, 451_056),
        ("gemma-2-2b", {}, 360_479),
        ("qwen2.5-vl-7b", {}, 450_320),
        ("qwen2.5-vl-7b", {"tp": 2, "enforce_eager": True}, 1_238_848),
    ],
)
def test_the_pool_is_what_a_recent_vllm_logged(preset, options, tokens):
    usual = {"device": "a6000", "utilization": 0.9, "seq": 4096, "chunk": 8192, "max_seqs": 256}
    plan = lr.serve(preset, kernels="vllm", vllm_version="0.32", batch=1, **usual | options)
    assert -0.15 * GIB < (plan.kv_capacity_tokens - tokens) * plan.kv_bytes_per_token < 0.05 * GIB


def test_the_first_start_has_less_room_and_says_so():
    # Its first start had 4.48 GiB, and later ones 5.48.
    plan = lr.serve("qwen3-8b", kernels="vllm", vllm_version="0.32", device="rtx4090", seq=4096)
    assert plan.kv_cache_bytes == pytest.approx(4.48 * GIB, abs=0.15 * GIB)
    assert "Later starts find about 9" in next(n for n in plan.warnings if "first start" in n)


def test_a_limit_brings_a_pool_at_the_versions_own_share():
    plans = [
        lr.serve("tiny", kernels="vllm", device="l4", vllm_version=v)
        for v in ("0.19", "0.32", None)
    ]
    assert [plan.settings["utilization"] for plan in plans] == [0.9, 0.92, 1]
    assert lr.serve("tiny", kernels="vllm").settings["utilization"] is None


def test_a_measured_pool_leaves_the_context_a_margin_and_a_quarter_of_a_step():
    plan = lr.serve("llama-3.2-1b", kernels="vllm", device="l4", batch=1, seq=64)
    free = plan.budget_bytes - plan.required_bytes
    assert free == pytest.approx(1.6 * GIB + plan.activation_peak_bytes / 4, abs=2**20)


def test_each_draft_token_takes_a_state_and_the_draft_layer_a_cache():
    asked = H100 | {"max_seqs": 8, "set": {"mtp_num_hidden_layers": 1}}
    plain, drafting = (lr.serve("qwen3.5-27b", speculative_tokens=n, **asked) for n in (0, 2))
    assert drafting.kv_bytes_per_token * 16 == plain.kv_bytes_per_token * 17
    # Groups of 17 layers: one of attention with 11 pages of 800 tokens, and three of 2 + 2 states.
    assert drafting.kv_needed_bytes == 17 * 800 * 4096 * (11 + 3 * 4)
    with pytest.raises(lr.UsageError, match="no multi-token prediction"):
        lr.serve("tiny", kernels="vllm", speculative_tokens=2)


def test_a_pool_that_holds_some_sequences_is_not_said_to_hold_none():
    plan = lr.serve("llama-3.2-1b", kernels="vllm", batch=512, seq=8192, device="l4-24gb")
    summary = " ".join(str(plan).split())
    assert plan.max_concurrency > 1 and "and do not fit." in summary
    assert "too few for one sequence" not in summary
