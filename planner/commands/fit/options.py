"""What `fit` takes beside the options of `train` or `serve`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from liverange.commands.search_budget import MOST_DEVICES, NODE_SIZE, Effort, Limits
from liverange.commands.serve.serve import ServeOptions
from liverange.commands.train.train import TrainOptions
from liverange.commands.transformers import ConfigOptions
from liverange.frontends.torch.loading import is_pytorch
from liverange.jobs.devices import Budget
from liverange.support.errors import UsageError
from liverange.support.notes import Note
from liverange.support.option_kinds import Count, Kind, Seconds, Switch
from liverange.support.options import Options, flag, option
from liverange.support.units import parse_count, parse_size

NOT_FOR_A_SEARCH = ("max", "sweep", "order")
TIME_LIMIT = 60.0


@dataclass(frozen=True, kw_only=True)
class FitOptions(Options):
    topic = "The search"

    devices: int | None = option(
        None,
        Count(most=MOST_DEVICES),
        "The most that a layout may take. With --serve, default: 64.",
    )
    global_batch: int | None = option(
        None, Count(), "Sequences in a training step, on all devices."
    )
    serve: bool = option(False, Switch(), "Lay out serving, not training.")
    node_size: int = option(NODE_SIZE, Count(), "Devices that share a node's fast links.")
    host_budget: int | str | None = option(
        None, Kind(metavar="SIZE"), "The host's memory for each device. Default: no limit."
    )
    time_limit: float = option(
        TIME_LIMIT,
        Seconds("0 seconds or more", lambda x: x >= 0, metavar="SECONDS"),
        "For the search. Ctrl-C also ends it with the best so far.",
    )

    @classmethod
    def apart(cls, given: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """The search's own options, and those of the job."""
        own = cls.read(**{name: given.get(name) for name in cls.declared()})
        job = {
            n: value for n, value in given.items() if value is not None and n not in cls.declared()
        }
        training, serving = TrainOptions.declared().keys(), ServeOptions.declared().keys()
        for name in job:
            if name in NOT_FOR_A_SEARCH:
                raise UsageError(f"fit does not take {flag(name)}. It is an option of train.", name)
            if name in (training - serving if own.serve else serving - training):
                what = "training. Leave out --serve" if own.serve else "serving. Add --serve"
                raise UsageError(f"{flag(name)} is for {what}, or leave out {flag(name)}.", name)
        return own, job

    def effort(self) -> Effort:
        return Effort(self.time_limit)

    def limits(self, question: ConfigOptions) -> Limits:
        host = None if self.host_budget is None else parse_size(self.host_budget)
        return question.limits(host)


def given_sizes(question: ConfigOptions, *needed: str) -> Mapping[str, int]:
    sizes = {name: parse_count(str(size)) for name, size in question.given_dims().items()}
    for name in (*sizes, *needed):
        if name not in ("batch", "seq") and not is_pytorch(question.model):
            raise UsageError(f"fit has the dimensions batch and seq, and no {name!r:.40}.")
        if not sizes.get(name):
            raise UsageError(f"fit needs a number for {name}. Add {flag(name)} N.")
    return {name: size for name, size in sizes.items() if size}


def bf16_notes(budget: Budget | None, is_bf16: bool) -> Iterator[str]:
    if is_bf16 and budget and budget.device and not budget.device.has_bf16:
        yield Note(
            "no-bf16",
            f"{budget.device.name} has no bf16, so PyTorch has no fused attention for it. "
            "Add --precision fp16.",
            "precision",
        )


def sequences_text(count: int, tokens: int) -> str:
    return f"{count:,} sequence{'s' * (count > 1)} of {tokens:,} tokens"
