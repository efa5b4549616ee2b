"""The calculator's form, from the declarations of the options.

An option's kind gives its control, and its help stands under it. The tables here only name and
group the fields: an option that they do not know appears under "More", by its own name.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from liverange.analysis.orders import ORDERS
from liverange.commands.fit.options import FitOptions
from liverange.commands.plan import PlanOptions
from liverange.commands.serve.serve import ServeOptions
from liverange.commands.shrink.shrink import ShrinkOptions
from liverange.commands.train.train import TrainOptions
from liverange.jobs.devices import known_devices
from liverange.report.document import Json
from liverange.report.words import printable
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
    "budget": "Or a memory budget",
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
    "microbatches": "Gradient accumulation steps",
    "recompute": "Gradient checkpointing",
    "optimizer_impl": "Optimizer's kernel",
    "fp32_gradients": "fp32 gradients",
    "lora": "LoRA rank",
    "lora_targets": "Target modules",
    "lora_dropout": "Dropout",
    "lora_dtype": "Adapters' format",
    "kv_dtype": "KV cache's format",
    "eval_batch": "Evaluation batch",
    "eval_rows": "Rows for compute_metrics",
    "sizes": "Sizes of batches or requests",
    "concurrency": "Requests at the same time",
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
    "analyze": {"extra_work": "Most extra FLOPs"},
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
    of_graphs = {n: option for n, option in PlanOptions.declared().items() if n != "set"}
    training = {
        NUMBERS: "set",
        "LoRA and QLoRA": "lora lora_targets weights lora_dtype lora_dropout unquantised",
        "Precision and optimizer": "precision optimizer optimizer_impl fp32_gradients",
        "Checkpointing and offloading": "recompute offload attention loss loss_chunks",
        "Task and evaluation": "task sizes eval_batch eval_rows",
        "Parallelism": "dp zero tp sequence_parallel cp pp microbatches sync_each_batch "
        "schedule interleave ep expert_tp imbalance",
        "DeepSpeed": "reduce_bucket_size prefetch_bucket_size max_reuse_distance sub_group_size "
        "overlap_comm",
    }
    serving = {
        NUMBERS: "set",
        "Cache and prefill": "kv_dtype chunk utilization max_seqs block_size vllm_version "
        "enforce_eager speculative_tokens",
        "Precision and kernels": "precision attention logits",
        "Parallelism": "tp pp cp ep",
    }
    graphs = {
        "Runtime": "sizes concurrency kernels",
        "Shapes and order": "inputs order align time_limit",
    }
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
            "Exported model", _offered(of_graphs), "", "target device budget", graphs | _MEMORY
        ),
    }


def form_json(mode: Mode) -> Json:
    left, labels = dict(mode.options), {**_LABELS, "batch": mode.batch}
    if not mode.batch:  # Only a graph's file says which dimensions there are to choose from.
        del left["max"]
        labels["budget"] = "Memory budget"

    def take(names: Sequence[str]) -> list[Json]:
        return [_field_json(n, labels.get(n), left.pop(n)) for n in names if n in left]

    in_view = take(mode.in_view.split())
    groups = [(title, take(names.split())) for title, names in mode.groups.items()]
    return {"title": mode.title, "in_view": in_view, "groups": [*groups, ("More", take([*left]))]}


def dimension_fields(names: Sequence[str]) -> list[Json]:
    """For a graph: a slider for each dimension, and a list of them to find the largest of."""
    sliders: list[Json] = [
        {"name": f"dims.{n}", "label": printable(n), "control": "slider"} for n in names
    ]
    largest = _field_json("max", _LABELS["max"], PlanOptions.declared()["max"])
    choices = [(name, printable(name)) for name in names]
    return [*sliders, largest | {"choices": choices}] if names else []


def search_json(command: str) -> list[Json]:
    declared = (ShrinkOptions if command == "analyze" else FitOptions).declared()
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
    listed = {"target": tuple(TARGETS), "order": ORDERS, "max": ("batch", "seq")}
    kind, values = option.kind, listed.get(name, ())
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
