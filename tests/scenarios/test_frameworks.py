"""What each framework holds, against sums worked here."""

import pytest

import liverange as lr

from support.textbook import train

HIDDEN, WIDTH, LAYERS, VOCAB, SEQ = 256, 512, 3, 1024, 64
CONFIG = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "vocab_size": VOCAB,
    "tie_word_embeddings": False,
}
IN_LAYER = 4 * HIDDEN**2 + 3 * HIDDEN * WIDTH
SMALL = (2 * LAYERS + 1) * HIDDEN + 2 * VOCAB * HIDDEN
PARAMETERS = LAYERS * IN_LAYER + SMALL
EXPERTS = CONFIG | {"model_type": "mixtral", "num_local_experts": 4, "num_key_value_heads": 4}


def step(config=CONFIG, **options):
    return train(config, **{"batch": 1, "seq": SEQ} | options)


def state(plan):
    return plan.parameter_bytes, plan.gradient_bytes, plan.optimizer_bytes


@pytest.mark.parametrize(
    ("options", "each"),
    [
        ({"framework": "pytorch"}, (2, 2, 4)),
        ({"framework": "trainer"}, (2, 2, 4)),
        ({"framework": "trainer", "precision": "autocast"}, (4, 4, 8)),
        ({"framework": "trainer", "precision": "fp16"}, (4, 4, 8)),
        ({"framework": "trainer", "dp": 4, "zero": 3}, (1, 1, 2)),  # fp32 shards of a quarter.
        ({"framework": "deepspeed"}, (2, 2, 12)),
        ({"framework": "megatron"}, (2, 4, 12)),
        ({"framework": "megatron", "dp": 2, "cp": 2, "zero": 1}, (2, 4, 3)),
    ],
    ids=str,
)
def test_bytes_for_each_parameter(options, each):
    assert state(step(**options)) == tuple(size * PARAMETERS for size in each)


def test_peft_has_fp32_adapters_on_queries_and_values():
    adapters = LAYERS * 2 * 2 * 8 * HIDDEN
    plan = step(framework="pytorch", lora=8)
    assert state(plan) == (2 * PARAMETERS + 4 * adapters, 4 * adapters, 8 * adapters)


def test_adapter_dropout_saves_a_mask():
    plain, dropping = (step(framework="pytorch", lora=8, lora_dropout=p) for p in (0, 0.1))
    # Nothing below the first layer's adapters wants a gradient, so theirs are not saved.
    assert dropping.saved_bytes - plain.saved_bytes == (LAYERS - 1) * 2 * SEQ * HIDDEN


def test_kbit_preparation_widens_what_is_not_quantised():
    options = {"framework": "pytorch", "lora": 8, "weights": "nf4"}
    wide, narrow = step(**options), step(**options, unquantised="bf16")
    assert wide.parameter_bytes - narrow.parameter_bytes == 2 * SMALL


def test_bitsandbytes_leaves_routed_experts_in_16_bits():
    experts = LAYERS * 4 * 3 * HIDDEN * WIDTH
    assert step(EXPERTS, lora=8, weights="nf4").parameter_bytes > 2 * experts
    assert train("gpt-oss-20b", batch=1, seq=512, lora=8, device="rtx4090-24gb").fits is False


