"""Real PyTorch steps of every family, measured afresh beside liverange's plans.

    python benchmarks/pytorch_peaks.py [--only WORD ...] [--every-step]

Needs torch, transformers and peft. The models are tiny and have a small vocabulary, so that the
layers set the peak and not the loss: an error in any one of their tensors shows. The last table
counts parameters on the meta device, for configs that rely on defaults or set rare options.
"""

import argparse
import itertools
import statistics
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from pytorch_steps import Measured, Step, build_model, measure, text_parameters

import liverange
from liverange.runtimes.registry import find_target, placed

Config = dict[str, Any]

SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 176,
    "vocab_size": 200,
}
GROUPED = SIZES | {"num_key_value_heads": 2}
WINDOWED = GROUPED | {"sliding_window": 48}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
LATENT = {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
GROUPS = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
DEEPSEEK = SIZES | ROUTED | LATENT | GROUPS | {"v_head_dim": 24, "num_key_value_heads": 4}
INDEXED = DEEPSEEK | {"index_n_heads": 4, "index_head_dim": 16, "index_topk": 32}
PLAIN = GROUPED | {"head_dim": 32, "pad_token_id": 0}
LINEAR = PLAIN | {
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
SHARED = ROUTED | {"num_experts": 8, "shared_expert_intermediate_size": 48}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 24}
GEMMA4 = WINDOWED | {"head_dim": 32, "global_head_dim": 48, "hidden_size_per_layer_input": 0}
LOCAL_GLOBAL = ["sliding_attention", "full_attention"]
TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 2}
AUDIO = {"encoder_layers": 2, "d_model": 32, "encoder_ffn_dim": 48, "encoder_attention_heads": 2}
AUDIO |= {"output_dim": 64, "max_source_positions": 16}


