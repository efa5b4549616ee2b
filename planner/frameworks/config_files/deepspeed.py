"""A DeepSpeed config as options. The keys are those of deepspeed/runtime in DeepSpeed 0.20."""

from collections.abc import Mapping
from typing import Any

from liverange.frameworks.config_files.entries import Entries, Settings, read_entries
from liverange.frameworks.deepspeed import SIZES
from liverange.frameworks.training_options import MOST_VALUES
from liverange.support.errors import FileError

ZERO = "zero_optimization"
_HOST = {"cpu": True, "none": False, "auto": False}
_SIGNS = (ZERO, "train_", "gradient_accumulation_steps", "bf16", "fp16", "optimizer")
_HARMLESS = f"""
    scheduler.* gradient_clipping steps_per_print wall_clock_breakdown memory_breakdown dump_state
    prescale_gradients gradient_predivide_factor gradient_allreduce_op log_level checkpoint.* aio.*
    tensorboard.* wandb.* comet.* csv_monitor.* flops_profiler.* comms_logger.* timers.* nebula.*
    dataloader_drop_last zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
    fp16.*scale* fp16.*hysteresis fp16.auto_cast b*16.check_grad_overflow b*16.*scale*
    optimizer.params.lr optimizer.params.betas optimizer.params.eps optimizer.params.weight_decay
    optimizer.params.adam_w_mode optimizer.params.bias_correction activation_checkpointing.profile
    {ZERO}.allgather_partitions {ZERO}.reduce_scatter {ZERO}.round_robin_gradients
    {ZERO}.ignore_unused_parameters {ZERO}.*_on_model_save {ZERO}.*checkpoint {ZERO}.log_*
    {ZERO}.load_from_fp32_weights {ZERO}.*pin_memory {ZERO}.*.nvme_path {ZERO}.*.fast_init
    {ZERO}.allgather_bucket_size
"""
_USUAL = {
    f"{ZERO}.contiguous_gradients": True,
    f"{ZERO}.stage3_param_persistence_threshold": 1e5,
    f"{ZERO}.memory_efficient_linear": True,
    f"{ZERO}.zero_hpz_partition_size": 1,
    f"{ZERO}.mics_shard_size": -1,
    f"{ZERO}.offload_optimizer.ratio": 1,
    "sequence_parallel_size": 1,
}
"""DeepSpeed's defaults, which are what `--framework deepspeed` plans."""


def read_deepspeed(source: Settings) -> Entries:
    def parse(text: str) -> Any:
        import hjson  # As DeepSpeed does, which allows comments and trailing commas.

        try:
            return hjson.loads(text, object_pairs_hook=_unique)
        except (IndexError, OverflowError):
            raise ValueError("it is cut short, or has a number out of range") from None

    file = read_entries(source, "DeepSpeed", parse)
    if "distributed_type" in file.values:
        raise FileError(f"{file.name} is Accelerate's config. Give it as --accelerate-config.")
    if not any(key.startswith(_SIGNS) for key in file.values):
        raise FileError(
            f"{file.name} has none of DeepSpeed's keys, such as {ZERO}. Check the path."
        )
    return file


def deepspeed_options(
    file: Entries, given: Mapping[str, Any], stage: int = 0
) -> tuple[dict[str, Any], list[str]]:
    """`stage` stands for an "auto" one. What the file says of the global batch is left unread."""
    found = file.count(f"{ZERO}.stage", 0, 3)
    stage = stage * (f"{ZERO}.stage" in file.values) if found is None else found
    is_expert_parallel = file.switch("expert_parallel.enabled")
    options = {
        "framework": "deepspeed",
        "zero": stage,
        "offload": _offloaded(file, given.get("zero", stage)),
        "precision": _precision(file),
        "optimizer": file.choice(
            "optimizer.type", {"adam": "adamw", "adamw": "adamw", "sgd": "sgd"}
        ),
        "optimizer_impl": "foreach" if file.switch("optimizer.params.torch_adam") else None,
        "fp32_gradients": file.choice(
            "data_types.grad_accum_dtype", {"fp32": True, "bf16": False, "fp16": False}
        ),
        "tp": file.count("tensor_parallel.autotp_size", 0) or None,
        "ep": file.count("expert_parallel.autoep_size") if is_expert_parallel else None,
        "batch": file.count("train_micro_batch_size_per_gpu"),
        "microbatches": file.count("gradient_accumulation_steps"),
        **_buckets(file, given.get("zero", stage)),
    }
    file.get("train_batch_size")
    if file.peek(key := f"{ZERO}.stage3_param_persistence_threshold") == "auto":
        file.get(key)  # That keeps only norms and biases whole.
    if stage < 3:
        file.followed.update(key for key in file.values if key.startswith(f"{ZERO}.stage3_"))
    notes = list(file.notes(_HARMLESS, _USUAL))
    if file.has("activation_checkpointing") and "recompute" not in given:
        notes.append(
            f"activation_checkpointing in {file.name} only tunes a model that already recomputes. "
            "If yours does, add --recompute full."
        )
    return options, notes


def _buckets(file: Entries, stage: int) -> dict[str, Any]:
    """The sizes that this stage uses. Stage 3 always overlaps, with its one bucket."""
    sizes: dict[str, Any] = {}
    for name, size in SIZES.items():
        key = f"{ZERO}.{size.key}"
        follows_width = file.peek(key) == "auto" and "bucket" in name
        count = file.count(key, int("stage3" not in key), MOST_VALUES)
        if stage == 3 or name == "reduce_bucket_size":
            sizes[name] = "auto" if follows_width else count
    live = file.count(f"{ZERO}.stage3_max_live_parameters", 0, MOST_VALUES)
    prefetched = sizes.get("prefetch_bucket_size") or SIZES["prefetch_bucket_size"].default
    if stage == 3 and live is not None and prefetched != "auto" and live < prefetched:
        sizes["prefetch_bucket_size"] = live
    overlaps = file.switch(f"{ZERO}.overlap_comm")
    return sizes | {"overlap_comm": True if overlaps and stage in (1, 2) else None}


def offloaded(file: Entries, key: str, stage: int) -> tuple[str, ...] | None:
    """`key` has a {} for what is offloaded. NVMe is planned as the host, and stays in the notes."""
    found = []
    for name, word, least in (("optimizer", "optimizer", 1), ("parameters", "param", 3)):
        device = key.format(word)
        if stage >= least and (file.choice(device, _HOST) or file.peek(device) == "nvme"):
            found.append(name)
    return tuple(found) or None


def _offloaded(file: Entries, stage: int) -> tuple[str, ...] | None:
    for old, word in (("cpu_offload", "optimizer"), ("cpu_offload_param", "param")):
        if file.switch(f"{ZERO}.{old}"):
            file.values[f"{ZERO}.offload_{word}.device"] = "cpu"
    return offloaded(file, f"{ZERO}.offload_{{}}.device", stage)


def _precision(file: Entries) -> str | None:
    keys = {"bf16.enabled": "mixed", "bfloat16.enabled": "mixed", "fp16.enabled": "fp16"}
    chosen = {precision for key, precision in keys.items() if file.switch(key)}
    if len(chosen) > 1:
        raise FileError(f"{file.name} enables both bf16 and fp16. Keep one.")
    if chosen or any(file.peek(key) == "auto" for key in keys):
        return next(iter(chosen), None)
    file.get("torch_autocast.dtype")
    return "autocast" if file.switch("torch_autocast.enabled") else "fp32"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"it gives {key!r} twice")
        values[key] = value
    return values
