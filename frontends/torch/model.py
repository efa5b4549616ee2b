"""A traced model, as graphs: one with formulas if any hold, and one for each size asked."""

from collections.abc import Sequence
from functools import cached_property

from liverange.frontends.torch.graphs import Traced, as_graph
from liverange.frontends.torch.layer_folding import written_out
from liverange.frontends.torch.recording import Recording
from liverange.frontends.torch.request import Outline, Request, Sizes, Subject, sizes_text
from liverange.frontends.torch.sampling import Sampler
from liverange.frontends.torch.size_formulas import agrees
from liverange.ir.symbolic.dims import Shape
from liverange.ir.traced import TracedOrigin
from liverange.support.notes import Note


class TracedModel:
    def __init__(self, subject: Subject, request: Request) -> None:
        self.subject, self.request = subject, request
        self.tracer = subject.tracer(request)
        self._sampler = Sampler(self.tracer, subject.sizes)
        self._graphs: dict[tuple[object, ...], Traced] = {}

    @cached_property
    def general(self) -> Traced:
        """With formulas for sizes. Where none hold, it has the example's, and says so."""
        found = self._sampler.formulas
        if found is None:
            return self.concrete(self.subject.sizes)
        return self._graph(found.reference, found.shapes, None)

    def at(self, sizes: Sizes) -> Traced:
        """From a trace at these sizes: the general graph, if that is what the trace shows."""
        found, seen = self._sampler.formulas, self.tracer.recording(sizes)
        holds = found and seen.is_like(found.reference) and agrees(found.shapes, sizes, seen)
        return self.general if holds else self.concrete(sizes)

    def concrete(self, sizes: Sizes, whole: bool = False) -> Traced:
        recording = self.tracer.recording(sizes, whole)
        key = (not recording.blocks.repeats, *sorted(sizes.items()))
        if key not in self._graphs:
            self._graphs[key] = self._graph(recording, list(recording.shapes), sizes)
        return self._graphs[key]

    def whole(self, sizes: Sizes | None) -> Traced:
        """With every block: at these sizes, or with formulas."""
        return self._whole_general if sizes is None else self.concrete(sizes, whole=True)

    @cached_property
    def _outline(self) -> Outline:
        return self.tracer.outline()

    @property
    def dtype(self) -> str:
        return self._outline.dtype

    @property
    def text_parameters(self) -> int | None:
        return self._outline.text_parameters

    @property
    def is_exported(self) -> bool:
        return self._outline.is_exported

    def modules(self, patterns: Sequence[str], flag: str) -> list[str]:
        return self.tracer.modules(patterns, flag)

    @cached_property
    def _whole_general(self) -> Traced:
        """A block that was skipped has the formulas of the one that stands for it."""
        found = self._sampler.formulas
        assert found is not None, "only a graph with formulas asks for this"
        whole = self.tracer.recording(found.sizes, whole=True)
        return self._graph(whole, written_out(found.reference, found.shapes, whole), None)

    def _graph(self, recording: Recording, shapes: list[Shape], sizes: Sizes | None) -> Traced:
        subject = self.subject
        notes = [*subject.notes, *recording.notes, *self._notes(recording, sizes is None)]
        origin = TracedOrigin(
            subject.path,
            self.request.backend,
            subject.sizes,
            sizes,
            lambda at: self.at(at).program.graph,
            self._sampler.step,
        )
        whole = (lambda: self.whole(sizes).program.graph) if recording.blocks.repeats else None
        return as_graph(
            recording,
            shapes,
            subject.name,
            warnings=tuple(dict.fromkeys(notes)),
            origin=origin,
            dims=dict(subject.defaults),
            unfolded=whole,
        )

    def _notes(self, recording: Recording, has_formulas: bool) -> list[str]:
        notes: list[str] = []
        found = self._sampler.formulas if has_formulas else None
        if found and found.multiples:
            rules = " and ".join(
                f"{name} is a multiple of {n}" for name, n in found.multiples.items()
            )
            notes.append(
                Note(
                    "formula-range",
                    f"the formula holds where {rules}. At other sizes the operators differ.",
                )
            )
        if found and not found.holds_below:
            notes.append(
                Note(
                    "formula-range",
                    f"the formula is confirmed from {sizes_text(found.sizes)} up, not below.",
                )
            )
        return notes
