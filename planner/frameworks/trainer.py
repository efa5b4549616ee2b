"""Hugging Face's Trainer, as transformers 5.27 has it."""

from collections.abc import Iterator, Mapping
from typing import Any

from liverange.frameworks.base import Framework
from liverange.frameworks.launch.loading import call, model_lines, program, runnable_optimizer
from liverange.frameworks.launch.script import Launch, Script
from liverange.frameworks.launch.shell import environment
from liverange.frameworks.launch.snippet import Snippet
from liverange.frameworks.libraries import (
    FSDP_OFFERS,
    PEFT_DEFAULTS,
    has_liger,
    torch_splits_context,
)
from liverange.ir import dtypes
from liverange.transforms.training.data_parallel import Fsdp

_OPTIMIZERS = {"sgd": "sgd", "adamw8bit": "adamw_bnb_8bit", "paged_adamw8bit": "paged_adamw_8bit"}


class Trainer(Framework):
    def runs(self, given: Mapping[str, Any]) -> bool:
        """For these it hands the job to DeepSpeed."""
        needs_deepspeed = (
            given.get("zero") in (1, 2)
            or given.get("precision") == "mixed"
            or "optimizer" in given.get("offload", ())
        )
        return super().runs(given) and not needs_deepspeed

    def fsdp(self, precision: str) -> Fsdp:
        """Accelerate keeps what is trained in fp32, and reduces in the dtype of the passes."""
        return Fsdp(dtypes.FLOAT32, wraps_ends=True)


FRAMEWORK = Trainer(
    "the Trainer",
    {
        "precision": "bf16",
        "attention": "sdpa",
        "optimizer_impl": "fused",
        "sizes": "varying",
        **PEFT_DEFAULTS,
    },
    FSDP_OFFERS._replace(free={"sync_each_batch": True}),
    autocasts=True,
    has_fsdp=True,
    detaches_loss=True,
    defers_reduction=True,
    spares_embeddings=True,
    eval_batch=8,
    for_modules="pytorch",
)


def write(launch: Launch) -> Script:
    script, setup = Script(), launch.setup
    data = {"data_collator": "COLLATOR", **data_arguments(launch, script)}
    # The arguments come first, since they say how a sharded model is loaded.
    lines = [
        call("args = transformers.TrainingArguments", training_arguments(launch, script)),
        *model_lines(launch, script, setup.loads_in_fp32),
        call("trainer = transformers.Trainer", data, "model", "args"),
        "trainer.train()",
    ]
    title = f"train.py, for the Trainer, on sequences of up to {launch.seq:,} tokens"
    script.snippets += [
        Snippet(title, program(script, lines)),
        command(launch),
    ]
    return script


def command(launch: Launch) -> Snippet:
    """Under torchrun even one device would start NCCL, and copy what an evaluation gathers."""
    if launch.setup.devices > 1 or launch.setup.shards:
        return Snippet("The command", f"{launch.launcher} train.py")
    variables = f"{environment(launch.allocator)}CUDA_VISIBLE_DEVICES=0"
    return Snippet("The command", f"{variables} python train.py")


def training_arguments(launch: Launch, script: Script) -> dict[str, str]:
    setup = launch.setup
    is_sharded = setup.shards == 3
    if is_sharded:
        script.say("precision", setup.code.is_real_code or setup.precision != "bf16")
        script.reasons["precision"] = "under FSDP2 it keeps what is trained in fp32"
    else:
        script.say("precision", setup.precision != "mixed")
        script.reasons["precision"] = "it keeps no master copy. See --precision autocast"
    arguments = {name: repr(value) for name, value in _arguments(launch, script, is_sharded)}
    can_split = is_sharded and torch_splits_context(launch.model, setup.attention)
    if script.say("cp", setup.cp > 1 and can_split):
        sizes = f"dp_shard_size={setup.dp}, cp_size={setup.cp}"
        arguments["parallelism_config"] = f"accelerate.ParallelismConfig({sizes})"
    script.reasons["cp"] = "that takes --zero 3, --attention sdpa and only full, causal attention"
    return arguments


def data_arguments(launch: Launch, script: Script) -> dict[str, str]:
    setup, arguments = launch.setup, {"train_dataset": "DATASET"}
    script.say("eval_batch eval_rows")
    if setup.eval_batch:
        arguments["eval_dataset"] = "EVAL_DATASET"
    if setup.eval_rows:
        arguments["compute_metrics"] = "COMPUTE_METRICS"
    return arguments


def _arguments(launch: Launch, script: Script, is_sharded: bool) -> Iterator[tuple[str, object]]:
    setup = launch.setup
    script.say("dp microbatches sync_each_batch")
    yield "per_device_train_batch_size", launch.batch
    yield "gradient_accumulation_steps", setup.microbatches
    if is_sharded and setup.microbatches > 1 and not setup.keeps_whole_gradients:
        yield "accelerator_config", {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    if setup.eval_batch:
        yield "per_device_eval_batch_size", setup.eval_batch
        yield "eval_strategy", "epoch"
    if setup.precision != "fp32":
        yield "fp16" if setup.precision == "fp16" else "bf16", True
    usual = "adamw_torch_fused" if setup.optimizer_impl == "fused" else "adamw_torch"
    yield "optim", _OPTIMIZERS.get(runnable_optimizer(launch, script), usual)
    script.say("optimizer_impl", setup.optimizer_impl == "foreach")
    if script.say("loss", setup.loss == "liger" and has_liger(launch.model)):
        yield "use_liger_kernel", True
    script.say("zero", is_sharded or not setup.shards)
    script.reasons["zero"] = "FSDP2 shards everything. For this stage, use --framework deepspeed"
    script.reasons["offload:optimizer"] = "FSDP2 offloads it only with the parameters"
    if is_sharded:
        config = {"version": 2, "reshard_after_forward": True, "cpu_ram_efficient_loading": True}
        if script.say("offload:parameters offload:optimizer", "parameters" in setup.offload):
            config["cpu_offload"] = True
        yield "fsdp", True
        yield "fsdp_config", config
