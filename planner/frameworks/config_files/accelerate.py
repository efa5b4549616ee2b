"""An Accelerate config as options. The keys are those that `accelerate launch` 1.16 reads."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from liverange.frameworks.config_files.deepspeed import offloaded
from liverange.frameworks.config_files.entries import Entries, Settings, read_entries
from liverange.support.errors import FileError

_DEEPSPEED, _FSDP = "deepspeed_config.", "fsdp_config.fsdp_"
_PARALLEL, _MEGATRON = "parallelism_config.parallelism_config_", "megatron_lm_config.megatron_lm_"
_HARMLESS = f"""
    compute_environment debug machine_rank num_machines main_* rdzv_backend same_network gpu_ids
    enable_cpu_affinity tpu_* command* mpirun_config.* ipex_config.* dynamo_config.dynamo_mode
    dynamo_config.dynamo_use_* *gradient_clipping {_DEEPSPEED}deepspeed_*_filter
    {_DEEPSPEED}deepspeed_hostfile {_DEEPSPEED}deepspeed_multinode_launcher {_DEEPSPEED}*_nvme_path
    {_DEEPSPEED}zero3_save_16bit_model {_FSDP}state_dict_type {_FSDP}sync_module_states
    {_FSDP}use_orig_params {_FSDP}transformer_layer_cls_to_wrap {_PARALLEL}*_backend
