"""A training setup in words, and the notes that it calls for."""

from collections.abc import Iterator

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.experts import Experts
from liverange.scenarios.training.setup import TrainingSetup


def described(setup: TrainingSetup, model: Architecture) -> str:
    weights = setup.recipe(model).weights
    parts = [
        f"{setup.precision} precision",
        f"{setup.kernels} kernels",
        f"{setup.attention} attention",
        f"recompute {setup.recompute}",
        f"{setup.optimizer} ({setup.optimizer_impl})",
        f"{setup.microbatches:,} micro-batch{'es' * (setup.microbatches > 1)}",
    ]
    optional = {
        "one device": setup.tp * setup.pp * setup.dp == 1,
        f"{setup.tp * setup.pp * setup.dp:,} devices": setup.tp * setup.pp * setup.dp > 1,
        f"tp {setup.tp}": setup.tp > 1,
        "sequence parallel": setup.sequence_parallel,
        f"pp {setup.pp} ({setup.schedule}, interleave {setup.interleave})": setup.pp > 1,
        f"dp {setup.dp:,} (ZeRO {setup.zero})": setup.dp > 1,
        f"ep {setup.ep} (the fullest rank gets {setup.imbalance:g} times the mean)": setup.ep > 1,
        f"the loss in {setup.loss_chunks} chunks": setup.loss_chunks > 1,
        "fp32 gradients": setup.fp32_gradients,
        f"LoRA rank {setup.lora} on {','.join(setup.lora_targets)}": setup.lora > 0,
    }
    parts += [part for part, applies in optional.items() if applies]
    if weights:
        parts.append(
            f"{weights.name} frozen weights{f' ({weights.scales})' if weights.scales else ''}"
        )
    return f"{', '.join(parts)}."


def setup_notes(setup: TrainingSetup, model: Architecture) -> Iterator[str]:
    if setup.microbatches < setup.pp:
        yield f"the pipeline is not full. For a full one, add --microbatches {setup.pp}."
    if setup.zero and setup.dp == 1:
        yield "ZeRO shards over data-parallel ranks, and there is one. Add --dp N."
    if setup.zero >= 2 and setup.dp > 1 and setup.pp > 1:
        yield (
            "each micro-batch's gradients are taken to be sharded at once. PyTorch's pipelines "
            "keep an FSDP stage's weights and gradients whole until the last: see --zero 1."
        )
    if setup.schedule == "gpipe" and setup.pp == 1:
        yield "--schedule is for a pipeline, and there is one stage. Add --pp N."
    if setup.recompute == "selective" and setup.attention == "flash":
        yield "flash attention saves no scores, so selective recomputation changes nothing."
    if model.stored_as and not setup.lora:
        yield "the checkpoint is quantised, but training all of it needs it unquantised."
    if setup.lora and setup.kernels == "transformers" and setup.precision in ("bf16", "mixed"):
        yield (
            "adapters take 16 bits, as with peft's autocast_adapter_dtype=False. By default "
            "it makes them fp32, and each then saves a copy of its input."
        )
    if setup.lora and model.blocks_of(Experts) and {"gate", "up", "down"} & {*setup.lora_targets}:
        yield "routed experts get no adapters."
