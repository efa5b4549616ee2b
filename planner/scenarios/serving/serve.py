"""`serve`: what weights, the KV cache and prefill need, and how many tokens fit."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from liverange.frontends.transformer.architecture import Architecture
from liverange.ir.errors import UsageError
from liverange.results.serving import ServingPlan
from liverange.scenarios.options.declaration import taking
from liverange.scenarios.planning import with_options
from liverange.scenarios.serving.run import ServingRun
from liverange.scenarios.serving.search import remedy
from liverange.scenarios.serving.setup import ServingSetup
from liverange.scenarios.transformers import ConfigOptions
from liverange.targets.devices import find_budget

if TYPE_CHECKING:
    from liverange.scenarios.traced.serving import TracedServingRun


@dataclass(frozen=True, kw_only=True)
class ServeOptions(ServingSetup, ConfigOptions):
    def run(self) -> "ServingRun | TracedServingRun":
        model, budget = self.subject(), find_budget(self.budget, self.device)
        if self.utilization and budget is None:
            raise UsageError("--utilization is a fraction of something. Add --device or --budget.")
        asked, target = self.part(ServingSetup), self.stateful_target()
        room = self.room(target, self.ranks * self.pp)
        if not isinstance(model, Architecture):
            from liverange.scenarios.traced.serving import TracedServingRun, served

            traced, setup = served(model, asked, self.asked)
            return TracedServingRun(traced, setup, target, self.order, self.time_limit, room)
        return ServingRun(model, asked, target, self.order, self.time_limit, room)


@taking(ServeOptions)
def serve(options: ServeOptions) -> ServingPlan:
    """The worst prefill step of `batch` sequences of `seq` tokens, on the fullest device.

    `model` is a preset, a config.json, a folder, a hub id or a dict, and `set` overrides its keys.
    The other keywords are the command's options.
    """
    run = options.run()
    plan = answer(options, run)
    offer = partial(remedy, run, options.limits(), plan.dims)
    return with_options(replace(plan, basis=replace(plan.basis, remedy=offer)), vars(options))


def answer(options: ServeOptions, run: "ServingRun | TracedServingRun") -> ServingPlan:
    question = options.question()
    name, sizes = question.max, question.dims
    if name in ("new_tokens", "step_tokens", "sampled"):
        raise UsageError(f"{name} follows from batch, seq and --chunk. Ask for --max batch or seq.")
    plan = question.answer(run.analyzers, run.plan_at, run.tensor_room)
    context = plan.basis.context
    if name == "seq" and name not in sizes and plan.max and plan.max.value is None and context:
        # Any length fits, so show the longest that the model is made for.
        return replace(run.plan_at({**sizes, "seq": context.tokens}), max=plan.max)
    return plan