"""
_USUAL = {
    f"{_FSDP}auto_wrap_policy": "transformer_based_wrap",
    f"{_FSDP}backward_prefetch": "backward_pre",
    f"{_FSDP}backward_prefetch_policy": "backward_pre",
    f"{_FSDP}cpu_ram_efficient_loading": True,
    f"{_PARALLEL}cp_comm_strategy": "allgather",
    f"{_PARALLEL}sp_size": 1,
    f"{_MEGATRON}recompute_method": "uniform",
    f"{_MEGATRON}recompute_num_layers": 1,
}
_KINDS = "no|multi_[a-z]+|deepspeed|fsdp|megatron_lm|xla|tpu"
_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_SHARDINGS = {word: word for word in _STRATEGIES} | {"true": "full_shard", "false": "shard_grad_op"}
_SHARDINGS |= {str(number): word for number, word in enumerate(_STRATEGIES, 1)}


def read_accelerate(source: Settings) -> Entries:
    def parse(text: str) -> Any:
        import yaml

        try:
            return yaml.safe_load(text)
        except yaml.YAMLError as error:
            raise ValueError(str(error).replace('in "<unicode string>", ', "at ")) from None

    file = read_entries(source, "Accelerate", parse)
    if "distributed_type" not in file.values:
        is_other = file.has("zero_optimization")
        remedy = "Give it as --deepspeed-config" if is_other else "`accelerate config` writes one"
        raise FileError(
            f"{file.name} has no distributed_type, so it is not Accelerate's. {remedy}."
        )
    prefixed = partial(re.sub, r"^fsdp_config\.(?!fsdp)", _FSDP)  # As Accelerate adds it.
    file.values = {prefixed(key): value for key, value in file.values.items()}
    return file


@dataclass
class Launcher:
    """What the file says, as it is read."""

    file: Entries
    given: Mapping[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    devices: int | None = None
    """That share one copy of the model and its state."""
    deepspeed_file: str | None = None

    def read(self) -> "Launcher":
        file = self.file
        if not re.fullmatch(_KINDS, self.kind):
            raise FileError(
                f"in {file.name}, distributed_type {self.kind!r:.40} is unknown. "
                "Use NO, MULTI_GPU, DEEPSPEED, FSDP or MEGATRON_LM."
            )
        file.get("distributed_type")
        processes = file.count("num_processes", -1)  # -1 leaves it to the command line.
        self.devices = processes if processes and processes > 0 else self._listed_devices()
        self.options["precision"] = file.choice(
            "mixed_precision", {"bf16": None, "fp16": "fp16", "no": None, "false": None}
        )
        readers = {"deepspeed": self._deepspeed, "fsdp": self._fsdp, "megatron_lm": self._megatron}
        readers.get(self.kind, self._plain)()
        if self.kind in ("deepspeed", "fsdp"):
            self._parallelism()
        self.notes += file.notes(_HARMLESS, _USUAL)
        return self

    def _listed_devices(self) -> int | None:
        """Without a count, `accelerate launch` takes all that it sees."""
        listed = self.file.peek("gpu_ids")
        words = listed if isinstance(listed, list) else str(listed).strip("[]").split(",")
        ids = [word for word in (str(word).strip() for word in words) if word]
        if ids and all(word.isdecimal() for word in ids):
            return len(ids) * (self.file.count("num_machines") or 1)
        if self.kind != "no" and "dp" not in self.given:
            self.notes.append(
                f"{self.file.name} has no num_processes, so it takes all devices, and one is "
                "planned. Add --dp N."
            )
        return None

    @property
    def kind(self) -> str:
        kind = self.file.peek("distributed_type")
        return "no" if kind is False else kind if isinstance(kind, str) else ""  # YAML's bare NO.

    @property
    def is_half(self) -> bool:
        return self.file.peek("mixed_precision") in ("bf16", "fp16")

    def _plain(self) -> None:
        self.options["framework"] = "trainer"
        if self.kind not in ("no", "multi_gpu"):
            self.file.followed.discard("distributed_type")
        if self.kind == "no":
            self.devices = 1

    def _deepspeed(self) -> None:
        file = self.file
        if file.get(key := f"{_DEEPSPEED}deepspeed_config_file") not in (None, "none"):
            self.deepspeed_file = str(file.values[key])
        stage = file.count(f"{_DEEPSPEED}zero_stage", 0, 3)
        stage = 2 if stage is None else stage
        offload = offloaded(file, f"{_DEEPSPEED}offload_{{}}_device", self.given.get("zero", stage))
        self.options |= {
            "framework": "deepspeed",
            "zero": stage,
            "offload": offload,
            "microbatches": file.count(f"{_DEEPSPEED}gradient_accumulation_steps"),
        }
        if file.switch(f"{_DEEPSPEED}zero3_init_flag") is False and stage == 3:
            self.notes.append(
                f"zero3_init_flag is off in {file.name}, so each rank first loads the whole model. "
                "That is not planned."
            )

    def _fsdp(self) -> None:
        file, is_new = self.file, self.file.count(f"{_FSDP}version") == 2
        named = [
            file.choice(_FSDP + key, _SHARDINGS)
            for key in ("sharding_strategy", "reshard_after_forward")
        ]
        strategy = next(filter(None, named[::-1] if is_new else named), "full_shard")
        stage = {"full_shard": 3, "hybrid_shard": 3, "no_shard": 0}.get(strategy, 2)
        self.options |= {"framework": "trainer", "zero": stage}
        if not is_new:
            self.notes.append(f"{file.name} is for FSDP1, which is planned as FSDP2.")
        if stage < 3 and self.options["precision"] is None:  # What is trained is kept in fp32.
            self.options["precision"] = "mixed" if stage else "autocast"
        if strategy.startswith("hybrid") and self.devices:
            self._within(max(self.devices // (file.count("num_machines") or 1), 1))
        offload = []
        if self.given.get("zero", stage) == 3 and file.switch(f"{_FSDP}offload_params"):
            offload += ["optimizer", "parameters"]
        if file.switch(f"{_FSDP}activation_checkpointing"):
            self.options["recompute"] = "full"
            if file.switch(f"{_FSDP}activation_checkpointing_offload"):
                offload.append("activations")
        self.options["offload"] = tuple(offload) or None

    def _parallelism(self) -> None:
        names = ("tp", "cp", "dp_shard", "dp_replicate")
        tp, cp, shards, copies = (self.file.count(f"{_PARALLEL}{name}_size") for name in names)
        self.options |= {"tp": tp, "cp": cp}
        if (copies or 1) > 1 and (shards or 1) * (cp or 1) == 1:
            self.options |= {"zero": 0, "offload": None}
        elif (copies or 1) > 1 or (shards and not self.devices):
            self._within((shards or 1) * (tp or 1) * (cp or 1))

    def _within(self, group: int) -> None:
        if self.devices not in (None, group):
            self.notes.append(
                f"{self.file.name} shards within groups of {group:,} devices, so one is planned. "
                "The others hold the same."
            )
        self.devices = group

    def _megatron(self) -> None:
        file = self.file
        counts = {
            "tp": "tp_degree",
            "pp": "pp_degree",
            "cp": "context_parallel_size",
            "ep": "expert_model_parallel_size",
            "microbatches": "num_micro_batches",
        }
        selective = "selective" if file.switch(f"{_MEGATRON}recompute_activations") else None
        kinds = {"full": "full", "selective": "selective"}
        self.options |= {name: file.count(_MEGATRON + key) for name, key in counts.items()}
        self.options |= {
            "framework": "megatron",
            "sequence_parallel": file.switch(f"{_MEGATRON}sequence_parallelism"),
            "recompute": selective or file.choice(f"{_MEGATRON}recompute_granularity", kinds),
            "zero": 1 if file.switch(f"{_MEGATRON}use_distributed_optimizer") else None,
            "offload": ("optimizer",) if file.switch(f"{_MEGATRON}optimizer_cpu_offload") else None,
        }


def located(path: str, named_in: str) -> str:
    """Accelerate looks in the working folder. Beside its own file is the next likeliest."""
    folder = os.path.dirname(named_in)
    places = (path, os.path.join(folder, path), os.path.join(folder, os.path.basename(path)))
    if (found := next(filter(os.path.exists, places), None)) is None:
        raise FileError(
            f"{named_in} names the DeepSpeed config {path:.200}, which is not there. "
            "Give it with --deepspeed-config."
        )
    return found
