"""The calculator's form, from the declarations of the options.

An option's kind gives its control, and its help stands under it. The tables here only name and
group the fields: an option that they do not know appears under "More", by its own name.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from liverange.analysis.orders import ORDERS
from liverange.commands.fit.options import FitOptions
from liverange.commands.options.shared import GraphOptions
from liverange.commands.plan import plan
from liverange.commands.serve.serve import ServeOptions
from liverange.commands.train.train import TrainOptions
from liverange.jobs.devices import known_devices
from liverange.report.document import Json
from liverange.runtimes.registry import TARGETS
from liverange.support.option_kinds import Choice, Count, Names, Pairs, Switch
from liverange.support.options import Option, flag
from liverange.support.units import format_size

NUMBERS = "The model's numbers"
_FEW_ENOUGH_TO_LIST = 8
_TRACING = ("trace", "backend", "checkpoint", "freeze")
"""Tracing runs a model's code, which no request may ask for."""
_LABELS = {
    "seq": "Sequence length",
    "budget": "Budget for the tensors",
    "set": "Other keys of the config",
    "dims": "Other dimensions",
    "inputs": "Whole shapes of inputs",
    "max": "Largest that fits",
    "kernels": "Whose code runs",
    "align": "Alignment",
    "tp": "Tensor parallel",
    "pp": "Pipeline stages",
    "dp": "Data parallel",
    "cp": "Context parallel",
    "ep": "Expert parallel",
    "expert_tp": "An expert's tensor parallel",
    "zero": "ZeRO stage",
    "microbatches": "Micro-batches",
    "recompute": "Recomputation",
    "optimizer_impl": "Optimizer's kernel",
    "fp32_gradients": "fp32 gradients",
    "lora": "Rank",
    "lora_targets": "Targets",
    "lora_dropout": "Dropout",
    "lora_dtype": "Adapters' format",
    "kv_dtype": "Cache's format",
    "max_seqs": "Most sequences in a step",
    "vllm_version": "vLLM's version",
}
SEARCH_FIELDS = {
    "train": {
        "devices": "Most devices",
        "global_batch": "Sequences a step",
        "host_budget": "Host memory, each",
    },
    "serve": {"devices": "Most devices"},
}
"""Those of "Make it fit", with their labels."""
_MEMORY = {"Memory and allocator": "budget allocator overhead max sweep"}


class Mode(NamedTuple):
    title: str
    options: Mapping[str, Option]
    batch: str
    """What its batch is called."""
    in_view: str
    groups: Mapping[str, str]
    """Titles, with the names of their options."""


def _offered(declared: Mapping[str, Option]) -> dict[str, Option]:
    """Nor may a request name a file."""
    return {
        name: option
        for name, option in declared.items()
        if name not in _TRACING and option.kind.metavar not in ("FILE", "PATH")
    }


def modes() -> dict[str, Mode]:
    """By the name of the command that answers the same question."""
    keywords = inspect.signature(plan).parameters.keys() - {"set"}
    of_graphs = {n: option for n, option in GraphOptions.declared().items() if n in keywords}
    training = {
        NUMBERS: "set",
        "Precision and optimizer": "precision optimizer optimizer_impl fp32_gradients",
        "Recomputation and offloading": "recompute offload attention loss loss_chunks",
        "Parallelism": "dp zero tp sequence_parallel cp pp microbatches schedule interleave ep "
        "expert_tp imbalance",
        "LoRA": "lora lora_targets weights lora_dtype lora_dropout unquantised",
    }
    serving = {
        NUMBERS: "set",
        "Cache and prefill": "kv_dtype chunk utilization max_seqs block_size vllm_version",
        "Precision and kernels": "precision attention logits",
        "Parallelism": "tp pp cp ep",
    }
    graphs = {"Shapes and order": "inputs order align time_limit"}
    return {
        "train": Mode(
            "Training",
            _offered(TrainOptions.declared()),
            "Micro-batch on each device",
            "device framework batch seq",
            training | _MEMORY,
        ),
        "serve": Mode(
            "Serving",
            _offered(ServeOptions.declared()),
            "Sequences at a time",
            "device kernels weights batch seq",
            serving | _MEMORY,
        ),
        "analyze": Mode(
            "ONNX file", _offered(of_graphs), "", "target device budget", graphs | _MEMORY
        ),
    }


def form_json(mode: Mode) -> Json:
    left, labels = dict(mode.options), {**_LABELS, "batch": mode.batch}

    def take(names: Sequence[str]) -> list[Json]:
        return [_field_json(n, labels.get(n), left.pop(n)) for n in names if n in left]

    in_view = take(mode.in_view.split())
    groups = [(title, take(names.split())) for title, names in mode.groups.items()]
    return {"title": mode.title, "in_view": in_view, "groups": [*groups, ("More", take([*left]))]}


def search_json(command: str) -> list[Json]:
    declared = FitOptions.declared()
    return [_field_json(n, label, declared[n]) for n, label in SEARCH_FIELDS[command].items()]


def _field_json(name: str, label: str | None, option: Option) -> Json:
    kind, choices = option.kind, _choices(name, option)
    control = "select" if choices else "slider" if name in ("batch", "seq") else "text"
    return {
        "name": name,
        "label": label or name.replace("_", " ").capitalize(),
        "flag": kind.flag if isinstance(kind, Pairs) else flag(name),
        "help": f"{option.help} As in {kind.example}." if isinstance(kind, Pairs) else option.help,
        "control": {Switch: "switch", Names: "several"}.get(type(kind), control),
        "choices": choices,
        "default": value_text(option.default),
    }


def _choices(name: str, option: Option) -> list[tuple[str, str]]:
    """Values, with what a reader sees of each."""
    if name == "device":
        devices = known_devices().values()
        return [(d.name, f"{d.name} ({format_size(d.memory_bytes)})") for d in devices]
    kind, values = option.kind, {"target": tuple(TARGETS), "order": ORDERS}.get(name, ())
    if isinstance(kind, Choice | Names):
        values = kind.choices
    elif isinstance(kind, Count) and kind.most - kind.least < _FEW_ENOUGH_TO_LIST:
        values = tuple(map(str, range(kind.least, kind.most + 1)))
    return [(value, value) for value in values]


def value_text(value: object) -> str:
    """As it is typed."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if isinstance(value, bool):
        return "true" if value else ""
    return "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
