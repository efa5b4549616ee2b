"""Small random configs of every family, and random options that they can be run with."""

CLASSIC = ("gpt2", "bert", "gpt_neox")
WITH_EXPERTS = (
    *("mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "qwen3_vl_moe", "glm4_moe", "deepseek_v2"),
    *("deepseek_v32", "glm_moe_dsa", "minimax_m2", "llama4", "qwen3_next", "qwen3_5_moe"),
    "granitemoe",
)
FAMILIES = (
    *CLASSIC,
    *("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "granite"),
    *("smollm3", "ministral3", "qwen2_5_vl", "qwen3_vl", "olmo2", "olmo3", "qwen3_5", "gemma4"),
    *("nemotron_h", "qwen2_5_omni_text"),
    *WITH_EXPERTS,
)
# Their recurrent layers or sparse indexes cannot be given a part of each sequence.
WHOLE_CONTEXT = (
    *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_next", "nemotron_h"),
    *("deepseek_v32", "glm_moe_dsa"),
)
WEIGHTS = ("nf4", "int4", "int8", "fp8", "bf16", "fp16", "fp32")
CHECKPOINTS = (
    {"quant_method": "mxfp4"},
    {"quant_method": "gptq", "bits": 3, "group_size": 32},
    {"quant_method": "fp8", "weight_block_size": [8, 8]},
    {"quant_method": "bitsandbytes", "load_in_4bit": True},
)


def random_config(rng, family, most_layers=5):
    def some(*values):
        return rng.choice(values)

    heads, layers = some(4, 8), rng.randint(1, most_layers)
    config = {
        "model_type": family,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "hidden_size": heads * some(2, 6, 16),
        "intermediate_size": some(4, 24, 100, 400),
        "vocab_size": some(3, 50, 257, 1000),
        "max_position_embeddings": 64,
        "tie_word_embeddings": some(True, False),
        "num_key_value_heads": some(1, 2, heads),
        "head_dim": some(None, 4, 10, 32),
        "partial_rotary_factor": some(0.5, 1.0),
        "sliding_window": some(None, 3, 20),
        "use_sliding_window": True,
        "max_window_layers": 1,
        "sliding_window_pattern": 2,
        "attn_logit_softcapping": some(0, 50),
        "final_logit_softcapping": some(0, 30),
    }
    activation = some("silu", "silu", "relu", "gelu", "gelu_new", "gelu_fast")
    config |= dict.fromkeys(("hidden_act", "hidden_activation", "activation_function"), activation)
    for key in ("attention_bias", "mlp_bias", "use_parallel_residual"):
        config[key] = some(True, False)
    for key in (
        *("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob", "embd_pdrop"),
        *("resid_pdrop", "hidden_dropout", "hidden_dropout_prob"),
    ):
        config[key] = some(0, 0.1)
    if family == "gpt2":
        config["n_inner"] = config["intermediate_size"]
    if family in (*WITH_EXPERTS, "nemotron_h", "gemma4"):
        config |= {
            "num_local_experts": some(4, 32),
            "num_experts_per_tok": some(1, 2, 4),
            "moe_intermediate_size": some(4, 20, 120),
            "decoder_sparse_step": some(1, 2),
            "first_k_dense_replace": some(0, 1, 2),
            "n_shared_experts": some(0, 1, 2),
            "q_lora_rank": some(None, 6, 90),
            "kv_lora_rank": some(4, 14, 70),
            "qk_rope_head_dim": some(2, 8),
            "qk_nope_head_dim": some(4, 10),
            "v_head_dim": some(6, 12),
        }
    config |= _newer_keys(some, family, layers)
    if rng.random() < 0.15:
        config["quantization_config"] = some(*CHECKPOINTS)
    return config


def _newer_keys(some, family, layers):
    if family.startswith(("qwen3_5", "qwen3_next")):
        keys = {"linear_num_key_heads": 4, "linear_num_value_heads": some(4, 8)}
        keys |= {"linear_key_head_dim": some(2, 6), "linear_value_head_dim": some(3, 8)}
        kinds = [
            *(some("linear_attention", "full_attention") for _ in range(1, layers)),
            "full_attention",
        ]
        return keys | {"layer_types": kinds, "shared_expert_intermediate_size": 8}
    if family == "nemotron_h":
        keys = {"hybrid_override_pattern": "".join(some(*"M*-E") for _ in range(1, layers)) + "*"}
        keys |= {"mamba_num_heads": 8, "mamba_head_dim": 3, "n_groups": 4, "ssm_state_size": 5}
        keys |= {"use_bias": some(True, False), "moe_latent_size": some(None, 6), "chunk_size": 8}
        return keys | {"moe_shared_expert_intermediate_size": 8}
    if family == "gemma4":
        keys = {"global_head_dim": 12, "attention_k_eq_v": some(True, False), "num_experts": 4}
        keys |= {"num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
        return keys | {"enable_moe_block": some(True, False)}
    if family.endswith(("_vl", "_vl_moe")):
        return {"vision_config": {"depth": 1, "hidden_size": 6, "out_hidden_size": 10}}
    if family in ("llama4", "smollm3"):
        keys = {"no_rope_layer_interval": 2, "interleave_moe_layer_step": some(1, 2)}
        return keys | {"intermediate_size_mlp": 8, "attention_chunk_size": some(4, 100)}
    if family in ("deepseek_v32", "glm_moe_dsa"):
        return {"index_n_heads": 2, "index_head_dim": 8, "index_topk": 4, "index_topk_freq": 2}
    return {}


def _shared_options(rng, config):
    return {
        "batch": rng.choice((1, 2, 3)),
        "seq": rng.choice((1, 5, 16, 63)),
        "attention": rng.choice(("eager", "flash")),
        "tp": rng.choice((1, 1, 2, 4)),
        "pp": rng.choice((1, rng.randint(1, config["num_hidden_layers"]))),
    }


def random_training(rng, config):
    def some(*values):
        return rng.choice(values)

    options = _shared_options(rng, config)
    stages, ep = options["pp"], some(1, 2, 4) if config["model_type"] in WITH_EXPERTS else 1
    chunks = rng.randint(1, config["num_hidden_layers"] // stages) if stages > 1 else 1
    options |= {
        "precision": some("fp32", "bf16", "autocast", "mixed"),
        "kernels": some("transformers", "megatron"),
        "recompute": some("none", "none", "selective", "full"),
        "loss_chunks": some(1, 1, 3),
        "optimizer": some("adamw", "adamw8bit", "sgd"),
        "optimizer_impl": some("loop", "foreach", "fused"),
        "fp32_gradients": some(False, False, True),
        "sequence_parallel": some(False, True),
        "interleave": chunks,
        "microbatches": rng.randint(1, 7) * (stages if chunks > 1 else 1),
        "schedule": some("1f1b", "1f1b", "gpipe"),
        "dp": ep * some(1, 2, 3),
        "zero": some(0, 1, 2, 3),
        "ep": ep,
        "imbalance": some(1, 1.3) if ep > 1 else 1,
    }
    if rng.random() < 0.4:
        targets = [rng.choice("qkvo"), *rng.sample(("k", "v", "gate", "up", "down"), some(0, 2))]
        if config["model_type"] not in (*WITH_EXPERTS, "nemotron_h") and rng.random() < 0.3:
            targets = [some("up", "down")]
        if config["model_type"] in WITH_EXPERTS and {"gate", "up"} & set(targets):
            targets += ["gate", "up"]  # peft takes both halves of the experts' matrix, or neither.
        options |= {"lora": some(1, 4), "lora_targets": targets, "weights": some(None, *WEIGHTS)}
    return options


def random_serving(rng, config):
    def some(*values):
        return rng.choice(values)

    options = _shared_options(rng, config) | {
        "precision": some("fp32", "bf16", "fp16"),
        "weights": some(None, None, None, *WEIGHTS),
        "kv_dtype": some(None, "fp8", "fp32"),
        "logits": some("last", "all"),
        "block_size": some(None, 7),
    }
    if config["model_type"] != "bert":
        options["chunk"] = some(None, 2, 24)
        if rng.random() < 0.4:
            options |= {"kernels": "vllm", "attention": "flash"}
            options |= {"ep": some(1, 4)} if config["model_type"] in WITH_EXPERTS else {}
        if rng.random() < 0.2:
            options |= {"utilization": 0.9, "budget": some("1MB", "1GB"), "overhead": 1000}
    return options
