"""What follows `vllm serve`, as our options. The flags are those of vllm/engine/arg_utils.py."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from liverange.support.errors import UsageError
from liverange.support.notes import Note

_SHORT = {"-tp": "tensor-parallel-size", "-pp": "pipeline-parallel-size", "-q": "quantization"}
_SHORT |= {
    "-dp": "data-parallel-size",
    "-ep": "enable-expert-parallel",
    "-sc": "speculative-config",
}
_RENAMED = {
    "tensor-parallel-size": "tp",
    "pipeline-parallel-size": "pp",
    "gpu-memory-utilization": "utilization",
    "device-memory-utilization": "utilization",
    "max-num-seqs": "max_seqs",
    "block-size": "block_size",
    "spec-tokens": "speculative_tokens",
}
_SWITCHES = ("enforce-eager", "language-model-only")
_DTYPES = {
    "half": "fp16",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float": "fp32",
    "float32": "fp32",
}
_DTYPES |= dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"), "fp8")
_FROM_THE_CHECKPOINT = "awq* gptq* auto* compressed-tensors modelopt* mxfp4 moe_wna16 marlin inc"
_WITHOUT_EFFECT = (
    "host port uds api-key root-path served-model-name trust-* seed *revision download-dir "
    "hf-token load-format config-format *tokenizer* *chat-template* *tool* reasoning-* ssl-* "
    "allow* *log-* logging-config uvicorn-* middleware response-role *generation-config otlp-* "
    "*metrics* disable-fastapi-docs enable-prompt-tokens-details enable-request-id-headers "
    "enable-force-include-usage enable-prefix-caching enable-chunked-prefill async-scheduling "
    "prefix-caching-hash-algo scheduling-policy stream-interval structured-outputs-config "
    "distributed-* master-* nnodes node-rank safetensors-* mm-processor-cache-* media-io-kwargs"
)
_ONLY_FREE = (
    "no-enable-prefix-caching no-async-scheduling disable-custom-all-reduce skip-mm-profiling "
    "cpu-offload-gb limit-mm-per-prompt*"
)
_OTHERS = (
    "enable-* disable-* no-* max-* kv-* mm-* mamba-* *lora* spec* *-config *-config.* *-backend "
    "*-parallel-* *-mode *offload* num-gpu-blocks-override cudagraph-* optimization-level "
    "model-impl runner convert config rope-* swap-space hf-* O[0-3] cc cc.* dcp"
)


def _is_among(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def _name(flag: str) -> str:
    return _SHORT.get(flag) or flag.lstrip("-").replace("_", "-")


def is_flag(word: str) -> bool:
    """Whether it looks like one of vLLM's, so that a slip in one of ours is still an error."""
    name, read = _name(word.partition("=")[0]), (*_RENAMED, *_SWITCHES, "dtype", "quantization")
    known = name in read or _is_among(name, f"{_WITHOUT_EFFECT} {_ONLY_FREE} {_OTHERS}")
    return word.startswith("-") and known


@dataclass
class Line:
    options: dict[str, Any] = field(default_factory=lambda: {"kernels": "vllm"})
    notes: list[Note] = field(default_factory=list)
    doubts: list[Note] = field(default_factory=list)
    """For each flag that may take more memory, and is not followed."""
    rest: list[str] = field(default_factory=list)
    """The flags that these two are about. No value is kept, since one may be a key."""


def read_line(words: str | Sequence[str]) -> Line:
    line, given = Line(), dict(_pairs(words))
    replicas, spreads = given.pop("data-parallel-size", "1"), given.pop("enable-expert-parallel", 0)
    for name, value in given.items():
        if _is_among(name, _WITHOUT_EFFECT) or _follow(name, value, line.options):
            continue
        line.rest.append(f"--{name}=?")
        if _is_among(name, _ONLY_FREE):
            text = f"vLLM's --{name} is not followed. With it the pool may be larger."
            line.notes.append(Note("flag-frees-memory", text, "vllm_args"))
        else:
            text = f"vLLM's --{name} is not followed, and may change the memory."
            line.doubts.append(Note("flag-not-followed", text, "vllm_args"))
    tp, dp = (
        _count("tensor-parallel-size", line.options.get("tp", 1)),
        _count("data-parallel-size", replicas),
    )
    if spreads == "":
        line.options["ep"] = tp * dp
    return line


def _pairs(words: str | Sequence[str]) -> Iterator[tuple[str, str]]:
    try:
        words = shlex.split(words.replace("\\\n", " ")) if isinstance(words, str) else words
    except ValueError as error:
        raise UsageError(f"--vllm-args cannot be read: {error}.", "vllm_args") from None
    flags: list[list[str]] = []
    for word in map(str, words):
        if re.match(r"--?[a-zA-Z]", word):
            flags.append(word.split("=", 1))
        elif flags:
            flags[-1].append(word)
        else:
            raise UsageError(f"--vllm-args must start with a flag, not {word!r:.40}.", "vllm_args")
    return ((_name(flag), " ".join(values)) for flag, *values in flags)


def _follow(name: str, value: str, options: dict[str, Any]) -> bool:
    if value == "?":
        return False
    if name in _RENAMED:
        options[_RENAMED[name]] = value
    elif name.removeprefix("no-") in _SWITCHES:
        options[name.removeprefix("no-").replace("-", "_")] = not name.startswith("no-")
    elif name == "max-model-len" and value in ("-1", "auto"):
        options["max"] = "seq"
    elif name in ("max-model-len", "max-num-batched-tokens"):
        options["seq" if name == "max-model-len" else "chunk"] = _count(name, value)
    elif name in ("dtype", "kv-cache-dtype") and value in _DTYPES:
        options["precision" if name == "dtype" else "kv_dtype"] = _DTYPES[value]
    elif name == "quantization" and value in ("fp8", "bitsandbytes"):
        options["weights"] = "fp8" if value == "fp8" else "nf4"
    elif name == "hf-overrides":
        options["set"] = _object(name, value)
    elif name == "speculative-config":
        config = _object(name, value)
        is_own = str(config.get("method")).endswith("mtp") and "model" not in config
        options["speculative_tokens"] = config.get("num_speculative_tokens", 1) if is_own else 0
        return is_own
    else:
        is_stored = name == "quantization" and _is_among(value, _FROM_THE_CHECKPOINT)
        return is_stored or (name, value) in _AS_BY_DEFAULT
    return True


_AS_BY_DEFAULT = (("dtype", "auto"), ("kv-cache-dtype", "auto"), ("spec-method", "mtp"))


def _count(name: str, value: object) -> int:
    """To vLLM, 32k is 32,000 and 32K is 32,768."""
    units = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
    if found := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM]?)", str(value)):
        return int(float(found[1]) * units[found[2]])
    raise UsageError(f"--{name} needs a number, not {value!r:.40}.", "vllm_args")


def _object(name: str, value: str) -> dict[str, Any]:
    try:
        return dict(json.loads(value))
    except (ValueError, TypeError, RecursionError):
        raise UsageError(f"--{name} needs a JSON object, not {value!r:.40}.", "vllm_args") from None
