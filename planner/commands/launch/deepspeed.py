"""A DeepSpeed config, with the lines and the command that use it."""

import json
from typing import Any

from liverange.commands.launch.job import Draft, Job
from liverange.commands.launch.loading import call, model_lines
from liverange.results.launch import Snippet

FILE = "ds_config.json"


def write(job: Job) -> Draft:
    draft, setup = Draft(), job.setup
    config = json.dumps(_config(job, draft), indent=2)
    lines = list(model_lines(job, draft, setup.precision in ("fp32", "autocast")))
    if setup.zero == 3:  # While it lives, transformers shards the model as it loads it.
        lines.insert(0, f"sharding = transformers.integrations.HfDeepSpeedConfig({FILE!r})")
    if setup.lora and setup.lora_dtype == "fp32" and setup.precision in ("mixed", "fp16"):
        draft.said.discard("lora_dtype")
        draft.reasons["lora_dtype"] = "it casts the whole model to 16 bits"
    lines.append("trained = [p for p in model.parameters() if p.requires_grad]")
    arguments = {"model": "model", "model_parameters": "trained", "config": repr(FILE)}
    lines.append(call("engine, *_ = deepspeed.initialize", arguments))
    draft.remarks.append("keep your own learning rate, clipping and schedule. None is planned.")
    draft.snippets += [
        Snippet(FILE, config),
        Snippet(f"In train.py, on sequences of {job.seq:,} tokens", "\n".join(lines)),
        Snippet("The command", f"{job.launcher} train.py"),
    ]
    return draft


def _config(job: Job, draft: Draft) -> dict[str, Any]:
    setup = job.setup
    draft.say("dp microbatches fp32_gradients")
    config: dict[str, Any] = {
        "train_batch_size": job.global_batch,
        "train_micro_batch_size_per_gpu": job.batch,
        "gradient_accumulation_steps": setup.microbatches,
        **_precision(job, draft),
        **_optimizer(job, draft),
        "zero_optimization": _zero(job, draft),
    }
    if setup.fp32_gradients:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    if draft.say("tp", setup.tp > 1):
        config["tensor_parallel"] = {"autotp_size": setup.tp}
        draft.remarks.append("the plan splits the vocabulary too, which AutoTP may leave whole.")
    if draft.say("ep", setup.ep > 1 and setup.tp == 1):
        config["expert_parallel"] = {"enabled": True, "autoep_size": setup.ep}
    draft.reasons["pp"] = "its pipeline needs the model as a PipelineModule"
    return config


def _precision(job: Job, draft: Draft) -> dict[str, Any]:
    sections: dict[str, dict[str, Any]] = {
        "mixed": {"bf16": {"enabled": True}},
        "fp16": {"fp16": {"enabled": True}},
        "autocast": {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
        "fp32": {},
    }
    draft.say("precision", job.setup.precision in sections)
    draft.reasons["precision"] = "it keeps an fp32 master copy of 16-bit weights"
    return sections.get(job.setup.precision, sections["mixed"])


def _optimizer(job: Job, draft: Draft) -> dict[str, Any]:
    setup = job.setup
    if draft.say("optimizer optimizer_impl", setup.optimizer == "sgd"):
        allowed = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
        return {"optimizer": {"type": "SGD", "params": {"lr": 1e-3}}, **allowed}
    draft.reasons["optimizer"] = "make it yourself, and pass it to deepspeed.initialize"
    is_torchs = setup.optimizer_impl == "foreach" and "optimizer" not in setup.offload
    draft.say("optimizer_impl", is_torchs)
    params = {"lr": 1e-5, **({"torch_adam": True} if is_torchs else {})}
    return {"optimizer": {"type": "AdamW", "params": params}}


def _zero(job: Job, draft: Draft) -> dict[str, Any]:
    setup = job.setup
    draft.say("zero")
    draft.reasons["offload:optimizer"] = "it offloads only from --zero 1 on"
    section: dict[str, Any] = {"stage": setup.zero}
    for name, key in (("optimizer", "offload_optimizer"), ("parameters", "offload_param")):
        if draft.say(f"offload:{name}", name in setup.offload and setup.zero):
            section[key] = {"device": "cpu", "pin_memory": True}
    return section
