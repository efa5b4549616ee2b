import json

import pytest

import liverange as lr
from liverange.cli.main import main
from liverange.support.units import format_size

from support.textbook import TENSORS_ONLY, train

LLAMA = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 448,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 2000,
}
LAYER = 2 * 128 * 128 + 2 * 32 * 128 + 3 * 128 * 448 + 2 * 128
COUNT = 4 * LAYER + 2 * 2000 * 128 + 128
STEP = {"batch": 2, "seq": 320}


# Measured with torch 2.13 and transformers 5.27 on the CPU, with AdamW(foreach=False).
@pytest.mark.parametrize(
    ("precision", "attention", "recompute", "saved", "peak"),
    [
        ("fp32", "eager", "none", 63_843_848, 90_465_508),
        ("bf16", "eager", "none", 62_184_968, 80_615_908),
        ("bf16", "sdpa", "none", 21_962_248, 40_393_188),
        ("bf16", "sdpa", "full", 6_461_448, 24_892_388),
        ("autocast", "sdpa", "none", 27_639_304, 54_260_964),
    ],
)
def test_a_step_needs_what_pytorch_was_measured_to(precision, attention, recompute, saved, peak):
    options = {"precision": precision, "attention": attention, "recompute": recompute}
    plan = train(LLAMA, **STEP, **options, optimizer_impl="loop")
    assert plan.saved_bytes == pytest.approx(saved, rel=1e-3)
    assert plan.peak_bytes == pytest.approx(peak, rel=1e-3)
    assert plan.peak_phase == "backward"
    assert sum(plan.at_peak.values()) == plan.peak_bytes
    assert sum(sum(parts.values()) for parts in plan.saved_by_layer.values()) == plan.saved_bytes


@pytest.mark.parametrize(
    ("options", "each"),
    [
        ({"precision": "fp32"}, (4, 4, 8)),
        ({"precision": "bf16"}, (2, 2, 4)),
        ({"precision": "autocast"}, (4, 4, 8)),
        ({"precision": "mixed"}, (2, 2, 12)),
        ({"precision": "mixed", "fp32_gradients": True}, (2, 4, 12)),
        ({"precision": "mixed", "optimizer": "sgd"}, (2, 2, 4)),
        ({"dp": 4, "zero": 1}, (2, 2, 3)),
        ({"dp": 4, "zero": 2}, (2, 0.5, 3)),
        ({"dp": 4, "zero": 3, "microbatches": 8}, (0.5, 0.5, 3)),
    ],
)
def test_bytes_of_state_for_each_parameter(options, each):
    plan = train(LLAMA, **STEP, **options)
    state = (plan.parameter_bytes, plan.gradient_bytes, plan.optimizer_bytes)
    assert state == tuple(size * COUNT for size in each)


def test_optimizer_temporaries_by_implementation():
    def above_state(implementation):
        plan = train(LLAMA, batch=1, seq=1, precision="fp32", optimizer_impl=implementation)
        steps = [s for s, n in zip(plan.steps, plan.graph.nodes) if n.phase == "optimizer"]
        return max(step.resident_bytes for step in steps) - 16 * COUNT

    assert above_state("fused") < 100
    assert above_state("foreach") == pytest.approx(4 * COUNT, abs=100)
    assert above_state("loop") == pytest.approx(4 * (2 * 2000 * 128 + 128), abs=100)


