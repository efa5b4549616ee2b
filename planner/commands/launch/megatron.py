"""Megatron-LM's flags, as megatron/training/arguments.py has them in Megatron Core 0.20."""

from collections.abc import Iterator

from liverange.commands.launch.job import Draft, Job
from liverange.commands.launch.words import command
from liverange.results.launch import Snippet
from liverange.transforms.training.pipeline import split_layers

_Flags = Iterator[tuple[object, ...]]


def write(job: Job) -> Draft:
    draft, setup = Draft(), job.setup
    flags = [
        *_sizes(job, draft),
        *_pipeline(job, draft),
        *_state(job, draft),
        *_activations(job, draft),
    ]
    # It insists on this before Blackwell, and its FSDP on the opposite.
    is_serial = setup.tp * setup.cp > 1 and setup.shards < 2
    script = "pretrain_gpt.py" if job.model.causal else "pretrain_bert.py"
    start = f"{'CUDA_DEVICE_MAX_CONNECTIONS=1 ' * is_serial}{job.launcher} {script}"
    title = "Megatron-LM, before the flags of your model, data and learning rate"
    draft.snippets.append(Snippet(title, command(start, flags)))
    return draft


def _sizes(job: Job, draft: Draft) -> _Flags:
    setup = job.setup
    yield "--seq-length", job.seq
    yield "--micro-batch-size", job.batch
    yield "--global-batch-size", job.global_batch
    draft.say("microbatches dp tp pp cp ep expert_tp")
    sizes = {"tensor-model": setup.tp, "pipeline-model": setup.pp, "context": setup.cp}
    for name, size in (sizes | {"expert-model": setup.ep}).items():
        if size > 1:
            yield f"--{name}-parallel-size", size
    if setup.expert_tp:
        yield "--expert-tensor-parallel-size", setup.expert_tp
    if setup.ep > 1:  # Its default gathers every rank's tokens.
        yield "--moe-token-dispatcher-type", "alltoall"
    if setup.cp > 1 and job.seq % (2 * setup.cp):
        draft.remarks.append(f"Megatron-LM needs a length that is a multiple of {2 * setup.cp}.")
    if draft.say("sequence_parallel") and setup.sequence_parallel:
        yield ("--sequence-parallel",)
    elif setup.tp > 1 and job.model.expert_count:
        draft.said.discard("tp")
        draft.reasons["tp"] = "with experts it refuses to run without --sequence-parallel"


def _pipeline(job: Job, draft: Draft) -> _Flags:
    setup, layers = job.setup, len(job.model.layers)
    draft.say("interleave")
    if layers % (setup.pp * setup.interleave):
        stages = split_layers(layers, setup.pp, setup.interleave)
        chunks = (chunk for turn in zip(*stages) for chunk in turn)
        yield "--pipeline-model-parallel-layout", f"E{'|'.join(f't*{len(c)}' for c in chunks)},L"
    elif setup.interleave > 1:
        yield "--num-virtual-stages-per-pipeline-rank", setup.interleave


def _state(job: Job, draft: Draft) -> _Flags:
    setup = job.setup
    flags = {"mixed": "--bf16", "fp16": "--fp16", "fp32": None}
    draft.reasons["precision"] = "it keeps 16-bit weights with an fp32 master copy"
    if name := flags.get(setup.precision, "--bf16"):
        yield (name,)
    draft.say("precision", setup.precision in flags)
    draft.say("fp32_gradients")
    if setup.precision == "fp16" and setup.fp32_gradients:
        yield ("--accumulate-allreduce-grads-in-fp32",)
    elif name == "--bf16" and not setup.fp32_gradients:
        yield ("--grad-reduce-in-bf16",)
    if draft.say("optimizer", setup.optimizer == "sgd"):
        yield "--optimizer", "sgd", "--sgd-momentum", 0
    on_host = "optimizer" in setup.offload and setup.optimizer == "adamw" and setup.shards < 2
    draft.say("zero")
    if setup.shards or on_host:
        yield ("--use-distributed-optimizer",)
    if setup.shards >= 2:
        yield "--use-megatron-fsdp", "--ckpt-format", "fsdp_dtensor"
        yield "--data-parallel-sharding-strategy", "optim_grads" + "_params" * (setup.shards == 3)
    if draft.say("offload:optimizer", on_host):
        yield "--optimizer-cpu-offload", "--use-precision-aware-optimizer"


def _activations(job: Job, draft: Draft) -> _Flags:
    setup = job.setup
    draft.say("attention")
    yield "--attention-backend", "unfused" if setup.attention == "eager" else "flash"
    if draft.say("recompute", setup.recompute in ("selective", "full")):
        yield "--recompute-granularity", setup.recompute
    if setup.recompute == "full":
        yield "--recompute-method", "uniform", "--recompute-num-layers", 1
    if draft.say("loss", setup.loss == "fused"):
        yield ("--cross-entropy-loss-fusion",)
    can_offload = setup.pp == 1 and setup.recompute == "none"
    draft.reasons["offload:activations"] = "it offloads them only without --pp and --recompute"
    if draft.say("offload:activations", "activations" in setup.offload and can_offload):
        yield "--cpu-offloading-num-layers", len(job.model.layers) - 1
