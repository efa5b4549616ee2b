"""DeepSpeed's engine, around a transformers model."""

import json
from collections.abc import Mapping
from typing import Any

from liverange.frameworks.base import Framework
from liverange.frameworks.launch.loading import call, model_lines
from liverange.frameworks.launch.script import Launch, Script
from liverange.frameworks.launch.snippet import Snippet
from liverange.frameworks.libraries import FSDP_OFFERS

FILE = "ds_config.json"


class DeepSpeed(Framework):
    def runs(self, given: Mapping[str, Any]) -> bool:
        return super().runs(given) and given.get("cp", 1) == 1

    def is_common_for(self, given: Mapping[str, Any]) -> bool:
        return bool(given.get("zero")) and self.runs(given)

    def keeps_gradient_buffer(self, zero: int) -> bool:
        return zero == 3

    def widened_at_once(self, zero: int) -> int:
        """It steps its whole partition at once, or in stage 3 a `sub_group_size`."""
        return 10**9 if zero == 3 else 2**62

    def kept_whole(self, zero: int) -> int:
        """Half of `stage3_max_reuse_distance`: the way to the loss and back counts both passes."""
        return 10**9 // 2 if zero == 3 else 0


FRAMEWORK = DeepSpeed(
    "DeepSpeed",
    {"attention": "sdpa", "optimizer_impl": "fused", "lora_targets": ("q", "v")},
    FSDP_OFFERS._replace(
        zeros=(0, 1, 2, 3),
        context_zeros=(),
        offloads={("optimizer",): (1, 2, 3), ("optimizer", "parameters"): (3,)},
    ),
    casts_model=True,
    reduce_bucket=5 * 10**8,
)


def write(launch: Launch) -> Script:
    script, setup = Script(), launch.setup
    config = json.dumps(_config(launch, script), indent=2)
    lines = list(model_lines(launch, script, setup.precision in ("fp32", "autocast")))
    if setup.zero == 3:  # While it lives, transformers shards the model as it loads it.
        lines.insert(0, f"sharding = transformers.integrations.HfDeepSpeedConfig({FILE!r})")
    if setup.lora and setup.lora_dtype == "fp32" and setup.precision in ("mixed", "fp16"):
        script.said.discard("lora_dtype")
        script.reasons["lora_dtype"] = "it casts the whole model to 16 bits"
    lines.append("trained = [p for p in model.parameters() if p.requires_grad]")
    arguments = {"model": "model", "model_parameters": "trained", "config": repr(FILE)}
    lines.append(call("engine, *_ = deepspeed.initialize", arguments))
    script.remarks.append("keep your own learning rate, clipping and schedule. None is planned.")
    script.snippets += [
        Snippet(FILE, config),
        Snippet(f"In train.py, on sequences of {launch.seq:,} tokens", "\n".join(lines)),
        Snippet("The command", f"{launch.launcher} train.py"),
    ]
    return script


def _config(launch: Launch, script: Script) -> dict[str, Any]:
    setup = launch.setup
    script.say("dp microbatches fp32_gradients")
    config: dict[str, Any] = {
        "train_batch_size": launch.global_batch,
        "train_micro_batch_size_per_gpu": launch.batch,
        "gradient_accumulation_steps": setup.microbatches,
        **_precision(launch, script),
        **_optimizer(launch, script),
        "zero_optimization": _zero(launch, script),
    }
    if setup.fp32_gradients:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    if script.say("tp", setup.tp > 1):
        config["tensor_parallel"] = {"autotp_size": setup.tp}
        script.remarks.append("the plan splits the vocabulary too, which AutoTP may leave whole.")
    if script.say("ep", setup.ep > 1 and setup.tp == 1):
        config["expert_parallel"] = {"enabled": True, "autoep_size": setup.ep}
    script.reasons["pp"] = "its pipeline needs the model as a PipelineModule"
    return config


def _precision(launch: Launch, script: Script) -> dict[str, Any]:
    sections: dict[str, dict[str, Any]] = {
        "mixed": {"bf16": {"enabled": True}},
        "fp16": {"fp16": {"enabled": True}},
        "autocast": {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
        "fp32": {},
    }
    script.say("precision", launch.setup.precision in sections)
    script.reasons["precision"] = "it keeps an fp32 master copy of 16-bit weights"
    return sections.get(launch.setup.precision, sections["mixed"])


def _optimizer(launch: Launch, script: Script) -> dict[str, Any]:
    setup = launch.setup
    if script.say("optimizer optimizer_impl", setup.optimizer == "sgd"):
        allowed = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
        return {"optimizer": {"type": "SGD", "params": {"lr": 1e-3}}, **allowed}
    script.reasons["optimizer"] = "make it yourself, and pass it to deepspeed.initialize"
    is_torchs = setup.optimizer_impl == "foreach" and "optimizer" not in setup.offload
    script.say("optimizer_impl", is_torchs)
    params = {"lr": 1e-5, **({"torch_adam": True} if is_torchs else {})}
    return {"optimizer": {"type": "AdamW", "params": params}}


def _zero(launch: Launch, script: Script) -> dict[str, Any]:
    setup = launch.setup
    script.say("zero")
    script.reasons["offload:optimizer"] = "it offloads only from --zero 1 on"
    section: dict[str, Any] = {"stage": setup.zero}
    for name, key in (("optimizer", "offload_optimizer"), ("parameters", "offload_param")):
        if script.say(f"offload:{name}", name in setup.offload and setup.zero):
            section[key] = {"device": "cpu", "pin_memory": True}
    return section
