"""DeepSpeed's engine, around a transformers model."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from liverange.frameworks.base import Framework
from liverange.frameworks.launch.loading import call, model_lines, program
from liverange.frameworks.launch.script import Launch, Script
from liverange.frameworks.launch.snippet import Snippet
from liverange.frameworks.libraries import FSDP_OFFERS
from liverange.transforms.training.data_parallel import ZeroEngine

FILE = "ds_config.json"


class Size(NamedTuple):
    key: str
    """In the section `zero_optimization`."""
    default: int


SIZES = {
    "reduce_bucket_size": Size("reduce_bucket_size", 5 * 10**8),
    "prefetch_bucket_size": Size("stage3_prefetch_bucket_size", 5 * 10**7),
    "max_reuse_distance": Size("stage3_max_reuse_distance", 10**9),
    "sub_group_size": Size("sub_group_size", 10**9),
}
"""By the name of our option."""


class DeepSpeed(Framework):
    def runs(self, given: Mapping[str, Any]) -> bool:
        return super().runs(given) and given.get("cp", 1) == 1

    def is_common_for(self, given: Mapping[str, Any]) -> bool:
        return bool(given.get("zero")) and self.runs(given)

    def engine(self, settings: Mapping[str, Any]) -> ZeroEngine:
        def size(name: str) -> int:
            given = settings[name]
            return given if isinstance(given, int) else SIZES[name].default

        reduced, prefetched, reuse, sub_group = map(size, SIZES)
        return ZeroEngine(reduced, prefetched, reuse, sub_group, bool(settings["overlap_comm"]))


FRAMEWORK = DeepSpeed(
    "DeepSpeed",
    {"attention": "sdpa", "optimizer_impl": "fused", "lora_targets": (), "sizes": "varying"},
    FSDP_OFFERS._replace(
        zeros=(0, 1, 2, 3),
        context_zeros=(),
        offloads={("optimizer",): (1, 2, 3), ("optimizer", "parameters"): (3,)},
    ),
    casts_model=True,
    has_engine=True,
)


def write(launch: Launch) -> Script:
    script, setup = Script(), launch.setup
    config = json.dumps(_config(launch, script), indent=2)
    lines = ["deepspeed.init_distributed()"]  # Stage 3 needs the other ranks to load a model.
    if setup.zero == 3:  # While it lives, transformers shards the model as it loads it.
        lines.append(f"sharding = transformers.integrations.HfDeepSpeedConfig({FILE!r})")
    lines += model_lines(launch, script, setup.precision in ("fp32", "autocast"))
    script.reasons |= dict.fromkeys(("task", "loss"), f"give TRL's config deepspeed={FILE!r}")
    if setup.lora and setup.lora_dtype == "fp32" and setup.held_as == "mixed":
        script.said.discard("lora_dtype")
        script.reasons["lora_dtype"] = "it casts the whole model to 16 bits"
    lines.append("trained = [p for p in model.parameters() if p.requires_grad]")
    arguments = {"model": "model", "model_parameters": "trained", "config": repr(FILE)}
    lines.append(call("engine, *_ = deepspeed.initialize", arguments))
    lines += [
        "engine.train()",
        "for batch in BATCHES:",
        "    engine.backward(engine(**batch.to('cuda')).loss)",
        "    engine.step()",
    ]
    title = f"train.py, on batches of {launch.batch:,} x {launch.seq:,} tokens"
    script.remarks.append("keep your own learning rate, clipping and schedule. None is planned.")
    script.snippets += [
        Snippet(FILE, config),
        Snippet(title, program(script, lines)),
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
        "bf16": {"bf16": {"enabled": True}},
        "fp16": {"fp16": {"enabled": True}},
        "autocast": {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
        "fp32": {},
    }
    script.say("precision", launch.setup.code.is_real_code or launch.setup.precision != "bf16")
    script.reasons["precision"] = "it keeps an fp32 master copy of 16-bit weights"
    return sections[launch.setup.precision]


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
    for name, size in SIZES.items():
        if script.say(name, getattr(setup, name) is not None):
            section[size.key] = getattr(setup, name)
    if script.say("overlap_comm", setup.overlap_comm):
        section["overlap_comm"] = True
    for name, key in (("optimizer", "offload_optimizer"), ("parameters", "offload_param")):
        if script.say(f"offload:{name}", name in setup.offload and setup.zero):
            section[key] = {"device": "cpu", "pin_memory": True}
    return section
