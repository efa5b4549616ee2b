"""The calls that give a plain PyTorch loop the plan's layout."""

from collections.abc import Iterator

from liverange.commands.launch.job import Draft, Job
from liverange.commands.launch.loading import call, half, model_lines
from liverange.results.launch import Snippet

_OPTIMIZERS = {
    "adamw": "torch.optim.AdamW",
    "sgd": "torch.optim.SGD",
    "adamw8bit": "bitsandbytes.optim.AdamW8bit",
    "paged_adamw8bit": "bitsandbytes.optim.PagedAdamW8bit",
}
_STEPS = {"foreach": {"foreach": "True"}, "fused": {"fused": "True"}, "loop": {"foreach": "False"}}


def write(job: Job) -> Draft:
    draft, setup = Draft(), job.setup
    is_sharded = setup.shards == 3
    has_policy = is_sharded and setup.precision == "mixed"
    autocasts = setup.precision in ("autocast", "fp16")
    draft.say("precision", has_policy or setup.precision != "mixed")
    draft.reasons["precision"] = "without FSDP2 it keeps no master copy. See --precision autocast"
    in_fp32 = (
        has_policy or setup.precision in ("fp32", "autocast") or (autocasts and not setup.lora)
    )
    lines = ["torch.cuda.set_device(int(os.environ['LOCAL_RANK']))"]
    if is_sharded or setup.dp > 1:
        lines.append("torch.distributed.init_process_group()")
    lines += model_lines(job, draft, in_fp32)
    lines += _sharded(job, draft, has_policy) if is_sharded else _replicated(job)
    lines += _optimizer(job, draft)
    if autocasts:
        scaled = ", and scale the loss with torch.amp.GradScaler()" * (setup.precision == "fp16")
        lines.append(f"# Run the model under torch.autocast('cuda', {half(job)}){scaled}.")
    draft.say("dp microbatches")
    draft.reasons["cp"] = "run it under torch.distributed.tensor.experimental.context_parallel"
    step = f"{setup.microbatches:,} of {job.batch:,} x {job.seq:,} tokens"
    lines.append(f"# Micro-batches in each step: {step}. Keep only the loss of the model's output.")
    draft.snippets += [
        Snippet("In train.py", "\n".join(lines)),
        Snippet("The command", f"{job.launcher} train.py"),
    ]
    return draft


def _replicated(job: Job) -> Iterator[str]:
    if job.setup.weights not in ("nf4", "int8"):  # Those are loaded onto the device.
        yield "model.cuda()"
    if job.setup.dp > 1:
        yield "model = torch.nn.parallel.DistributedDataParallel(model)"


def _sharded(job: Job, draft: Draft, has_policy: bool) -> Iterator[str]:
    draft.say("zero")
    policies = {}
    if has_policy:
        policies["mp_policy"] = "fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)"
    if draft.say("offload:parameters offload:optimizer", "parameters" in job.setup.offload):
        policies["offload_policy"] = "fsdp.CPUOffloadPolicy()"
    yield "from torch.distributed import fsdp"
    yield call("policies = dict", policies)
    yield "layers = [m for m in model.modules() if type(m).__name__ in model._no_split_modules]"
    yield "for unit in [*layers, model]:\n    fsdp.fully_shard(unit, **policies)"


def _optimizer(job: Job, draft: Draft) -> Iterator[str]:
    setup = job.setup
    draft.say("optimizer optimizer_impl")
    draft.say("zero", not setup.shards)
    draft.reasons["offload:optimizer"] = "FSDP2 offloads it only with the parameters"
    kind = _OPTIMIZERS[setup.optimizer]
    arguments = {} if setup.optimizer.endswith("8bit") else _STEPS[setup.optimizer_impl]
    yield "trained = [p for p in model.parameters() if p.requires_grad]"
    if draft.say("zero", setup.shards == 1 and setup.dp > 1):
        yield "from torch.distributed.optim import ZeroRedundancyOptimizer"
        yield call("optimizer = ZeroRedundancyOptimizer", arguments, "trained", kind)
    else:
        yield call(f"optimizer = {kind}", arguments, "trained")
