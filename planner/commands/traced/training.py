"""A traced model as `train` sees it. Its passes are what autograd really ran."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from liverange.analysis.usage import Usage
from liverange.commands.traced.subjects import attention_of, context_of, refuse
from liverange.commands.train import notes
from liverange.commands.train.allowances import for_padding
from liverange.commands.train.stages import Stage, Trainable
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.torch.graphs import Traced
from liverange.frontends.torch.model import TracedModel
from liverange.frontends.torch.request import Request, Subject, read_backend
from liverange.ir.symbolic.dims import Dim
from liverange.jobs.job import Allowance
from liverange.results.plan_parts import Context
from liverange.support.errors import UsageError
from liverange.support.options import flag
from liverange.transforms.training.step import Passes, TrainingStep

_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_SPLITS = "Only a built-in family can be split. Shard it with --dp N --zero 3."
_ADAPTERS = "Add adapters with peft in a function, and give it as FILE.py:FUNCTION."
_LOSS = "The loss is the model's own."
_EVALUATION = "Plan its forward pass alone with `liverange analyze`."
_KERNELS = "It runs its own kernels."
# What rewrites the inside of a layer, which only a built-in family declares.
_REMEDIES = {
    **dict.fromkeys(("tp", "pp", "ep", "cp", "expert_tp", "sequence_parallel"), _SPLITS),
    **dict.fromkeys(("interleave", "schedule", "imbalance"), _SPLITS),
    **dict.fromkeys(("lora", "weights"), _ADAPTERS),
    **dict.fromkeys(("loss", "loss_chunks"), _LOSS),
    **dict.fromkeys(("eval_batch", "eval_rows"), _EVALUATION),
    "task": "Trace the model for that task: give it as FILE.py:FUNCTION.",
    "kernels": _KERNELS,
    "offload": "Only a built-in family is offloaded. Try --recompute full or --dp N --zero 3.",
}


@dataclass(frozen=True, eq=False)
class TracedTrainable(Trainable):
    subject: Subject
    request: Request
    """What no setup changes."""
    named: tuple[str, ...] = ()
    """Patterns of the modules to checkpoint. Without any, they are the repeated blocks."""
    chosen: frozenset[str] | None = None
    """Those of them that `auto` took."""
    keeps_float64: bool = False
    _models: dict[Request, TracedModel] = field(default_factory=dict)

    @property
    def depth(self) -> int:
        return 1

    @property
    def context(self) -> Context | None:
        return context_of(self.subject)

    def checked(self, setup: TrainingSetup) -> TrainingSetup:
        usual = TrainingSetup()
        if setup.loss == setup.code.defaults.get("loss"):  # It keeps its own, which needs more.
            setup = replace(setup, loss=usual.loss)
        if setup.task == "lm":
            setup = replace(setup, task=None)
        changed = {n: v for n, v in vars(setup).items() if v != getattr(usual, n)}
        if setup.code.stack:  # These options may have chosen the framework, so they come first.
            refuse(changed, dict.fromkeys(("tp", "pp", "ep"), _SPLITS), self.subject)
            refuse(changed, {"framework": _KERNELS}, self.subject)
        refuse(changed, _REMEDIES, self.subject)
        if setup.recompute == "selective":
            refuse(changed, {"recompute": "Name the modules with --checkpoint."}, self.subject)
        if setup.recompute != "none" and not self.checkpointable:
            remedy = "It has no repeated blocks. Name the modules with --checkpoint."
            if self.outline.is_exported:
                remedy = "An export has no modules to wrap. Give the model as FILE.py:FUNCTION."
            changed |= {"checkpoint": self.named} if self.named else {}
            refuse(changed, dict.fromkeys(("checkpoint", "recompute"), remedy), self.subject)
        return setup.checked()

    @cached_property
    def outline(self) -> TracedModel:
        return self._model(self.request)

    @cached_property
    def checkpointable(self) -> list[str]:
        """The modules that may be checkpointed."""
        return self.outline.modules(self.named, flag("checkpoint"))

    def is_float64(self, setup: TrainingSetup) -> bool:
        """A module in doubles stays so unless it is cast. Its state then follows as in fp32."""
        return self.keeps_float64 and setup.precision == "fp32"

    def traced(self, setup: TrainingSetup) -> TracedModel:
        stored, compute = setup.formats()
        wrapped = () if setup.recompute == "none" else self.checkpointable
        return self._model(
            replace(
                self.request,
                dtype="float64" if self.is_float64(setup) else stored.name,
                autocast=compute.name if setup.autocasts or stored != compute else None,
                checkpointed=frozenset(wrapped) if self.chosen is None else self.chosen,
            )
        )

    def _model(self, request: Request) -> TracedModel:
        if request not in self._models:
            self._models[request] = TracedModel(self.subject, request)
        return self._models[request]

    def passes(self, setup: TrainingSetup, blocks: range, folded: bool) -> Passes:
        return passes_of(self.traced(setup).general)

    def stages(self, setup: TrainingSetup) -> list[Stage]:
        return [TracedStage(self, setup, 0, [range(1)])]

    def checkpointing(self, modules: Sequence[str]) -> Self:
        return replace(self, chosen=frozenset(modules))

    def allowances(self, setup: TrainingSetup, usage: Usage) -> tuple[Allowance, ...]:
        """A config is traced on a full batch."""
        if not (self.subject.is_config and setup.sizes == "varying"):
            return ()
        return (Allowance(for_padding(usage, setup.recompute != "none"), "the padding's mask"),)

    def settings(self, setup: TrainingSetup) -> dict[str, Any]:
        own = {
            "backend": self.request.backend,
            "freeze": list(self.request.frozen),
            "checkpoint": list(self.named),
            "trace": self.subject.is_config,
            "precision": "fp64" if self.is_float64(setup) else None,
        }
        return setup.values() | {name: value for name, value in own.items() if value}

    def text_parameters(self, setup: TrainingSetup) -> int | None:
        return self.traced(setup).text_parameters if self.subject.is_config else None

    def described(self, setup: TrainingSetup) -> str:
        text = notes.described(setup).replace(f"{setup.kernels} kernels", self._kernels)
        text = text.replace("fp32", "fp64") if self.is_float64(setup) else text
        attention = f"{self.request.attention} attention, " if self.request.attention else ""
        return text.replace(f"{setup.attention} attention, ", attention)

    @property
    def _kernels(self) -> str:
        frozen = f", {','.join(self.request.frozen)} frozen" if self.request.frozen else ""
        return f"traced for {self.request.backend}{frozen}"

    def notes(self, setup: TrainingSetup, dims: Mapping[str, object]) -> Iterator[str]:
        yield from notes.setup_notes(setup)
        model = self.traced(setup)
        if wrapped := [name for name in self.checkpointable if name in model.request.checkpointed]:
            span = wrapped[0] + f" to {wrapped[-1]}" * (len(wrapped) > 1)
            yield f"torch.utils.checkpoint is around {len(wrapped):,} of the modules: {span}."
        if setup.zero == 3 and setup.dp > 1 and not model.general.program.blocks.names:
            yield "the model has no repeated blocks, so all its weights are gathered at once."


def trainable(
    subject: Subject, setup: TrainingSetup, asked: Mapping[str, Any]
) -> tuple[TracedTrainable, TrainingSetup]:
    """`asked` has the options that were given. Unless told otherwise, a module keeps its dtype."""
    backend, frozen = read_backend(asked.get("backend")), tuple(asked.get("freeze", ()))
    request = Request(backend, "train", frozen=frozen, attention=attention_of(asked, subject))
    if subject.is_config:
        request = replace(request, dtype=setup.formats()[0].name)
    model = TracedTrainable(subject, request, tuple(asked.get("checkpoint", ())))
    is_own = not subject.is_config and "precision" not in asked
    if is_own and model.outline.dtype == "float64" and not setup.code.casts_model:
        model, setup = replace(model, keeps_float64=True), replace(setup, precision="fp32")
    if is_own and setup.precision != "fp32":
        own = _PRECISIONS.get(model.outline.dtype, "fp32")
        own = "autocast" if setup.code.autocasts and own == "fp32" else own
        setup = setup if setup.code.casts_model else replace(setup, precision=own)
    if not subject.is_config and "sizes" not in asked:  # Its inputs are the user's own.
        setup = replace(setup, sizes="fixed")
    if model.named and setup.recompute == "none":
        setup = replace(setup, recompute="full")
    return model, model.checked(setup)


def passes_of(traced: Traced) -> Passes:
    if not traced.gradients:
        raise UsageError("no parameter gets a gradient. Leave some unfrozen.")
    return Passes(traced.program, traced.program.graph, traced.gradients)


@dataclass(frozen=True, eq=False)
class TracedStage(Stage):
    """Each trace of the passes gives a step of its own. Recomputation is in them already."""

    model: TracedTrainable
    _steps: dict[Traced, TrainingStep] = field(default_factory=dict)

    @cached_property
    def step(self) -> TrainingStep:
        return self.step_of(self.model.traced(self.setup).general)

    def step_at(self, dims: Mapping[str, Dim]) -> TrainingStep:
        sizes = {name: size for name, size in dims.items() if isinstance(size, int)}
        is_bound = sizes.keys() >= self.model.subject.sizes.keys()
        return self.step_of(self.model.traced(self.setup).at(sizes)) if is_bound else self.step

    def quick_step(self, sizes: Mapping[str, int]) -> TrainingStep:
        return self.step_of(self.model.traced(self.setup).concrete(sizes, whole=True))

    def step_of(self, traced: Traced) -> TrainingStep:
        if traced not in self._steps:
            step, graph = self._step([passes_of(traced)], {}), traced.program.graph
            model, origin = self.model.traced(self.setup), graph.traced
            assert origin is not None, "the tracer gives every graph its origin"
            graph = replace(
                step.graph,
                origin=replace(origin, at=lambda sizes: self.step_at(sizes).graph),
                unfolded=graph.unfolded and (lambda: self.step_of(model.whole(origin.sizes)).graph),
            )
            self._steps[traced] = replace(step, graph=graph)
        return self._steps[traced]