def test_eight_bit_state_has_a_scale_a_block_and_spares_small_tensors():
    norms = 9 * 128
    plan = train(LLAMA, precision="bf16", optimizer="adamw8bit")
    assert plan.optimizer_bytes == 2 * ((COUNT - norms) * 260 // 256 + 4 * norms)


def test_a_chunked_loss_holds_one_chunk_of_logits():
    wide = LLAMA | {"vocab_size": 50_000, "hidden_size": 16}
    whole, chunked = (train(wide, batch=4, seq=1024, loss_chunks=n) for n in (1, 8))
    logits = 4 * 4096 * 50_000
    assert whole.peak_bytes - chunked.peak_bytes == pytest.approx(3 * logits * 7 / 8, rel=0.01)


def test_lora_trains_adapters_alone_on_a_quantised_base():
    plan = train(LLAMA, **STEP, lora=4, lora_targets="q_proj,v", weights="int8")
    adapters = 4 * 4 * ((128 + 128) + (128 + 32))
    rows = 4 * (128 + 32 + 32 + 128 + 448 + 448 + 128)
    matrices = 4 * (LAYER - 2 * 128)
    assert (plan.parameters, plan.trained_parameters) == (COUNT, adapters)
    assert (plan.gradient_bytes, plan.optimizer_bytes) == (2 * adapters, 12 * adapters)
    assert plan.parameter_bytes == matrices + 4 * rows + 2 * (COUNT - matrices + adapters)
    assert plan.saved_bytes < train(LLAMA, **STEP).saved_bytes


def test_zero_3_holds_the_root_and_two_layers_whole():
    plan = train(LLAMA, batch=1, seq=1, dp=64, zero=3)
    gathered = [t for t in plan.tensors if "gather" in t.buffer.lower()]
    most = max(
        sum(t.bytes for t in gathered if t.first_step <= step <= t.last_step)
        for step in range(len(plan.steps))
    )
    assert most == 2 * (COUNT - 2 * LAYER)


def test_a_stage_holds_its_micro_batches_in_flight():
    def stages(**options):
        return train(LLAMA, **STEP, pp=4, kernels="megatron", recompute="full", **options).stages

    layer_input, tables = 2 * 640 * 128, 2 * 2 * 320 * 16
    for stage, count in zip(stages(microbatches=500)[:3], (4, 3, 2)):
        assert stage.in_flight == count
        assert stage.saved_bytes == count * (layer_input + tables)
    assert stages(microbatches=500, schedule="gpipe")[1].saved_bytes == 500 * (layer_input + tables)


def test_expert_parallelism_splits_experts_and_follows_the_imbalance():
    mixtral = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    whole, even, uneven = (
        train(mixtral, **STEP, **options) for options in ({}, {"ep": 4}, {"ep": 4, "imbalance": 2})
    )
    assert whole.parameter_bytes - even.parameter_bytes == 2 * 4 * 6 * 3 * 128 * 448
    rows = 2 * 640
    assert uneven.saved_bytes - even.saved_bytes == 4 * rows * 2 * (128 + 4 * 448)


def test_auto_recomputation_fits_for_less_work_than_whole_layers():
    options = {"batch": 8, "seq": 512, "precision": "bf16"}
    none, full = (train(LLAMA, **options, recompute=mode) for mode in ("none", "full"))
    budget = (none.peak_bytes + full.peak_bytes) // 2
    auto = train(LLAMA, **options, recompute="auto", budget=budget, **TENSORS_ONLY)
    assert auto.fits
    assert 0 < auto.recompute_flops_fraction < full.recompute_flops_fraction / 10
    assert "norm.attention" in auto.recomputed[0].modules
    assert auto.recompute_curve[0].peak_bytes == none.peak_bytes
    floor = train(LLAMA, **options, recompute="auto", budget=1000, **TENSORS_ONLY)
    assert floor.fits is False
    assert floor.peak_bytes <= full.peak_bytes


@pytest.mark.parametrize(
    ("options", "sharding"),
    [("--framework textbook", "--zero 1"), ("--zero 1", "--zero 2")],
)
def test_each_suggestion_is_the_peak_of_following_it(capsys, options, sharding):
    call = ["train", "tiny", "--batch", "8", "--seq", "256", "--attention", "eager", "--dp", "2"]
    call += options.split()
    assert main([*call, "--budget", "1MB", "--json"]) == 1
    suggestions = json.loads(capsys.readouterr().out)["suggestions"]
    assert {"--recompute full", "--attention flash", "--batch 4", sharding} <= {
        suggestion["options"] for suggestion in suggestions
    }
    for suggestion in suggestions:
        assert main([*call, *suggestion["options"].split(), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["peak_bytes"] == suggestion["peak_bytes"]


def test_the_formula_the_sweep_and_the_largest_batch_agree_with_single_plans():
    peaks = {batch: train(LLAMA, batch=batch, seq=64).peak_bytes for batch in (1, 7, 40)}
    formula = train(LLAMA).peak_formula
    assert {batch: eval(formula, {"batch": batch, "seq": 64}) for batch in peaks} == peaks
    rows = train(LLAMA, seq=64, sweep={"batch": list(peaks)}).sweep
    assert [row.peak_bytes for row in rows] == list(peaks.values())
    assert train(LLAMA, seq=64, max="batch", budget=peaks[40], **TENSORS_ONLY).max.value == 40
    assert train(LLAMA, seq=64, max="batch", budget=peaks[40] - 1, **TENSORS_ONLY).max.value == 39


def test_learned_positions_limit_the_sequence():
    small = {"n_layer": 1, "n_positions": 100}
    assert train("gpt2", set=small, batch=1, max="seq", budget="1TB").max.value == 100
    with pytest.raises(lr.UsageError, match="100 positions"):
        train("gpt2", set=small, seq=101)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"tp": 3}, "1, 2, 4, 8"),
        ({"pp": 5}, "from 1 to 4"),
        ({"pp": 2, "interleave": 2, "microbatches": 3}, "--microbatches 4"),
        ({"ep": 2}, "no experts"),
        ({"zero": 4}, "0 to 3"),
        ({"weights": "nf4"}, "--lora"),
        ({"recompute": "auto"}, "--budget"),
        ({"precision": "mixd"}, "mixed"),
        ({"optimiser": "sgd"}, "optimizer"),
        ({"batch": 0}, "--batch"),
        ({"time_limit": "soon"}, "--time-limit must"),
    ],
)
def test_an_impossible_setup_is_refused_with_what_would_work(options, remedy):
    with pytest.raises(lr.UsageError, match=remedy):
        train(LLAMA, **options)


