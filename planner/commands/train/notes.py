"""A training setup in words, and the notes that it calls for."""

from collections.abc import Iterator

from liverange.commands.train.allowances import ASSUMED_IMBALANCE
from liverange.frameworks.libraries import has_liger
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.experts import Experts
from liverange.frontends.transformer.quantization import WeightFormat
from liverange.frontends.transformer.recipe import Recipe
from liverange.support.notes import Note


def described(setup: TrainingSetup, weights: WeightFormat | None = None) -> str:
    parts = [
        f"framework {setup.framework}",
        f"{setup.precision} precision",
        f"{setup.kernels} kernels",
        f"{setup.attention} attention",
        f"recompute {setup.recompute}",
        f"{setup.optimizer} ({setup.optimizer_impl})",
        f"{setup.microbatches:,} micro-batch{'es' if setup.microbatches > 1 else ''}",
    ]
    optional = {
        "padded batches of varying length": setup.sizes == "varying",
        "classification": setup.task == "classification",
        "DPO on pairs, with a reference model": setup.task == "dpo",
        f"evaluation in batches of {setup.eval_batch}": bool(setup.eval_batch),
        f"the logits of {setup.eval_rows} sequences gathered": bool(setup.eval_rows),
        "gradients reduced after each micro-batch": setup.sync_each_batch,
        "one device": setup.devices == 1,
        f"{setup.devices:,} devices": setup.devices > 1,
        f"tp {setup.tp}": setup.tp > 1,
        "sequence parallel": setup.sequence_parallel,
        f"cp {setup.cp}": setup.cp > 1,
        f"pp {setup.pp} ({setup.schedule}, interleave {setup.interleave})": setup.pp > 1,
        f"dp {setup.dp:,} (ZeRO {setup.zero})": bool(setup.dp > 1 or setup.shards),
        f"{' and '.join(setup.offload)} on the host": bool(setup.offload),
        f"ep {setup.ep} (the fullest rank gets {setup.imbalance:g} times the mean)": setup.ep > 1,
        f"the loss in {setup.loss_chunks} chunks": setup.loss_chunks > 1,
        f"{setup.loss} loss": setup.loss != "plain",
        "whole experts": setup.tp > 1 and setup.expert_tp == 1,
        "fp32 gradients": setup.fp32_gradients,
        f"LoRA rank {setup.lora} on {','.join(setup.lora_targets)}": setup.lora > 0,
        f"{setup.lora_dtype} adapters": bool(setup.lora and setup.lora_dtype),
        f"adapter dropout {setup.lora_dropout:g}": setup.lora_dropout > 0,
    }
    parts += [part for part, applies in optional.items() if applies]
    if weights:
        parts.append(
            f"{weights.name} frozen weights{f' ({weights.scales})' if weights.scales else ''}"
        )
    return f"{', '.join(parts)}."


