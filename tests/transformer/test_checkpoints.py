"""A checkpoint as it is. Sizes are worked here for a Llama of two layers."""

import json

import pytest

import liverange as lr

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "vocab_size": 100,
}
ATTENTION, MLP = 128 * 128, 128 * 256
"""The values in one matrix. A layer has four of the first and three of the second."""
REST = 2 * (2 * 100 * 128 + 5 * 128)
INT4, NVFP4, FP8_BLOCKS = (4 + 20 / 128) / 8, 4.5 / 8, 1 + 4 / 128**2
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round"}


def group(targets, **weights):
    return {
        "targets": targets,
        "weights": {"num_bits": 4, "type": "float", "group_size": 16} | weights,
    }


def compressed(*groups, **rest):
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(groups)), **rest}


def modelopt(algorithm, **rest):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **rest}


def size(attention, mlp):
    return REST + 8 * ATTENTION * attention + 6 * MLP * mlp


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (FP8 | {"modules_to_not_convert": ["self_attn", "gate", "mlp.gate"]}, size(2, FP8_BLOCKS)),
        (FP8 | {"ignored_layers": ["model.layers.1"]}, size(*[1 + FP8_BLOCKS / 2] * 2)),
        (FP8 | {"modules_to_not_convert": ["model.layers.*.mlp"]}, size(FP8_BLOCKS, 2)),
        (FP8 | {"modules_to_not_convert": ["visual.layers.0.mlp"]}, size(FP8_BLOCKS, FP8_BLOCKS)),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}}}, size(2, INT4)),
        (GPTQ | {"dynamic": {r"+:.*\.mlp\.": {"bits": 8}}}, size(INT4, (8 + 24 / 128) / 8)),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp"]]}, size(2, INT4)),
        (
            GPTQ | {"quant_method": "auto-round", "extra_config": {"self_attn": {"bits": 16}}},
            size(2, INT4),
        ),
        (compressed(group(["Linear"]), ignore=["re:.*self_attn.*"]), size(2, NVFP4)),
        (compressed(group(["re:.*mlp.*"])), size(2, NVFP4)),
        (compressed(group(["LlamaMLP"])), size(2, NVFP4)),
        (compressed(group(["Linear"]), format="dense"), size(2, 2)),
        (FP8 | {"ignored_layers": ["qkv_proj", "o_proj"]}, size(2, FP8_BLOCKS)),
        (FP8 | {"ignored_layers": ["gate_up_proj", "down_proj"]}, size(FP8_BLOCKS, 2)),
        (AUTO_ROUND | {"block_name_to_quantize": "visual.blocks,model.layers"}, size(INT4, INT4)),
        (AUTO_ROUND | {"block_name_to_quantize": ["model.layers.1"]}, size(*[1 + INT4 / 2] * 2)),
        (
            compressed(
                group(["Linear"]), group(["re:.*attn"], num_bits=8, block_structure=[128, 128])
            ),
            size(FP8_BLOCKS, NVFP4),
        ),
        (compressed(kv_cache_scheme={"num_bits": 8, "type": "float"}), size(2, 2)),
        (modelopt("NVFP4", ignore=["*.self_attn*"]), size(2, NVFP4)),
        (
            modelopt(
                "MIXED_PRECISION",
                quantized_layers={"model.layers.0.mlp": {"quant_algo": "W4A16_NVFP4"}},
            ),
            size(2, 1 + NVFP4 / 2),
        ),
    ],
    ids=str,
)
def test_each_module_has_the_format_that_the_checkpoint_gives_it(quantization, expected):
    config = LLAMA | {"quantization_config": quantization}
    assert lr.serve(config).weight_bytes == expected
    assert lr.serve(config, weights="bf16").weight_bytes == size(2, 2)
    assert lr.check(config, serve=True, batch=1, seq=8).agrees


def test_one_layer_that_is_left_out_is_not_taken_for_its_neighbours():
    def weights(*layers):
        skipped = FP8 | {"modules_to_not_convert": [f"model.layers.{i}" for i in layers]}
        return lr.serve(
            LLAMA | {"num_hidden_layers": 12, "quantization_config": skipped}
        ).weight_bytes

    assert (
        weights(1) - weights()
        == weights(7) - weights()
        == (4 * ATTENTION + 3 * MLP) * (2 - FP8_BLOCKS)
    )


def test_kimi_quantises_only_its_routed_experts():
    plan, routed = lr.serve("kimi-k2.5"), 60 * 384 * 3 * 7168 * 2048
    assert plan.weight_bytes == 2 * (plan.parameters - routed + 471_143_920) + routed * 4.5 / 8


