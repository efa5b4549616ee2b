"""The lines that load a transformers model, with peft's adapters and its own checkpointing."""

import re
from collections.abc import Iterable, Iterator

from liverange.frameworks import peft
from liverange.frameworks.launch.script import Launch, Script
from liverange.frameworks.libraries import has_liger
from liverange.frontends.transformer.blocks.sparse import SparseAttention

_ATTENTION = {"eager": "eager", "sdpa": "sdpa", "flash": "flash_attention_2"}
_HALVES = {"fp16": "torch.float16"}
_TOWERS = ".*(vis|audio|projector).*"
"""The modules of a multimodal model that text does not run."""
_LIBRARIES = (
    *("os", "re", "accelerate", "bitsandbytes", "deepspeed", "liger_kernel.transformers"),
    *("peft", "torch", "transformers", "trl"),
)
_PLACEHOLDERS = {
    "MODEL": "the folder or hub id of the model's weights",
    "DATASET": "your training data",
    "COLLATOR": "its collator",
    "EVAL_DATASET": "your evaluation data",
    "COMPUTE_METRICS": "your function",
    "BATCHES": "your data loader",
}


def program(script: Script, lines: Iterable[str]) -> str:
    """These lines with their imports. A remark names what is left for the user to fill in."""
    text = "\n".join(lines)
    code = re.sub(r"'.*?'|#.*", "", text)
    used = [name for name in _LIBRARIES if re.search(rf"(?<![\w.]){name}\.", code)]
    blanks = [f"{n} to {what}" for n, what in _PLACEHOLDERS.items() if re.search(rf"\b{n}\b", code)]
    script.remarks.append(f"set {', '.join(blanks)}.")
    return f"import {', '.join(used)}\n\n{text}"


def call(start: str, arguments: dict[str, str], *first: str) -> str:
    """`arguments` has each keyword's value as source text."""
    parts = [*first, *(f"{name}={value}" for name, value in arguments.items())]
    line = f"{start}({', '.join(parts)})"
    return (
        line if len(line) <= 88 else "".join((f"{start}(\n", *(f"    {p},\n" for p in parts), ")"))
    )


def half(launch: Launch) -> str:
    return _HALVES.get(launch.setup.precision, "torch.bfloat16")


def model_name(launch: Launch) -> str:
    return repr(launch.checkpoint.name) if launch.checkpoint.name else "MODEL"


def is_quantised(launch: Launch) -> bool:
    return launch.setup.weights in ("nf4", "int8")


def loading_arguments(launch: Launch, script: Script, in_fp32: bool) -> dict[str, str]:
    """Those of `from_pretrained`."""
    setup, revision = launch.setup, launch.checkpoint.revision
    script.say("attention")
    dtype = "torch.float32" if in_fp32 else half(launch)
    arguments = {"dtype": dtype, "attn_implementation": repr(_ATTENTION[setup.attention])}
    arguments["use_kernels"] = "False"  # The plan is of its own code, not of the hub's kernels.
    arguments |= {"revision": repr(revision)} if revision else {}
    for key, value in launch.overrides.items():
        if key.isidentifier() and key.isascii() and not launch.model.towers:
            arguments[key] = repr(value)
        else:
            script.remarks.append(f"--set {key} is not expressed: change it in the model's config.")
    script.reasons["weights"] = "load a checkpoint that has this format"
    if script.say("weights", is_quantised(launch)):
        arguments["quantization_config"] = "quantization"
    return arguments


def quantization_lines(launch: Launch) -> Iterator[str]:
    if is_quantised(launch):
        yield call("quantization = transformers.BitsAndBytesConfig", _quantization(launch))


def _loader(launch: Launch) -> str:
    model = launch.model
    if launch.setup.task == "classification":
        return "TokenClassification" if model.labels_tokens else "SequenceClassification"
    if model.towers:
        return "MultimodalLM"
    return "CausalLM" if model.causal else "MaskedLM"


def freezing_lines(launch: Launch, model: str) -> Iterator[str]:
    if launch.model.towers and not launch.setup.lora:
        yield f"for name, weight in {model}.named_parameters():"
        yield f"    weight.requires_grad_(not re.match({_TOWERS!r}, name))"


def model_lines(launch: Launch, script: Script, in_fp32: bool) -> Iterator[str]:
    setup = launch.setup
    script.say("task", setup.task != "dpo")
    script.reasons["task"] = "use --framework trl"
    yield from quantization_lines(launch)
    loader = f"model = transformers.AutoModelFor{_loader(launch)}.from_pretrained"
    yield call(loader, loading_arguments(launch, script, in_fp32), model_name(launch))
    yield "model.config.get_text_config().use_cache = False"
    if setup.task == "classification" and launch.model.causal:
        yield "if model.config.pad_token_id is None:  # It scores the last token before padding."
        yield "    model.config.pad_token_id = model.config.eos_token_id"
    yield from freezing_lines(launch, "model")
    script.say("unquantised")
    if is_quantised(launch) and setup.unquantised == "fp32":
        plain = {"use_gradient_checkpointing": "False"}
        yield call("model = peft.prepare_model_for_kbit_training", plain, "model")
    is_patched = setup.loss == "liger" and has_liger(launch.model)
    if "loss" not in script.said and script.say("loss", is_patched):
        yield "liger_kernel.transformers._apply_liger_kernel_to_instance(model=model)"
    yield from _checkpointing(launch, script)
    if setup.lora:
        yield adapter_config(launch, script)
        narrow = {} if setup.lora_dtype == "fp32" else {"autocast_adapter_dtype": "False"}
        script.say("lora_dtype")
        yield call("model = peft.get_peft_model", narrow, "model", "adapters")


def _quantization(launch: Launch) -> dict[str, str]:
    """FSDP2 shards only floats. Its policy would cast, and so spoil, storage in another dtype."""
    if launch.setup.weights == "int8":
        return {"load_in_8bit": "True"}
    dtype = "torch.float32" if launch.setup.precision == "fp32" else half(launch)
    return {
        "load_in_4bit": "True",
        "bnb_4bit_quant_type": "'nf4'",
        "bnb_4bit_use_double_quant": "True",
        "bnb_4bit_compute_dtype": dtype,
        **({"bnb_4bit_quant_storage": dtype} if launch.setup.shards == 3 else {}),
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


def runnable_optimizer(launch: Launch, script: Script) -> str:
    """bitsandbytes' optimizers crash on FSDP2's shards."""
    name = launch.setup.optimizer
    script.reasons["optimizer"] = "bitsandbytes cannot step FSDP2's shards. Use torchao's AdamW8bit"
    crashes = launch.setup.shards == 3 and name.endswith("8bit")
    return name if script.say("optimizer", not crashes) else "adamw"


def adapter_config(launch: Launch, script: Script) -> str:
    setup, model = launch.setup, launch.model
    script.say("lora lora_targets lora_dropout")
    arguments = {
        "r": setup.lora,
        "target_modules": peft.target_modules(model, setup.lora_targets),
        "lora_dropout": setup.lora_dropout,
    }
    if model.towers:
        arguments["exclude_modules"] = _TOWERS
    elif model.blocks_of(SparseAttention):  # No gradient reaches its index.
        arguments["exclude_modules"] = ".*indexer.*"
    if setup.task == "classification":
        arguments["task_type"] = "TOKEN_CLS" if model.labels_tokens else "SEQ_CLS"
    elif model.causal:
        arguments["task_type"] = "CAUSAL_LM"
    return call("adapters = peft.LoraConfig", {key: repr(v) for key, v in arguments.items()})