def setup_notes(setup: TrainingSetup) -> Iterator[Note]:
    if setup.microbatches < setup.pp:
        yield Note(
            "pipeline-not-full",
            f"the pipeline is not full. For a full one, add --microbatches {setup.pp}.",
            "microbatches",
        )
    if setup.zero and not setup.shards:
        yield Note(
            "one-rank", "ZeRO shards over data-parallel ranks, and there is one. Add --dp N.", "dp"
        )
    if setup.shards >= 2 and setup.pp > 1:
        yield Note(
            "sharded-pipeline",
            "each micro-batch's gradients are taken to be sharded at once. PyTorch's pipelines "
            "keep an FSDP stage's weights and gradients whole until the last: see --zero 1.",
            "zero",
        )
    if setup.keeps_whole_gradients:
        yield Note(
            "whole-gradients",
            "the Trainer keeps whole gradients until the last micro-batch. To shard them at once, "
            "give it accelerator_config={'gradient_accumulation_kwargs': {'sync_each_batch': "
            "True}} (--sync-each-batch).",
            "sync_each_batch",
        )
    if setup.eval_rows and setup.task != "classification":
        yield Note(
            "gathered-logits",
            "compute_metrics gathers all logits on the device. preprocess_logits_for_metrics can "
            "reduce them first (leave out --eval-rows), and eval_accumulation_steps=N moves them "
            "to the host (--eval-rows is then N batches).",
            "eval_rows",
        )
    if setup.schedule == "gpipe" and setup.pp == 1:
        yield Note(
            "one-stage", "--schedule is for a pipeline, and there is one stage. Add --pp N.", "pp"
        )
    if setup.recompute == "selective" and setup.attention != "eager":
        yield Note(
            "nothing-to-recompute",
            "flash attention saves no scores, so selective recomputation changes nothing.",
            "recompute",
        )
    if setup.code.has_fsdp and setup.zero in (1, 2):
        yield Note(
            "textbook-zero",
            f"--framework {setup.framework} has no ZeRO {setup.zero} of its own, so this is the "
            "textbook's. For DeepSpeed's, use --framework deepspeed.",
            "framework",
        )
    if not setup.code.offers.splits_model and setup.tp * setup.pp * setup.ep > 1:
        yield Note(
            "split-as-megatron",
            "tensor, pipeline and expert parallelism are planned as Megatron-LM does them.",
            "framework",
        )
    if setup.ep > 1 and setup.imbalance == 1:
        yield Note(
            "even-routing",
            "the peak is that of even routing. The required memory allows for a rank that gets "
            f"{ASSUMED_IMBALANCE} times the mean. If yours gets more, give that with --imbalance.",
            "imbalance",
        )
    if setup.cp > 1:
        yield Note(
            "gathered-context",
            "each attention gathers all ranks' keys and values. A ring, which passes them on part "
            "by part, needs less.",
            "cp",
        )
    if setup.has_fsdp and setup.optimizer == "adamw8bit":
        words = "bitsandbytes cannot step FSDP2's shards. Use torchao's AdamW8bit instead."
        yield Note("sharded-8bit", words, "optimizer")
    if setup.optimizer.startswith("paged"):
        yield Note(
            "paged-state",
            "paged state is counted on the host. The driver keeps it on the device while there is "
            "room, so nvidia-smi may show more.",
            "optimizer",
        )


def model_notes(setup: TrainingSetup, model: Architecture, recipe: Recipe) -> Iterator[Note]:
    weights, is_transformers = recipe.weights, setup.kernels == "transformers"
    if model.stored_as and not setup.lora:
        yield Note(
            "quantised-checkpoint",
            "the checkpoint is quantised, but training all of it needs it unquantised.",
            "lora",
        )
    if weights and is_transformers and weights.name == "mxfp4":
        yield Note(
            "dequantised-experts",
            "transformers cannot train through MXFP4, and dequantises the experts first.",
            "weights",
        )
    if weights and is_transformers and weights.is_bitsandbytes(True) and model.blocks_of(Experts):
        yield Note(
            "unquantised-experts",
            "bitsandbytes quantises only Linear layers, so the routed experts stay unquantised.",
            "weights",
        )
    if weights and weights.is_bitsandbytes(True) and setup.unquantised == "fp32":
        yield Note(
            "kbit-preparation",
            "what is not quantised is in fp32, as after prepare_model_for_kbit_training. If you do "
            "not call that, add --unquantised bf16.",
            "unquantised",
        )
    is_narrow = setup.precision in ("bf16", "mixed") and not (
        setup.code.is_real_code or setup.lora_dtype
    )
    if setup.lora and is_transformers and is_narrow:
        yield Note(
            "narrow-adapters",
            "adapters take 16 bits here. peft makes them fp32, and each then saves a copy of its "
            "input: add --framework pytorch or --framework trainer.",
            "lora_dtype",
        )
    if setup.loss == "liger" and not has_liger(model):
        yield Note(
            "no-liger",
            f"Liger does not patch {model.family} models, so call its loss in your own code.",
            "loss",
        )
    if setup.lora and model.blocks_of(Experts) and {"gate", "up", "down"} & {*setup.lora_targets}:
        if recipe.adapts_experts:
            yield Note(
                "adapted-experts",
                "peft puts adapters on every routed expert too. To leave them out, use "
                "--lora-targets q,k,v,o.",
                "lora_targets",
            )
        else:
            yield Note("plain-experts", "routed experts get no adapters.", "lora_targets")