@pytest.mark.parametrize(
    "quantization",
    [modelopt("FP3"), FP8 | {"ignore": ["re:("]}, FP8 | {"ignore": [3]}, {"quant_method": "hqq"}],
    ids=str,
)
def test_a_format_that_is_not_understood_is_refused(quantization):
    with pytest.raises(lr.UsageError, match="--weights"):
        lr.serve(LLAMA | {"quantization_config": quantization})


def folder_with(folder, files):
    for name, content in ({"config.json": LLAMA} | files).items():
        (folder / name).write_bytes(
            content if isinstance(content, bytes) else json.dumps(content).encode()
        )
    return folder


def test_a_file_beside_the_config_gives_the_weights_and_vllms_cache(tmp_path):
    beside = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    folder = folder_with(tmp_path, {"hf_quant_config.json": beside})
    for source in (folder, folder / "config.json"):
        assert lr.serve(source).weight_bytes == size(NVFP4, NVFP4)
    asked = ({"kernels": "vllm"}, {"kernels": "vllm", "kv_dtype": "bf16"}, {})
    assert [lr.serve(folder, **options).kv_bytes_per_token for options in asked] == [
        512,
        1024,
        1024,
    ]


def safetensors(dtype, width, **counts):
    """Only the header is read, so the data is left out."""
    entries = {
        name: {"dtype": dtype, "shape": [count], "data_offsets": [0, count * width]}
        for name, count in counts.items()
    }
    header = json.dumps(entries | {"__metadata__": {"format": "pt"}}).encode()
    return len(header).to_bytes(8, "little") + header


def index(total):
    return {"metadata": {"total_size": total}, "weight_map": {"w": "absent.safetensors"}}


VALUES = size(2, 2) // 2
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]


@pytest.mark.parametrize(
    ("files", "note"),
    [
        ({"model.safetensors": safetensors("BF16", 2, w=VALUES)}, None),
        ({"model.safetensors": safetensors("F32", 4, w=VALUES)}, None),
        ({"model.safetensors": safetensors("BF16", 2, w=VALUES, **{"mtp.w": VALUES})}, None),
        ({"model.safetensors": b"version https://git-lfs.github.com/spec/v1"}, None),
        ({"model.safetensors": safetensors("BF16", 2, w=2 * VALUES)}, "too low"),
        ({"model.safetensors": safetensors("F8_E4M3", 1, w=VALUES)}, "too high"),
        (dict.fromkeys(SHARDS, safetensors("BF16", 2, w=VALUES // 2)), None),
        (dict.fromkeys(SHARDS, safetensors("BF16", 2, w=VALUES)), "too low"),
        ({SHARDS[0]: safetensors("BF16", 2, w=VALUES // 2)}, None),
        ({"model.safetensors": b"\xff" * 20}, "cannot be read"),
        ({"model.safetensors.index.json": index(2 * VALUES)}, None),
        ({"model.safetensors.index.json": index(3 * VALUES)}, "too low"),
        ({"model.safetensors.index.json": b"{"}, "cannot be read"),
        ({"model.onnx": b""}, "holds ONNX files"),
    ],
)
def test_the_planned_weights_are_held_to_the_folders_files(tmp_path, files, note):
    warnings = lr.serve(folder_with(tmp_path, files)).warnings
    assert [note in warning for warning in warnings] == [True] if note else not warnings


def test_mlxs_quantisation_is_not_passed_over():
    with pytest.raises(lr.UsageError, match=r"'mlx'.*--weights"):
        lr.serve(LLAMA | {"quantization": {"group_size": 64, "bits": 4}})


def test_a_key_counts_only_where_transformers_reads_it():
    def added(config, **changes):
        return lr.serve(config | changes).parameters - lr.serve(config).parameters

    small = LLAMA | {"num_key_value_heads": 4}
    text = small | {"model_type": "qwen3_vl_text", "tie_word_embeddings": True}
    nested = {"model_type": "qwen3_vl", "text_config": text}
    assert added(nested, tie_word_embeddings=True) == -100 * 128
    assert added(small | {"model_type": "qwen2_5_vl"}, head_dim=48) == 0
    assert added(LLAMA | {"model_type": "qwen3_5_moe"}, mlp_only_layers=[1]) == 0
    hybrid = small | {"model_type": "nemotron_h", "hybrid_override_pattern": "EE"}
    hybrid |= {"moe_latent_size": 32, "moe_intermediate_size": 8}
    hybrid |= {"moe_shared_expert_intermediate_size": 16}
    assert added(hybrid, tie_word_embeddings=True) == 0
    assert added(hybrid, mlp_bias=True) == 2 * ((16 + 128) + (32 + 128))
