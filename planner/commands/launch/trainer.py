"""The arguments of Hugging Face's Trainer, as transformers 5.27 has them."""

from collections.abc import Iterator

from liverange.commands.launch.job import Draft, Job
from liverange.commands.launch.loading import call, model_lines
from liverange.commands.train.frameworks import has_liger, torch_splits_context
from liverange.results.launch import Snippet

_OPTIMIZERS = {"sgd": "sgd", "adamw8bit": "adamw_bnb_8bit", "paged_adamw8bit": "paged_adamw_8bit"}


def write(job: Job) -> Draft:
    draft, setup = Draft(), job.setup
    is_sharded = setup.shards == 3
    if is_sharded:
        draft.say("precision", setup.framework or setup.precision != "bf16")
        draft.reasons["precision"] = "under FSDP2 it keeps what is trained in fp32"
    else:
        draft.say("precision", setup.precision != "mixed")
        draft.reasons["precision"] = "it keeps no master copy. See --precision autocast"
    in_fp32 = setup.precision in ("fp32", "autocast") or (
        setup.precision == "fp16" and not setup.lora
    )
    arguments = {name: repr(value) for name, value in _arguments(job, draft, is_sharded)}
    can_split = is_sharded and torch_splits_context(job.model, setup.attention)
    if draft.say("cp", setup.cp > 1 and can_split):
        sizes = f"dp_shard_size={setup.dp}, cp_size={setup.cp}"
        arguments["parallelism_config"] = f"accelerate.ParallelismConfig({sizes})"
    draft.reasons["cp"] = "that takes --zero 3, --attention sdpa and only full, causal attention"
    # The arguments come first, since they say how a sharded model is loaded.
    lines = [
        call("args = transformers.TrainingArguments", arguments),
        *model_lines(job, draft, in_fp32),
    ]
    draft.snippets += [
        Snippet(
            f"In train.py, for the Trainer, on sequences of {job.seq:,} tokens", "\n".join(lines)
        ),
        Snippet("The command", f"{job.launcher} train.py"),
    ]
    return draft


def _arguments(job: Job, draft: Draft, is_sharded: bool) -> Iterator[tuple[str, object]]:
    setup = job.setup
    draft.say("dp microbatches optimizer")
    yield "per_device_train_batch_size", job.batch
    yield "gradient_accumulation_steps", setup.microbatches
    if setup.precision != "fp32":
        yield "fp16" if setup.precision == "fp16" else "bf16", True
    is_fused = setup.optimizer_impl == "fused"
    yield "optim", _OPTIMIZERS.get(setup.optimizer, "adamw_torch" + "_fused" * is_fused)
    draft.say("optimizer_impl", setup.optimizer_impl == "foreach")
    if draft.say("loss", setup.loss == "liger" and has_liger(job.model)):
        yield "use_liger_kernel", True
    draft.say("zero", is_sharded or not setup.shards)
    draft.reasons["zero"] = "FSDP2 shards everything. For this stage, use --framework deepspeed"
    draft.reasons["offload:optimizer"] = "FSDP2 offloads it only with the parameters"
    if is_sharded:
        config = {"version": 2, "reshard_after_forward": True, "cpu_ram_efficient_loading": True}
        if draft.say("offload:parameters offload:optimizer", "parameters" in setup.offload):
            config["cpu_offload"] = True
        yield "fsdp", True
        yield "fsdp_config", config
