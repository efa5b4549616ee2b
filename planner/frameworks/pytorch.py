"""A plain PyTorch loop, with DDP or FSDP2."""

from collections.abc import Iterator, Mapping
from typing import Any

from liverange.frameworks.base import Framework
from liverange.frameworks.launch.loading import call, half, model_lines, program, runnable_optimizer
from liverange.frameworks.launch.script import Launch, Script
from liverange.frameworks.launch.snippet import Snippet
from liverange.frameworks.libraries import FSDP_OFFERS, PEFT_DEFAULTS


class PlainLoop(Framework):
    def runs(self, given: Mapping[str, Any]) -> bool:
        """FSDP2 shards everything, and offloads the optimizer only with the parameters."""
        is_partial = given.get("zero") in (1, 2) or given.get("offload") == ("optimizer",)
        return super().runs(given) and not is_partial and given.get("precision") != "mixed"


FRAMEWORK = PlainLoop(
    "a plain loop",
    {"precision": "bf16", "attention": "sdpa", "sizes": "varying", **PEFT_DEFAULTS},
    FSDP_OFFERS._replace(by_hand=()),
    has_fsdp=True,
)
_OPTIMIZERS = {
    "adamw": "torch.optim.AdamW",
    "sgd": "torch.optim.SGD",
    "adamw8bit": "bitsandbytes.optim.AdamW8bit",
    "paged_adamw8bit": "bitsandbytes.optim.PagedAdamW8bit",
}
_STEPS = {"foreach": {"foreach": "True"}, "fused": {"fused": "True"}, "loop": {"foreach": "False"}}


def write(launch: Launch) -> Script:
    script, setup = Script(), launch.setup
    is_sharded = setup.shards == 3
    has_policy = is_sharded and setup.precision == "mixed"
    autocasts = setup.precision in ("autocast", "fp16")
    script.say("precision", has_policy or setup.precision != "mixed")
    script.reasons["precision"] = "without FSDP2 it keeps no master copy. See --precision autocast"
    in_fp32 = setup.loads_in_fp32 or (has_policy and not setup.lora)
    lines = ["torch.cuda.set_device(int(os.environ['LOCAL_RANK']))"]
    if is_sharded or setup.dp > 1:
        lines.append("torch.distributed.init_process_group()")
    lines += model_lines(launch, script, in_fp32)
    lines += _sharded(launch, script, has_policy) if is_sharded else _replicated(launch)
    lines += _optimizer(launch, script)
    lines += _loop(launch, autocasts)
    script.say("dp microbatches")
    script.reasons["cp"] = "run it under torch.distributed.tensor.experimental.context_parallel"
    title = f"train.py, on batches of {launch.batch:,} x {launch.seq:,} tokens"
    script.snippets += [
        Snippet(title, program(script, lines)),
        Snippet("The command", f"{launch.launcher} train.py"),
    ]
    return script


def _loop(launch: Launch, autocasts: bool) -> Iterator[str]:
    """Only the loss is kept of the model's output, so that the logits are freed."""
    count, scales = launch.setup.microbatches, launch.setup.precision == "fp16"
    forward = "loss = model(**batch.to('cuda')).loss" + (f" / {count}" if count > 1 else "")
    if scales:
        yield "scaler = torch.amp.GradScaler()"
    yield "model.train()"
    yield "for count, batch in enumerate(BATCHES, 1):"
    if autocasts:
        yield f"    with torch.autocast('cuda', {half(launch)}):"
    yield f"        {forward}" if autocasts else f"    {forward}"
    yield "    scaler.scale(loss).backward()" if scales else "    loss.backward()"
    yield f"    if count % {count} == 0:"
    steps = ("scaler.step(optimizer)", "scaler.update()") if scales else ("optimizer.step()",)
    yield from (f"        {line}" for line in (*steps, "optimizer.zero_grad()"))


def _replicated(launch: Launch) -> Iterator[str]:
    if launch.setup.weights not in ("nf4", "int8"):  # Those are loaded onto the device.
        yield "model.cuda()"
    if launch.setup.dp > 1:
        yield "model = torch.nn.parallel.DistributedDataParallel(model)"


def _sharded(launch: Launch, script: Script, has_policy: bool) -> Iterator[str]:
    script.say("zero")
    policies = {}
    if has_policy:
        policies["mp_policy"] = "fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)"
    if script.say("offload:parameters offload:optimizer", "parameters" in launch.setup.offload):
        policies["offload_policy"] = "fsdp.CPUOffloadPolicy()"
    yield "from torch.distributed import fsdp"
    yield call("policies = dict", policies)
    yield "layers = [m for m in model.modules() if type(m).__name__ in model._no_split_modules]"
    yield "for unit in [*layers, model]:\n    fsdp.fully_shard(unit, **policies)"


def _optimizer(launch: Launch, script: Script) -> Iterator[str]:
    setup = launch.setup
    script.say("optimizer_impl")
    script.say("zero", not setup.shards)
    script.reasons["offload:optimizer"] = "FSDP2 offloads it only with the parameters"
    name = runnable_optimizer(launch, script)
    kind = _OPTIMIZERS[name]
    arguments = {} if name.endswith("8bit") else _STEPS[setup.optimizer_impl]
    yield "trained = [p for p in model.parameters() if p.requires_grad]"
    if script.say("zero", setup.shards == 1 and setup.dp > 1):
        yield "from torch.distributed.optim import ZeroRedundancyOptimizer"
        yield call("optimizer = ZeroRedundancyOptimizer", arguments, "trained", kind)
    else:
        yield call(f"optimizer = {kind}", arguments, "trained")
