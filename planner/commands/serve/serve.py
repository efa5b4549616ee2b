"""`serve`: what weights, the KV cache and prefill need, and how many tokens fit."""

from dataclasses import dataclass, replace
from functools import partial

from liverange.commands.plan import with_options
from liverange.commands.serve.models import BuiltModel, Servable
from liverange.commands.serve.run import ServingRun
from liverange.commands.serve.search import remedy
from liverange.commands.transformers import ConfigOptions
from liverange.frameworks.serving_setup import ServingSetup
from liverange.frontends.transformer.architecture import Architecture
from liverange.results.serving import ServingPlan
from liverange.support.errors import UsageError
from liverange.support.options import taking


@dataclass(frozen=True, kw_only=True)
class ServeOptions(ServingSetup, ConfigOptions):
    def run(self) -> ServingRun:
        if isinstance(subject := self.subject(), Architecture):
            return self.run_of(BuiltModel(subject))
        from liverange.commands.traced.serving import servable

        return self.run_of(servable(subject, self.part(ServingSetup), self.asked))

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
        plan = replace(plan, basis=replace(plan.basis, remedy=offer))
    return with_options(plan, vars(options))


def answer(options: ServeOptions, run: ServingRun) -> ServingPlan:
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
