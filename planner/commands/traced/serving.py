"""The prefill of a traced config, with the cache and the state that its own code keeps."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from liverange.analysis.analyzer import Analyzer
from liverange.analysis.binding import Dims
from liverange.analysis.kv_cache import cache_bytes
from liverange.analysis.orders import Order
from liverange.analysis.target import Target
from liverange.commands.plan import order_name
from liverange.commands.serve.setup import FLOATS, ServingSetup
from liverange.commands.traced.subjects import attention_of, context_of, refuse
from liverange.frontends.torch.model import TracedModel
from liverange.frontends.torch.request import Request, Subject, read_backend
from liverange.ir import dtypes
from liverange.jobs.footprint import Footprint
from liverange.jobs.memory_limit import MemoryLimit
from liverange.results.serving import ServingBasis, ServingPlan
from liverange.support.errors import UsageError

_ENGINE = "That is an engine's, and only a built-in family is planned under one."
_REMEDIES = {
    **dict.fromkeys(("tp", "pp", "ep"), "Only a built-in family can be split."),
    **dict.fromkeys(("kernels", "chunk", "max_seqs", "block_size", "utilization"), _ENGINE),
    "vllm_version": _ENGINE,
    "weights": f"Its weights can be {', '.join(FLOATS)}, in the precision of the activations.",
    "kv_dtype": "Its cache has the precision of the activations.",
}


def served(
    subject: Subject, setup: ServingSetup, asked: Mapping[str, Any]
) -> tuple[TracedModel, ServingSetup]:
    """`asked` has the options that were given."""
    if not subject.is_config:
        raise UsageError(
            f"serve needs a config, to know the cache. For {subject.name}, use `liverange analyze`."
        )
    precision = setup.precision or (setup.weights if setup.weights in FLOATS else "bf16")
    usual = replace(ServingSetup(), weights=precision, kv_dtype=precision)
    refuse({n: v for n, v in asked.items() if v != getattr(usual, n, v)}, _REMEDIES, subject)
    request = Request(
        read_backend(asked.get("backend")),
        "serve",
        dtypes.dtype(str(precision)).name,
        attention=attention_of(asked, subject),
        all_logits=setup.logits == "all",
    )
    setup = replace(setup, precision=precision, weights=precision, kv_dtype=precision)
    return TracedModel(subject, request), setup


@dataclass(frozen=True, eq=False)
class TracedServingRun:
    model: TracedModel
    setup: ServingSetup
    target: Target
    order: Order | None
    time_limit: float
    limit: MemoryLimit

    @property
    def tensor_limit(self) -> MemoryLimit:
        return self.limit

    @cached_property
    def analyzers(self) -> list[Analyzer]:
        graph = self.model.general.program.graph
        return [Analyzer(graph, self.target, self.order, self.time_limit)]

    def plan_at(self, dims: Dims) -> ServingPlan:
        model, setup, usage = self.model, self.setup, self.analyzers[0].usage(dims)
        program, request = model.general.program, model.request
        attention = f", {request.attention} attention" if request.attention else ""
        own = {"backend": request.backend, "trace": True, "attention": request.attention}
        basis = ServingBasis(
            graph=usage.lifetimes.graph,
            usage=usage,
            footprint=Footprint.of(usage, self.limit),
            context=context_of(model.subject),
            plan_at=self.plan_at,
            stage=0,
            needs=[usage],
            usages=[usage],
            settings=setup.values() | own | {"overhead": self.limit.overhead.size},
            described=f"{setup.precision}, traced for {request.backend}{attention}, one device.",
            parameters=model.text_parameters or sum(map(program.count, program.parameters)),
            allowance=self.limit.for_tensors if self.limit.budget else None,
            has_windows=False,
            frontier_chunk=None,
            bytes_per_token=self._bytes_per_token,
            capacity=lambda: None,
            concurrency=lambda: None,
            decode_peak=lambda: None,
            precisions=list,
            frontier=list,
        )
        return ServingPlan(basis, order_name(self.analyzers[0]))

    def _bytes_per_token(self) -> int:
        """What the second half of a short sequence adds, which is within any window."""
        sizes = self.model.subject.sizes
        if "seq" not in sizes or not cache_bytes(self.analyzers[0].unchecked(sizes)):
            return 0
        lengths = 16, 8
        usages = (self.analyzers[0].usage({**sizes, "seq": seq}) for seq in lengths)
        longer, shorter = (cache_bytes(usage) or 0 for usage in usages)
        return (longer - shorter) // (sizes["batch"] * (lengths[0] - lengths[1]))
