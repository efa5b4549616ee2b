"""`serve`: what weights, the KV cache and prefill need, and how many tokens fit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from liverange.analysis.binding import Dims
from liverange.analysis.target import Target
from liverange.commands.plan import with_options
from liverange.commands.serve.models import BuiltModel, Servable
from liverange.commands.serve.run import ServingRun
from liverange.commands.serve.search import remedy
from liverange.commands.transformers import ConfigOptions
from liverange.frameworks.serving_options import ENGINES
from liverange.frameworks.serving_setup import ServingSetup
from liverange.frameworks.vllm.flags import read_line
from liverange.frontends.transformer.architecture import Architecture
from liverange.jobs.memory_limit import MemoryLimit
from liverange.results.plan import Plan
from liverange.results.plan_parts import Largest
from liverange.results.serving import ServingPlan
from liverange.support.errors import UsageError
from liverange.support.option_kinds import Kind
from liverange.support.options import option, taking


@dataclass(frozen=True, kw_only=True)
class ServeOptions(ServingSetup, ConfigOptions):
    topic = ServingSetup.topic

    vllm_args: str | Sequence[str] | None = option(
        None,
        Kind(metavar="FLAGS"),
        "The flags of your `vllm serve` line. On the command line they may also follow CONFIG.",
    )

    @classmethod
    def read(cls, *args: Any, **given: Any) -> Self:
        return super().read(*args, **cls.expanded(given))

    @classmethod
    def expanded(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """`vllm_args` becomes our own options, and those that are given by name win."""
        if not given.get("vllm_args"):
            return given
        line, own = read_line(given["vllm_args"]), {n: v for n, v in given.items() if v is not None}
        if line.options.keys() & {"seq", "max"} and "batch" not in (own.get("dims") or ()):
            line.options["batch"] = 1  # To start, it needs room for one sequence.
        return line.options | own | {"vllm_args": " ".join(line.rest) or None}

    def run(self) -> ServingRun:
        if isinstance(subject := self.subject(), Architecture):
            return self.run_of(BuiltModel(subject))
        from liverange.commands.traced.serving import servable, stored_format

        if self.asked.get("weights") and stored_format(subject):  # It replaces the checkpoint's.
            subject = replace(
                self, set={**(self.set or {}), "quantization_config": "none"}
            ).subject()
            assert not isinstance(subject, Architecture)
        return self.run_of(servable(subject, self.part(ServingSetup), self.asked))

    def limit(self, target: Target, ranks: int = 1) -> MemoryLimit:
        limit, line = super().limit(target, ranks), read_line(self.vllm_args or ())
        notes = (*limit.notes, *line.notes, *line.doubts)
        return replace(limit, doubts=(*limit.doubts, *line.doubts), notes=notes)

    def run_of(self, source: Servable) -> ServingRun:
        if self.utilization and self.found_budget is None:
            raise UsageError("--utilization is a fraction of something. Add --device or --budget.")
        setup, target = self.part(ServingSetup), self.stateful_target()
        limit = self.limit(target, setup.ranks * setup.pp)
        return ServingRun(source, setup, target, self.order, self.time_limit, limit)


@taking(ServeOptions)
def serve(options: ServeOptions) -> ServingPlan:
    """The worst prefill step of `batch` sequences of `seq` tokens, on the fullest device.

    `model` is a preset, a config.json, a folder, a hub id or a dict, and `set` overrides its keys.
    The other keywords are the command's options.
    """
    run = options.run()
    plan = answer(options, run)
    if run.source.architecture:
        offer = partial(remedy, run, options.limits(), plan.dims)
        others = partial(_under_other_engines, options, run, plan.dims)
        plan = replace(plan, basis=replace(plan.basis, remedy=offer, other_code=others))
    return with_options(plan, vars(options))


def _under_other_engines(
    options: ServeOptions, run: ServingRun, dims: Dims
) -> Iterator[tuple[str, Plan]]:
    sizes = {name: size for name, size in dims.items() if name in ("batch", "seq")}
    for name in ENGINES if "kernels" not in options.asked else ():
        with suppress(UsageError):  # It lacks one of the options.
            if name != options.kernels:
                yield f"--kernels {name}", run.changed(kernels=name).plan_at(sizes)


def answer(options: ServeOptions, run: ServingRun) -> ServingPlan:
    question = options.question()
    name, sizes = question.max, question.dims
    if name in ("new_tokens", "step_tokens", "sampled"):
        raise UsageError(f"{name} follows from batch, seq and --chunk. Ask for --max batch or seq.")
    plan = question.answer(run.analyzers, run.plan_at, run.tensor_limit)
    if name != "seq" or name in sizes or not (plan.max and plan.basis.context):
        return plan
    longest = run.setup.engine.longest(run.model) if run.source.architecture else None
    if longest and (plan.max.value is None or plan.max.value > longest):
        return replace(run.plan_at({**sizes, "seq": longest}), max=Largest(name, longest))
    if plan.max.value is None:  # Any length fits, so show the longest that the model is made for.
        return replace(run.plan_at({**sizes, "seq": plan.basis.context.tokens}), max=plan.max)
    return plan
