"""Pools that vLLM 0.32 logged, beside our plans and kvplan's.

    python benchmarks/vllm_logs.py

Those of the text models were used for no correction. Those with towers were used for one.

The logged tokens and kvplan's errors are from docs/validation.md in ShawnNotFound/kvplan at 1e8da66
(Apache-2.0). The configs that are no presets are rebuilt from the models' sizes.
"""

import statistics
from typing import Any

import liverange

USUAL = {"utilization": 0.9, "batch": 1, "seq": 4096, "chunk": 8192, "max_seqs": 256}
KEYS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)


def omni(*sizes: int) -> dict[str, Any]:
    thinker = {
        "text_config": dict(zip(KEYS, sizes)),
        "vision_config": {"hidden_size": 1280, "out_hidden_size": sizes[1]},
        "audio_config": {"output_dim": sizes[1]},
    }
    return {"model_type": "qwen2_5_omni", "thinker_config": thinker}


TIED = {"tie_word_embeddings": True}
MODELS = {
    "Qwen2.5-Omni-3B": omni(36, 2048, 11008, 16, 2, 151936),
    "Qwen2.5-Omni-7B": omni(28, 3584, 18944, 28, 4, 152064),
    "Granite 1B-A400M": dict(zip(KEYS, (24, 1024, 512, 16, 8, 49155)))
    | {"model_type": "granitemoe", "num_local_experts": 32, "num_experts_per_tok": 8, **TIED}
    | {"max_position_embeddings": 131072},
    "Qwen3-1.7B-FP8": dict(zip(KEYS, (28, 2048, 6144, 16, 8, 151936)))
    | {"model_type": "qwen3", "max_position_embeddings": 40960, **TIED}
    | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
}
# The model, the card, tp, --enforce-eager, the tokens that were logged, and kvplan's error in %.
LOGS = [
    ("llama-3.2-3b", "a6000", 1, False, 329_728, 0.36),
    ("llama-3.2-3b", "a6000", 1, True, 335_968, 0.11),
    ("llama-3.1-8b", "a6000", 2, False, 558_192, -0.22),
    ("llama-3.1-8b", "a6000", 2, True, 564_432, 0.03),
    ("qwen2.5-vl-7b", "a5000", 1, True, 62_144, 1.56),
    ("qwen2.5-vl-7b", "a5000", 2, True, 434_848, -0.69),
    ("Qwen2.5-Omni-7B", "a6000", 1, True, 455_680, -0.21),
    ("Qwen2.5-Omni-7B", "a6000", 2, True, 1_218_704, 0.03),
    ("Qwen2.5-Omni-3B", "a6000", 1, True, 951_472, -0.15),
    ("Qwen2.5-Omni-3B", "a6000", 1, False, 938_848, -0.26),
    ("Qwen2.5-Omni-3B", "a5000", 1, True, 326_416, 0.25),
    ("Qwen2.5-Omni-3B", "a6000", 2, True, 2_142_448, -0.15),
    ("Granite 1B-A400M", "a6000", 1, True, 866_288, -0.07),
    ("Granite 1B-A400M", "a5000", 1, False, 390_032, -0.29),
    ("Granite 1B-A400M", "a6000", 2, False, 1_775_808, 0.03),
    ("Qwen3-1.7B-FP8", "a6000", 1, False, 369_600, 0.47),
    ("Qwen3-1.7B-FP8", "a5000", 1, False, 168_688, 1.01),
    ("Qwen3-1.7B-FP8", "a5000", 1, True, 174_080, 0.40),
]


def error(name: str, device: str, tp: int, is_eager: bool, tokens: int) -> float:
    options: dict[str, Any] = USUAL | {"device": device, "tp": tp, "enforce_eager": is_eager}
    plan = liverange.serve(MODELS.get(name, name), kernels="vllm", vllm_version="0.32", **options)
    return 100 * ((plan.kv_capacity_tokens or 0) / tokens - 1)


if __name__ == "__main__":
    print("| Models | Planner | Mean absolute error | Too high | Most too high | Most too low |")
    print("|---|---|--:|--:|--:|--:|")
    for kind, has_tower in (("Text", False), ("With towers", True)):
        logs = [log for log in LOGS if log[0].lower().startswith("qwen2.5") == has_tower]
        errors = {"liverange": [error(*x[:5]) for x in logs], "kvplan": [x[5] for x in logs]}
        for name, own in errors.items():
            mean, high = statistics.mean(map(abs, own)), f"{sum(e > 0 for e in own)} of {len(own)}"
            print(
                f"| {kind} | {name} | {mean:.2f}% | {high} | {max(own):+.2f}% | {min(own):+.2f}% |"
            )
