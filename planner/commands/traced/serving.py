"""The prefill of a traced config, with the cache and the state that its own code keeps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from liverange.commands.serve.models import BuiltModel, Servable
from liverange.commands.traced.stand_in import stand_in
from liverange.commands.traced.subjects import attention_of, context_of, refuse
from liverange.frameworks.serving_options import FLOATS
from liverange.frameworks.serving_setup import ServingSetup
from liverange.frontends.torch.configs import GivenConfig
from liverange.frontends.torch.model import TracedModel
from liverange.frontends.torch.request import Request, Subject, read_backend
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.checkpoint import as_stored
from liverange.frontends.transformer.sources import Source
from liverange.frontends.transformer.stacks import STACKS
from liverange.ir import dtypes
from liverange.ir.program import Program
from liverange.jobs.devices import Budget
from liverange.results.plan_parts import Context
from liverange.support.errors import UsageError

_BUILT = "Its pool under vLLM is planned with that: add --kernels vllm."
_NO_LAYERS = Architecture(family="", layers=(), hidden=1, vocab=1, context=1, tied=False)
"""For an engine's checks of options, which ask nothing of a traced model."""
_REMEDIES = {
    **dict.fromkeys(("tp", "pp", "chunk", "block_size", "utilization"), _BUILT),
    "weights": f"Its weights can be {', '.join(FLOATS)}, in the precision of the activations.",
    "kv_dtype": "Its cache has the precision of the activations.",
}


def stored_format(subject: Subject) -> Any:
    """The `quantization_config` of a quantised checkpoint."""
    config = cast(GivenConfig, subject).config if subject.is_config else None
    return getattr(config, "quantization_config", None)


def servable(subject: Subject, setup: ServingSetup, asked: Mapping[str, Any]) -> Servable:
    """`asked` has the options that were given. Another engine runs none of the traced code."""
    if not subject.is_config:
        raise UsageError(
            f"serve needs a config, to know the cache. For {subject.name}, use `liverange analyze`."
        )
    precision = setup.with_precision().precision
    request = Request(
        read_backend(asked.get("backend")), "serve", dtypes.dtype(str(precision)).name
    )
    if not STACKS[setup.kernels].runs_reference_code:
        if model := TracedServable(TracedModel(subject, request)).stand_in():
            return BuiltModel(as_stored(model, stored_format(subject), Source(subject.name, {})))
        raise UsageError(f"{subject.name} keeps no KV cache, so it has no pool.", "kernels")
    usual = replace(ServingSetup(), weights=precision, kv_dtype=precision)
    refuse({n: v for n, v in asked.items() if v != getattr(usual, n, v)}, _REMEDIES, subject)
    attention, all_logits = attention_of(asked, subject), setup.logits == "all"
    return TracedServable(
        TracedModel(subject, replace(request, attention=attention, all_logits=all_logits))
    )


@dataclass(frozen=True, eq=False)
class TracedServable:
    model: TracedModel
    architecture = None

    @property
    def context(self) -> Context | None:
        return context_of(self.model.subject)

    def checked(self, setup: ServingSetup, budget: Budget | None) -> ServingSetup:
        setup = setup.checked(_NO_LAYERS, budget)
        return replace(setup, weights=setup.precision)

    def stand_in(self) -> Architecture | None:
        return stand_in(self.model, cast(GivenConfig, self.model.subject).text_config)

    def stages(self, setup: ServingSetup, pooled: bool) -> list[Program]:
        return [self.model.general.program]

    def parameters(self, stages: Sequence[Program]) -> int:
        return self.model.text_parameters or sum(map(stages[0].count, stages[0].parameters))

    def settings(self, setup: ServingSetup) -> dict[str, Any]:
        request = self.model.request
        own = {"backend": request.backend, "trace": True, "attention": request.attention}
        return setup.values() | own

    def described(self, setup: ServingSetup) -> str:
        request = self.model.request
        attention = f", {request.attention} attention" if request.attention else ""
        return f"{setup.precision}, traced for {request.backend}{attention}, one device."

    def notes(self, setup: ServingSetup, dims: Mapping[str, object]) -> Iterator[str]:
        return iter(())
