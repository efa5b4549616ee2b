"""TRL 1.20's SFTTrainer and DPOTrainer, given a model by its name."""

from collections.abc import Iterator, Mapping
from typing import Any

from liverange.frameworks.launch import loading
from liverange.frameworks.launch.script import Launch, Script
from liverange.frameworks.launch.snippet import Snippet
from liverange.frameworks.libraries import FSDP_OFFERS
from liverange.frameworks.trainer import Trainer, command, data_arguments, training_arguments


class Trl(Trainer):
    def defaults_for(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """It casts QLoRA's adapters to bf16, unless the gradient scaler needs them in fp32."""
        is_narrow = given.get("weights") in ("nf4", "int8") and given.get("precision") != "fp16"
        return {**self.defaults, "lora_dtype": "bf16"} if is_narrow else self.defaults

    def length_multiple(self, attention: str, capability: float | None) -> int:
        """cuDNN's attention, which sdpa takes on these cards, builds a graph for each length."""
        return 128 if attention == "sdpa" and capability and 9 <= capability < 11 else 1


FRAMEWORK = Trl(
    "TRL",
    {
        **{"precision": "autocast", "attention": "sdpa", "optimizer_impl": "fused"},
        **{"recompute": "full", "loss": "tiled", "sizes": "varying"},
        **{"lora_dtype": "fp32", "lora_targets": ()},
    },
    FSDP_OFFERS._replace(losses=(), context_zeros=(), free={"sync_each_batch": True}),
    autocasts=True,
    has_fsdp=True,
    detaches_loss=True,
    defers_reduction=True,
    loads_fp32=True,
    has_device_map=True,
    spares_embeddings=True,
    eval_batch=8,
)


def write(launch: Launch) -> Script:
    script = Script()
    title = f"train.py, for TRL, on sequences of up to {launch.seq:,} tokens"
    script.snippets += [
        Snippet(title, loading.program(script, _lines(launch, script))),
        command(launch),
    ]
    return script


def _lines(launch: Launch, script: Script) -> Iterator[str]:
    setup, name = launch.setup, loading.model_name(launch)
    kind = "DPO" if setup.task == "dpo" else "SFT"
    script.say("task", setup.task != "classification")
    yield from loading.quantization_lines(launch)
    arguments = loading.loading_arguments(launch, script, setup.loads_in_fp32)
    yield loading.call("loading = dict", arguments)
    yield loading.call(f"args = trl.{kind}Config", _config(launch, script))
    arguments = {"args": "args", **data_arguments(launch, script)}
    if launch.model.towers:  # Its default is the processor, which takes images.
        arguments["processing_class"] = f"transformers.AutoTokenizer.from_pretrained({name})"
    if setup.lora:
        arguments["peft_config"] = "adapters"
        yield loading.adapter_config(launch, script)
    yield loading.call(f"trainer = trl.{kind}Trainer", arguments, name)
    yield from loading.freezing_lines(launch, "trainer.model")
    yield "trainer.train()"


def _config(launch: Launch, script: Script) -> dict[str, str]:
    setup, arguments = launch.setup, training_arguments(launch, script)
    arguments.pop("use_liger_kernel", None)
    script.said.discard("loss")
    script.reasons["loss"] = "it always takes its own fused head"
    script.say("lora_dtype", setup.lora_dtype == FRAMEWORK.defaults_for(vars(setup))["lora_dtype"])
    script.reasons["lora_dtype"] = "its adapters are in fp32, and under QLoRA in bf16"
    script.reasons["unquantised"] = "they are in the dtype that the model is loaded in"
    script.say("recompute", setup.recompute in ("none", "full"))
    if setup.recompute != "full":
        arguments["gradient_checkpointing"] = "False"
    if setup.precision in ("fp32", "fp16"):
        arguments["bf16"] = "False"
    return arguments | {"max_length": repr(launch.seq), "model_init_kwargs": "loading"}
