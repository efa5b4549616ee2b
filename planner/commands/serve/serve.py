"""`serve`: what weights, the KV cache and prefill need, and how many tokens fit."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from liverange.analysis.target import Target
from liverange.commands.plan import with_options
from liverange.commands.serve.run import ServingRun
from liverange.commands.serve.search import remedy
from liverange.commands.serve.setup import ServingSetup
from liverange.commands.transformers import ConfigOptions
from liverange.frontends.transformer.architecture import Architecture
from liverange.jobs.devices import find_budget
from liverange.jobs.memory_limit import MemoryLimit
from liverange.results.serving import ServingPlan
from liverange.support.errors import UsageError
from liverange.support.options import taking

if TYPE_CHECKING:
    from liverange.commands.traced.serving import TracedServingRun


@dataclass(frozen=True, kw_only=True)
class ServeOptions(ServingSetup, ConfigOptions):
    def run(self) -> "ServingRun | TracedServingRun":
        if isinstance(model := self.subject(), Architecture):
            return self.run_of(model)
        from liverange.commands.traced.serving import TracedServingRun, served

        target, limit = self._surroundings()
        traced, setup = served(model, self.part(ServingSetup), self.asked)
        return TracedServingRun(traced, setup, target, self.order, self.time_limit, limit)

    def run_of(self, model: Architecture) -> ServingRun:
        target, limit = self._surroundings()
        return ServingRun(
            model, self.part(ServingSetup), target, self.order, self.time_limit, limit
        )

    def _surroundings(self) -> tuple[Target, MemoryLimit]:
        if self.utilization and find_budget(self.budget, self.device) is None:
            raise UsageError("--utilization is a fraction of something. Add --device or --budget.")
        target = self.stateful_target()
        return target, self.limit(target, self.ranks * self.pp)


@taking(ServeOptions)
def serve(options: ServeOptions) -> ServingPlan:
    """The worst prefill step of `batch` sequences of `seq` tokens, on the fullest device.

    `model` is a preset, a config.json, a folder, a hub id or a dict, and `set` overrides its keys.
    The other keywords are the command's options.
    """
    run = options.run()
    plan = answer(options, run)
    if isinstance(run, ServingRun):
        offer = partial(remedy, run, options.limits(), plan.dims)
        plan = replace(plan, basis=replace(plan.basis, remedy=offer))
    return with_options(plan, vars(options))


def answer(options: ServeOptions, run: "ServingRun | TracedServingRun") -> ServingPlan:
    question = options.question()
    name, sizes = question.max, question.dims
    if name in ("new_tokens", "step_tokens", "sampled"):
        raise UsageError(f"{name} follows from batch, seq and --chunk. Ask for --max batch or seq.")
    plan = question.answer(run.analyzers, run.plan_at, run.tensor_limit)
    context = plan.basis.context
    if name == "seq" and name not in sizes and plan.max and plan.max.value is None and context:
        # Any length fits, so show the longest that the model is made for.
        return replace(run.plan_at({**sizes, "seq": context.tokens}), max=plan.max)
    return plan
