"""The prefill of a traced config, with the cache and the state that its own code keeps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from liverange.commands.traced.subjects import attention_of, context_of, refuse
from liverange.frameworks.serving_setup import FLOATS, ServingSetup
from liverange.frontends.torch.model import TracedModel
from liverange.frontends.torch.request import Request, Subject, read_backend
from liverange.ir import dtypes
from liverange.ir.program import Program
from liverange.jobs.devices import Budget
from liverange.results.plan import Context
from liverange.support.errors import UsageError

_ENGINE = "That is an engine's, and only a built-in family is planned under one."
_REMEDIES = {
    **dict.fromkeys(("tp", "pp", "ep"), "Only a built-in family can be split."),
    **dict.fromkeys(("kernels", "chunk", "max_seqs", "block_size", "utilization"), _ENGINE),
    "vllm_version": _ENGINE,
    "weights": f"Its weights can be {', '.join(FLOATS)}, in the precision of the activations.",
    "kv_dtype": "Its cache has the precision of the activations.",
}


def servable(subject: Subject, setup: ServingSetup, asked: Mapping[str, Any]) -> "TracedServable":
    """`asked` has the options that were given."""
    if not subject.is_config:
        raise UsageError(
            f"serve needs a config, to know the cache. For {subject.name}, use `liverange analyze`."
        )
    precision = setup.with_precision().precision
    usual = replace(ServingSetup(), weights=precision, kv_dtype=precision)
    refuse({n: v for n, v in asked.items() if v != getattr(usual, n, v)}, _REMEDIES, subject)
    request = Request(
        read_backend(asked.get("backend")),
        "serve",
        dtypes.dtype(str(precision)).name,
        attention=attention_of(asked, subject),
        all_logits=setup.logits == "all",
    )
    return TracedServable(TracedModel(subject, request))


@dataclass(frozen=True, eq=False)
class TracedServable:
    model: TracedModel
    architecture = None

    @property
    def context(self) -> Context | None:
        return context_of(self.model.subject)

    def checked(self, setup: ServingSetup, budget: Budget | None) -> ServingSetup:
        setup = setup.with_precision()
        return replace(setup, weights=setup.precision, kv_dtype=setup.precision)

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