def test_the_summary_names_every_setting_and_the_stages():
    text = " ".join(str(train(LLAMA, **STEP, tp=2, pp=2, microbatches=4, dp=2, zero=1)).split())
    for words in ("mixed precision", "adamw (foreach)", "tp 2", "ZeRO 1", "in flight", "gpipe"):
        assert words in text


def test_state_that_is_too_large_fits_at_no_size():
    state = 16 * train("tiny").parameters
    plan = train("tiny", budget=state - 1, **TENSORS_ONLY)
    assert plan.fits is False
    assert "at any size" in " ".join(str(plan).split())
    least = train("tiny", batch=1, seq=1).peak_bytes
    assert [train("tiny", budget=size, **TENSORS_ONLY).fits for size in (least - 1, least)] == [
        False,
        None,
    ]


def test_experts_that_no_other_rank_holds_need_no_bucket():
    changes = {"model_type": "mixtral", "num_local_experts": 4}

    def bucketed(dp):
        plan = train("tiny", set=changes, batch=1, seq=8, ep=4, dp=dp)
        return {".experts." in t.name for t in plan.tensors if t.name.endswith(".bucket")}

    assert (bucketed(4), bucketed(8)) == ({False}, {False, True})


def test_a_sweep_shows_the_activations_that_the_summary_does():
    plan = train("tiny", batch=1, sweep={"seq": [3, 5]})
    assert all(format_size(row.saved_bytes) in str(plan) for row in plan.sweep)


def test_more_gradients_at_the_peak_than_in_all_are_explained():
    assert "fp32 copies" in str(train("tiny", batch=1, seq=1))
    assert "fp32 copies" not in str(train("tiny", batch=1, seq=1, precision="bf16"))


@pytest.mark.parametrize(
    ("options", "note"),
    [({"schedule": "gpipe"}, "Add --pp"), ({"pp": 2, "dp": 2, "zero": 3}, "until the last")],
)
def test_options_that_may_not_do_what_is_hoped_are_noted(options, note):
    assert note in " ".join(train("tiny", **options).warnings)


def test_pefts_name_for_all_targets_is_understood():
    counts = {
        train("tiny", lora=2, lora_targets=t).trained_parameters for t in ("all", "all-linear")
    }
    assert len(counts) == 1


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("tiny", {"lora_targets": "all"}, "Add --lora"),
        ("tiny", {"lora": 2, "lora_targets": 3}, "must be a list"),
        ("tiny", {"lora": 2, "weights": ["nf4"]}, "unknown --weights"),
        ("tiny", {"set": "vocab_size=8"}, "must be a dict"),
        ("tiny", {"dims": "seq=8"}, "must be a dict"),
        ("gpt2", {"dims": {"seq": "2048"}}, "max_position_embeddings=2048"),
        ("gpt2", {"sweep": {"seq": [512, 2048]}}, "max_position_embeddings=2048"),
    ],
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises(lr.UsageError, match=message):
        train(model, **options)


@pytest.mark.parametrize("target", ["plain", "onnxruntime"])
def test_no_target_counts_updated_weights_twice(target):
    plan = train("tiny", batch=1, seq=8, target=target)
    assert plan.parameter_bytes == pytest.approx(2 * plan.parameters, abs=64)


def test_suggestions_are_planned_in_the_order_that_was_asked_for():
    options = {"seq": 32, "order": "bfs", "budget": 1}
    found = {s.options: s.peak_bytes for s in train("tiny", batch=8, **options).suggestions}
    assert found["--batch 4"] == train("tiny", batch=4, **options).peak_bytes


@pytest.mark.slow
def test_the_largest_size_is_the_last_that_auto_makes_fit():
    options = {"batch": 1, "attention": "eager", "set": {"num_hidden_layers": 1}}
    options |= {"optimizer": "sgd", "recompute": "auto", "budget": "3MB", **TENSORS_ONLY}
    value = train("tiny", max="seq", **options).max.value
    assert value > train("tiny", max="seq", **options | {"recompute": "full"}).max.value
    assert [train("tiny", seq=seq, **options).fits for seq in (value, value + 1)] == [
        True,
        False,
    ]
    (row,) = train("tiny", max="seq", sweep={"batch": [1]}, **options).sweep
    assert row.max.value == value


def test_a_suggestion_names_the_framework_where_it_would_bring_another():
    plan = lr.train("llama-3-8b", batch=1, seq=64, dp=8, zero=2, budget="1GB")
    assert "--zero 3 --framework deepspeed" in [each.options for each in plan.suggestions]