def with_tower(text: Config) -> Config:
    """transformers has no language model of the text part alone."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    tower = TOWER | {"out_hidden_size": 64, "num_position_embeddings": 16}
    return {"text_config": text | {"head_dim": 16, "rope_parameters": rope}, "vision_config": tower}


FAMILIES: dict[str, Config] = {
    "gpt2": {"n_embd": 64, "n_layer": 3, "n_head": 4, "n_positions": 256, "vocab_size": 200},
    "bert": SIZES,
    "gpt_neox": SIZES,
    "llama": GROUPED,
    "mistral": WINDOWED,
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 32},
    "gemma2": WINDOWED | {"head_dim": 32},
    "gemma3_text": WINDOWED | {"head_dim": 32, "sliding_window_pattern": 2},
    "phi3": SIZES | {"pad_token_id": 0},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "qwen3_moe": GROUPED | ROUTED | {"num_experts": 8, "norm_topk_prob": True},
    "deepseek_v3": DEEPSEEK,
    "gpt_oss": WINDOWED | {"head_dim": 32, "num_local_experts": 8, "intermediate_size": 64},
    "granite": GROUPED,
    "granitemoe": GROUPED | {"num_local_experts": 4},
    "smollm3": GROUPED | {"pad_token_id": 0, "no_rope_layer_interval": 2},
    "ministral3": PLAIN,
    "olmo2": GROUPED,
    "olmo3": WINDOWED | {"num_hidden_layers": 4},
    "minimax_m2": PLAIN | {"num_local_experts": 8, "num_experts_per_tok": 2, "rotary_dim": 16},
    "glm4_moe": PLAIN | ROUTED | GROUPS | {"use_qk_norm": True, "attention_bias": True},
    "deepseek_v2": DEEPSEEK,
    "deepseek_v32": INDEXED,
    "glm_moe_dsa": INDEXED | {"indexer_types": ["full", "shared", "full"]},
    "llama4_text": PLAIN
    | {
        "num_hidden_layers": 4,
        "num_local_experts": 4,
        "intermediate_size": 96,
        "intermediate_size_mlp": 176,
        "interleave_moe_layer_step": 2,
        "attention_chunk_size": 48,
    },
    "qwen2_5_vl": with_tower(GROUPED),
    "qwen2_5_omni_thinker": with_tower(GROUPED) | {"audio_config": AUDIO},
    "qwen3_vl": with_tower(GROUPED),
    "qwen3_vl_moe": with_tower(GROUPED | ROUTED | {"num_experts": 8}),
    "qwen3_next": LINEAR | SHARED,
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR | SHARED,
    "nemotron_h": PLAIN
    | MAMBA
    | ROUTED
    | {
        "hybrid_override_pattern": "M-M*EME",
        "chunk_size": 32,
        "n_routed_experts": 8,
        "moe_shared_expert_intermediate_size": 96,
        "moe_latent_size": 32,
    },
    "gemma4_text": GEMMA4
    | {
        "layer_types": [LOCAL_GLOBAL[0], *LOCAL_GLOBAL],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 48,
    },
    "gemma4_text/shared": GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": LOCAL_GLOBAL * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 200,
    },
}
DROPOUTS = {
    "gpt2": ("attn_pdrop", "embd_pdrop", "resid_pdrop"),
    "bert": ("attention_probs_dropout_prob", "hidden_dropout_prob"),
    "gpt_neox": ("attention_dropout", "hidden_dropout"),
    "phi3": ("attention_dropout", "resid_pdrop"),
}

LARGE = SIZES | {"hidden_size": 256, "num_attention_heads": 32, "num_hidden_layers": 7}
NEEDED: dict[str, Config] = {"nemotron_h": {"hybrid_override_pattern": "M-M*EME"}}
OPTIONS: list[Config] = [
    {},
    {"tie_word_embeddings": True},
    {"tie_word_embeddings": False},
    {"attention_bias": True, "mlp_bias": True},
    {"attention_bias": False},
    {"head_dim": 48},
    {"num_key_value_heads": None},
    {"q_lora_rank": None, "attention_bias": True},
    {"n_shared_experts": 2, "first_k_dense_replace": 0},
    {"mlp_only_layers": [1, 3]},
    {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
    {"n_inner": 96, "type_vocab_size": 1, "max_position_embeddings": 96},
]


@dataclass(frozen=True)
class Row:
    family: str
    step: Step
    real: Measured
    planned: Measured

    def error(self, figure: str) -> float:
        real, planned = getattr(self.real, figure), getattr(self.planned, figure)
        return float((planned - real) / max(real, 1))


def steps(family: str) -> Iterator[Step]:
    """transformers has no sdpa for two families, and the CPU's is not fused with dropout."""
    for attention in ("eager",) if family in ("gemma2", "gpt_oss") else ("eager", "sdpa"):
        usual = Step(attention=attention)
        for precision, checkpointing in itertools.product(("fp32", "bf16", "autocast"), (0, 1)):
            yield replace(usual, precision=precision, checkpointing=bool(checkpointing))
        yield replace(usual, batch=1)
        yield replace(usual, lora=8)
        yield replace(usual, lora=8, checkpointing=True)
        yield replace(usual, mode="prefill")
        yield replace(usual, mode="prefill", precision="fp32")
    yield Step(attention="eager", dropout=0.1)
    yield Step(attention="eager", precision="autocast", lora=8)


def config_for(family: str, step: Step) -> Config:
    config = {"model_type": family.partition("/")[0], **FAMILIES[family]}
    dropouts = dict.fromkeys(DROPOUTS.get(family, ["attention_dropout"]), step.dropout)
    config |= (
        {"text_config": config["text_config"] | dropouts} if "text_config" in config else dropouts
    )
    if step.attention == "sdpa":
        # Unlike a flash kernel, sdpa would take a shorter window as a dense mask.
        config |= dict.fromkeys(
            config.keys() & {"sliding_window", "attention_chunk_size"}, 2 * step.seq
        )
    return config