def test_paged_state_is_on_the_host():
    here, paged = (
        step(optimizer=name, precision="bf16") for name in ("adamw8bit", "paged_adamw8bit")
    )
    large = LAYERS * 3 * HIDDEN * WIDTH + 2 * VOCAB * HIDDEN  # Of 100,000 values or more.
    assert paged.host_bytes == 2 * (large + 4 * large // 256)
    assert paged.optimizer_bytes == here.optimizer_bytes - paged.host_bytes


def test_a_fused_linear_loss_saves_no_logits():
    plain, fused = (step(framework="pytorch", loss=kind) for kind in ("plain", "liger"))
    assert plain.saved_bytes - fused.saved_bytes == 4 * SEQ * VOCAB + 8 * SEQ  # And labels.


def test_sdpa_takes_a_mask_from_the_windows_length_on():
    config = CONFIG | {"model_type": "mistral", "num_key_value_heads": 1, "sliding_window": SEQ}
    for seq, each in ((SEQ - 1, 0), (SEQ, 2 * SEQ * SEQ + 2 * 2 * SEQ * HIDDEN * 3 // 4)):
        flash, sdpa = (step(config, seq=seq, attention=kind) for kind in ("flash", "sdpa"))
        assert sdpa.saved_bytes - flash.saved_bytes == LAYERS * each


def test_megatrons_fused_gate_saves_only_its_input():
    paper, code = step(kernels="megatron"), step(framework="megatron")
    assert paper.saved_bytes - code.saved_bytes == LAYERS * 2 * SEQ * WIDTH


def test_deepspeed_steps_an_fp32_copy_of_its_gradients():
    """Beside the rank's half of them, with the tensor at its edge, and a flat copy of that."""
    sizes = {"set": {"num_hidden_layers": 4}, "batch": 1, "seq": 8, "dp": 2, "zero": 2}
    plan = train("llama-2-70b", framework="deepspeed", **sizes)
    assert plan.peak_phase == "optimizer"
    assert plan.at_peak["gradients"] == pytest.approx((2 + 2 + 4) * plan.parameters / 2, rel=0.02)


def test_a_gpt2_config_can_have_grouped_queries():
    whole, grouped = (step("gpt2", set={"num_key_value_heads": n}) for n in (12, 3))
    assert whole.parameters - grouped.parameters == 12 * 2 * 9 * 64 * (768 + 1)


def test_offloading_moves_state_to_the_host():
    here = step(precision="bf16", dp=2, zero=3, optimizer_impl="fused")
    away = step(
        precision="bf16", dp=2, zero=3, optimizer_impl="fused", offload="optimizer,parameters"
    )
    assert (here.host_bytes, state(away)) == (0, (0, 0, 0))
    assert away.host_bytes == sum(state(here)) == 8 * PARAMETERS // 2


def test_offloaded_activations_leave_the_device_whatever_the_depth():
    def activations(layers):
        plan = step(CONFIG | {"num_hidden_layers": layers}, offload="activations", lora=1)
        return plan.activation_peak_bytes, plan.host_bytes

    (few, near), (many, far) = activations(4), activations(12)
    assert few == many
    assert far > 3 * near


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"offload": "parameters"}, "Add --zero 3"),
        ({"offload": "optimizer", "device": "gb10-128gb"}, "frees nothing"),
        ({"cp": 2, "attention": "eager"}, "--attention flash"),
        ({"loss": "fused"}, "--framework megatron"),
        ({"framework": "trainer", "kernels": "megatron"}, "Leave out --kernels"),
        ({"lora_dropout": 0.1}, "Add --lora"),
    ],
    ids=str,
)
def test_what_cannot_run_is_refused_with_a_remedy(options, remedy):
    with pytest.raises(lr.UsageError, match=remedy):
        step(**options)


def test_spread_experts_say_that_routing_is_taken_to_be_even():
    job = {"batch": 1, "seq": 64, "ep": 2, "set": {"num_hidden_layers": 1}}
    for imbalance, notes in ((1, 1), (1.5, 0)):
        warnings = train("mixtral-8x7b", imbalance=imbalance, **job).warnings
        assert sum(note.code == "even-routing" for note in warnings) == notes


def test_deepspeeds_bf16_has_a_master_copy_and_fp32_moments():
    plan = train("tiny", batch=1, seq=8, framework="deepspeed", precision="bf16")
    assert plan.optimizer_bytes == pytest.approx(12 * plan.parameters, rel=0.01)


@pytest.mark.parametrize(("precision", "size"), [("autocast", 4), ("bf16", 2)])
def test_frozen_shards_stay_as_they_were_loaded(precision, size):
    job = {"framework": "trl", "precision": precision, "lora": 1, "dp": 2, "zero": 3}
    plan = train("tiny", batch=1, seq=8, **job)
    whole = size * plan.parameters + 4 * plan.trained_parameters
    assert plan.parameter_bytes == pytest.approx(whole / 2, rel=0.01)


def test_int8_keeps_the_inputs_of_its_products_under_checkpointing():
    """bitsandbytes stores them on its context, where a checkpoint does not see them."""
    job = {"batch": 2, "seq": 64, "lora": 1, "recompute": "full", "set": {"num_hidden_layers": 6}}
    nf4, int8 = (lr.train("llama-3.2-1b", weights=name, **job) for name in ("nf4", "int8"))
    # Two norms' results and the feed-forward block's product in fp32, and attention's in bf16.
    a_token = 4 * (2 * 2048 + 8192) + 2 * 2048
    assert int8.saved_bytes - nf4.saved_bytes == pytest.approx(6 * 128 * a_token, rel=0.1)


@pytest.mark.parametrize(
    "wrong", [{"lora": 1, "weights": "int8"}, {"optimizer": "paged_adamw8bit"}]
)
def test_what_crashes_on_fsdp2s_shards_is_refused(wrong):
    with pytest.raises(lr.UsageError, match="FSDP2"):
        lr.train("tiny", batch=1, seq=8, dp=2, zero=3, **wrong)
