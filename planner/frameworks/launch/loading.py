"""The lines that load a transformers model, with peft's adapters and its own checkpointing."""

from collections.abc import Iterator

from liverange.frameworks.launch.script import Launch, Script
from liverange.frameworks.libraries import has_liger
from liverange.frameworks.training_options import LORA_TARGETS

_ATTENTION = {"eager": "eager", "sdpa": "sdpa", "flash": "flash_attention_2"}
_HALVES = {"fp16": "torch.float16"}


def call(start: str, arguments: dict[str, str], *first: str) -> str:
    """`arguments` has each keyword's value as source text."""
    parts = [*first, *(f"{name}={value}" for name, value in arguments.items())]
    line = f"{start}({', '.join(parts)})"
    return (
        line if len(line) <= 88 else "".join((f"{start}(\n", *(f"    {p},\n" for p in parts), ")"))
    )


def half(launch: Launch) -> str:
    return _HALVES.get(launch.setup.precision, "torch.bfloat16")


def model_lines(launch: Launch, script: Script, in_fp32: bool) -> Iterator[str]:
    setup, (name, revision) = launch.setup, launch.checkpoint
    script.say("attention")
    dtype = "torch.float32" if in_fp32 else half(launch)
    arguments = {"dtype": dtype, "attn_implementation": repr(_ATTENTION[setup.attention])}
    arguments["use_kernels"] = "False"  # The plan is of its own code, not of the hub's kernels.
    arguments |= {"revision": repr(revision)} if revision else {}
    for key, value in launch.overrides.items():
        if key.isidentifier() and key.isascii():
            arguments[key] = repr(value)
        else:
            script.remarks.append(f"--set {key} is not expressed: change it in the model's config.")
    script.reasons["weights"] = "load a checkpoint that has this format"
    if script.say("weights", setup.weights in ("nf4", "int8")):
        arguments["quantization_config"] = "quantization"
        yield call("quantization = transformers.BitsAndBytesConfig", _quantization(launch, dtype))
    loader = f"transformers.AutoModelFor{'Causal' if launch.model.causal else 'Masked'}LM"
    yield call(f"model = {loader}.from_pretrained", arguments, repr(name) if name else "MODEL")
    if name is None:
        script.remarks.append(
            f"set MODEL to the folder or hub id of {launch.model.name}'s weights."
        )
    yield "model.config.use_cache = False"
    script.say("unquantised")
    if setup.weights in ("nf4", "int8") and setup.unquantised == "fp32":
        plain = {"use_gradient_checkpointing": "False"}
        yield call("model = peft.prepare_model_for_kbit_training", plain, "model")
    is_patched = setup.loss == "liger" and has_liger(launch.model)
    if "loss" not in script.said and script.say("loss", is_patched):
        yield "liger_kernel.transformers._apply_liger_kernel_to_instance(model=model)"
    yield from _checkpointing(launch, script)
    if setup.lora:
        yield from _adapters(launch, script)


def _quantization(launch: Launch, dtype: str) -> dict[str, str]:
    if launch.setup.weights == "int8":
        return {"load_in_8bit": "True"}
    is_sharded = launch.setup.shards == 3
    return {
        "load_in_4bit": "True",
        "bnb_4bit_quant_type": "'nf4'",
        "bnb_4bit_use_double_quant": "True",
        "bnb_4bit_compute_dtype": dtype,
        **({"bnb_4bit_quant_storage": dtype} if is_sharded else {}),
    }


def _checkpointing(launch: Launch, script: Script) -> Iterator[str]:
    setup = launch.setup
    script.say("recompute", setup.recompute == "selective" and setup.attention != "eager")
    script.reasons["recompute"] = "transformers recomputes whole layers or nothing"
    script.reasons["offload:activations"] = "transformers offloads them only with --recompute full"
    if not script.say("recompute", setup.recompute == "full"):
        return
    if script.say("offload:activations", "activations" in setup.offload):
        yield "model.activation_checkpointing_enable({'use_reentrant': False}, offload=True)"
    else:  # The older name, which every version has.
        yield "model.gradient_checkpointing_enable({'use_reentrant': False})"


def _adapters(launch: Launch, script: Script) -> Iterator[str]:
    setup = launch.setup
    script.say("lora lora_targets lora_dropout lora_dtype")
    is_all = tuple(setup.lora_targets) == LORA_TARGETS
    targets = "all-linear" if is_all else [f"{name}_proj" for name in setup.lora_targets]
    if not is_all:
        script.remarks.append("target_modules has Llama's names. Use your model's if they differ.")
    arguments = {"r": setup.lora, "target_modules": targets, "lora_dropout": setup.lora_dropout}
    yield call("adapters = peft.LoraConfig", {key: repr(v) for key, v in arguments.items()})
    narrow = {} if setup.lora_dtype == "fp32" else {"autocast_adapter_dtype": "False"}
    yield call("model = peft.get_peft_model", narrow, "model", "adapters")