def plan(config: Config, step: Step) -> Any:
    shared: dict[str, Any] = {
        name: getattr(step, name) for name in ("batch", "seq", "precision", "attention")
    }
    # What CUDA's kernels take within one operator cannot be seen here. cuda_jobs.py has that.
    shared["target"] = placed(find_target("pytorch"), None, "cpu")
    if step.mode == "prefill":
        logits = "all" if config["model_type"] == "bert" else "last"
        return liverange.serve(config, logits=logits, sizes="fixed", **shared)
    recompute = "full" if step.checkpointing else "none"
    return liverange.train(
        config, recompute=recompute, lora=step.lora, optimizer_impl="loop", **shared
    )


def compare(family: str, step: Step) -> Row:
    config = config_for(family, step)
    ours = plan(config, step)
    saved = ours.saved_bytes if step.mode == "train" else ours.kv_cache_bytes
    planned = Measured(ours.parameters, saved, ours.peak_bytes)
    return Row(family, step, measure(config, step), planned)


def label(step: Step) -> str:
    extras = {
        "checkpointing": step.checkpointing,
        "LoRA": step.lora,
        "dropout": step.dropout,
        "batch 1": step.batch == 1,
    }
    return " ".join([step.mode, step.precision, step.attention, *filter(extras.get, extras)])


def print_steps(rows: list[Row]) -> None:
    print("| Family | Step | Saved or cached bytes | Error | Peak bytes | Error |")
    print("|---|---|--:|--:|--:|--:|")
    for row in rows:
        saved = f"{row.real.saved_bytes:,} | {row.error('saved_bytes'):+.2%}"
        peak = f"{row.real.peak_bytes:,} | {row.error('peak_bytes'):+.2%}"
        print(f"| {row.family} | {label(row.step)} | {saved} | {peak} |")


def print_families(rows: list[Row]) -> None:
    print("| Family | Steps | Parameters | Saved, median | worst | Peak, median | worst |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    groups = {row.family: [r for r in rows if r.family == row.family] for row in rows}
    for family, group in (groups | {"all": rows}).items():
        cells = [family, str(len(group)), f"{max(abs(r.error('parameters')) for r in group):.2%}"]
        for figure in ("saved_bytes", "peak_bytes"):
            errors = [row.error(figure) for row in group]
            cells += [f"{statistics.median(map(abs, errors)):.2%}", f"{max(errors, key=abs):+.2%}"]
        print(f"| {' | '.join(cells)} |")


def print_parameter_counts(families: list[str]) -> None:
    print("| Family | Configs | Exact parameter counts | Wrong with |\n|---|--:|--:|---|")
    for family in families:
        counted, wrong = 0, []
        for options in OPTIONS:
            config = LARGE | {"pad_token_id": 0} | NEEDED.get(family, {}) | options
            config = {"text_config": config, "vision_config": {}} if "_vl" in family else config
            config["model_type"] = family
            try:
                with torch.device("meta"):
                    model = build_model(config, Step(attention="eager"))
            except Exception:  # Its validators raise errors of several libraries.
                continue
            counted += 1
            if liverange.serve(config).parameters != text_parameters(model):
                wrong.append(options)
        print(f"| {family} | {counted} | {counted - len(wrong)} | {wrong or ''} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[], help="words of a family's or step's name")
    parser.add_argument("--every-step", action="store_true", help="list those within 1%% too")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    rows = [
        compare(family, step)
        for family in FAMILIES
        for step in steps(family)
        if {family, *label(step).split()}.issuperset(arguments.only)
    ]
    if not rows:
        parser.error("no step has all of those words.")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n")
    print_families(rows)
    least = 0 if arguments.every_step else 0.01
    figures = ("saved_bytes", "peak_bytes")
    if listed := [row for row in rows if max(abs(row.error(f)) for f in figures) >= least]:
        print()
        print_steps(listed)
    print()
    print_parameter_counts(list(dict.fromkeys(row.family.partition("/")[0] for row in rows)))


if __name__ == "__main__":
    main()
