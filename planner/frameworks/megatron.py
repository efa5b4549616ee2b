"""Megatron-LM. Its flags are those of megatron/training/arguments.py in Megatron Core 0.20."""

from collections.abc import Iterator, Mapping
from typing import Any

from liverange.frameworks.base import Framework, Offers
from liverange.frameworks.launch.script import Launch, Script
from liverange.frameworks.launch.shell import command
from liverange.frameworks.launch.snippet import Snippet
from liverange.transforms.training.pipeline import split_layers


class Megatron(Framework):
    def runs(self, given: Mapping[str, Any]) -> bool:
        """It has no adapters, no Liger, no autocast and no GPipe schedule."""
        is_foreign = given.get("loss") == "liger" or given.get("precision") == "autocast"
        is_gpipe = given.get("schedule") == "gpipe"
        return super().runs(given) and not (is_foreign or given.get("lora") or is_gpipe)

    def is_common_for(self, given: Mapping[str, Any]) -> bool:
        """Where it is meant, it is the default."""
        return False


FRAMEWORK = Megatron(
    "Megatron-LM",
    {"kernels": "megatron", "optimizer_impl": "fused", "fp32_gradients": True},
    Offers(zeros=(0, 1), offloads={("optimizer",): (1,)}, other_numerics=False),
    kernels="megatron",
    stack="megatron-core",
    has_fused_loss=True,
)
_Flags = Iterator[tuple[object, ...]]


def write(launch: Launch) -> Script:
    script, setup = Script(), launch.setup
    flags = [
        *_sizes(launch, script),
        *_pipeline(launch, script),
        *_state(launch, script),
        *_activations(launch, script),
    ]
    # It insists on this before Blackwell, and its FSDP on the opposite.
    is_serial = setup.tp * setup.cp > 1 and setup.shards < 2
    program = "pretrain_gpt.py" if launch.model.causal else "pretrain_bert.py"
    variables = "CUDA_DEVICE_MAX_CONNECTIONS=1 " if is_serial else ""
    start = f"{variables}{launch.launcher} {program}"
    title = "Megatron-LM, before the flags of your model, data and learning rate"
    script.snippets.append(Snippet(title, command(start, flags)))
    return script


def _sizes(launch: Launch, script: Script) -> _Flags:
    setup = launch.setup
    yield "--seq-length", launch.seq
    yield "--micro-batch-size", launch.batch
    yield "--global-batch-size", launch.global_batch
    script.say("microbatches dp tp pp cp ep expert_tp")
    script.say("task", setup.task == "lm")
    sizes = {"tensor-model": setup.tp, "pipeline-model": setup.pp, "context": setup.cp}
    for name, size in (sizes | {"expert-model": setup.ep}).items():
        if size > 1:
            yield f"--{name}-parallel-size", size
    if setup.expert_tp:
        yield "--expert-tensor-parallel-size", setup.expert_tp
    if setup.ep > 1:  # Its default gathers every rank's tokens.
        yield "--moe-token-dispatcher-type", "alltoall"
    if setup.cp > 1 and launch.seq % (2 * setup.cp):
        script.remarks.append(f"Megatron-LM needs a length that is a multiple of {2 * setup.cp}.")
    if script.say("sequence_parallel") and setup.sequence_parallel:
        yield ("--sequence-parallel",)
    elif setup.tp > 1 and launch.model.expert_count:
        script.said.discard("tp")
        script.reasons["tp"] = "with experts it refuses to run without --sequence-parallel"


def _pipeline(launch: Launch, script: Script) -> _Flags:
    setup, layers = launch.setup, len(launch.model.layers)
    script.say("interleave")
    if layers % (setup.pp * setup.interleave):
        stages = split_layers(layers, setup.pp, setup.interleave)
        chunks = (chunk for turn in zip(*stages) for chunk in turn)
        yield "--pipeline-model-parallel-layout", f"E{'|'.join(f't*{len(c)}' for c in chunks)},L"
    elif setup.interleave > 1:
        yield "--num-virtual-stages-per-pipeline-rank", setup.interleave


def _state(launch: Launch, script: Script) -> _Flags:
    setup = launch.setup
    flags = {"mixed": "--bf16", "fp16": "--fp16", "fp32": None}
    script.reasons["precision"] = "it keeps 16-bit weights with an fp32 master copy"
    if name := flags.get(setup.precision, "--bf16"):
        yield (name,)
    script.say("precision", setup.precision in flags)
    script.say("fp32_gradients")
    if setup.precision == "fp16" and setup.fp32_gradients:
        yield ("--accumulate-allreduce-grads-in-fp32",)
    elif name == "--bf16" and not setup.fp32_gradients:
        yield ("--grad-reduce-in-bf16",)
    if script.say("optimizer", setup.optimizer == "sgd"):
        yield "--optimizer", "sgd", "--sgd-momentum", 0
    on_host = "optimizer" in setup.offload and setup.optimizer == "adamw" and setup.shards < 2
    script.say("zero")
    if setup.shards or on_host:
        yield ("--use-distributed-optimizer",)
    if setup.shards >= 2:
        yield "--use-megatron-fsdp", "--ckpt-format", "fsdp_dtensor"
        yield (
            "--data-parallel-sharding-strategy",
            "optim_grads_params" if setup.shards == 3 else "optim_grads",
        )
    if script.say("offload:optimizer", on_host):
        yield "--optimizer-cpu-offload", "--use-precision-aware-optimizer"


def _activations(launch: Launch, script: Script) -> _Flags:
    setup = launch.setup
    script.say("attention")
    yield "--attention-backend", "unfused" if setup.attention == "eager" else "flash"
    if script.say("recompute", setup.recompute in ("selective", "full")):
        yield "--recompute-granularity", setup.recompute
    if setup.recompute == "full":
        yield "--recompute-method", "uniform", "--recompute-num-layers", 1
    if script.say("loss", setup.loss == "fused"):
        yield ("--cross-entropy-loss-fusion",)
    can_offload = setup.pp == 1 and setup.recompute == "none"
    script.reasons["offload:activations"] = "it offloads them only without --pp and --recompute"
    if script.say("offload:activations", "activations" in setup.offload and can_offload):
        yield "--cpu-offloading-num-layers", len(launch.model.layers) - 1
