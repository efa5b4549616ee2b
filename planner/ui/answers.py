"""What the calculator is told, as a series of messages. The public functions plan all of it.

{"fields": ...}     those that only the model decides: its numbers, or its dimensions
{"tensors": ...}    the peak, the timeline and the treemap
{"answer": ...}     the verdict, which waits for the allocator's replay
{"part": ...}       a slow section, one message each
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import liverange
from liverange.analysis.analyzer import Analyzer
from liverange.analysis.start_values import start_values
from liverange.ir.graph import Graph
from liverange.report import forms, html
from liverange.report.charts.base import Charts
from liverange.report.document import Document, Json, Section
from liverange.report.words import printable
from liverange.results.plan import USUAL_SEQ, Plan
from liverange.results.serving import FrontierPoint, ServingPlan
from liverange.runtimes.registry import PLAIN
from liverange.support.errors import LiverangeError
from liverange.support.units import format_size
from liverange.ui import fitting
from liverange.ui.form import dimension_fields, value_text
from liverange.ui.library import Library, context_limit, number_fields
from liverange.ui.settings import Settings
from liverange.ui.shrinking import Shrinker
from liverange.ui.worker import Asker

_PAUSE_SECONDS = 0.15
"""Before slow work, since more changes often follow."""


@dataclass(frozen=True)
class Question:
    settings: Settings
    """With a value for every dimension."""
    name: str
    model: Any

    def plan(self) -> Plan:
        function = {"train": "train", "serve": "serve", "analyze": "plan"}[self.settings.command]
        plan: Plan = getattr(liverange, function)(self.model, **self.settings.keywords())
        return plan


@contextmanager
def _blaming(settings: Settings) -> Iterator[None]:
    try:
        yield
    except LiverangeError as error:
        raise settings.blamed(error) from None


@dataclass
class Calculator:
    library: Library
    _frontiers: dict[str, Callable[[], list[FrontierPoint]]] = field(default_factory=dict)

    @cached_property
    def shrinker(self) -> Shrinker:
        return Shrinker(self.library)

    def answer(self, settings: Settings, asker: Asker) -> None:
        with _blaming(settings):
            fields = self._fields(settings)
        asker.send(fields=fields)
        question = self._question(settings)
        with _blaming(question.settings):
            plan = self._plan(question)
            charts = forms.charts_of(plan, {}, is_live=True)
            asker.send(tensors=charts.tensors() | charts.expressions())
            document = forms.document_of(plan)
            sections = _shown_sections(document)
            answer = _answer_json(question, document, charts, sections)
            asker.send(answer=answer | {"in_force": _in_force(question, plan, fields)})
            slow = [(index, s) for index, s in enumerate(sections) if callable(s.content)]
            asker.wait(_PAUSE_SECONDS if slow else 0)
            for index, section in slow:
                markup, data = html.part(section, charts)
                asker.send(
                    part={"index": index, "html": markup, "data": data | charts.expressions()}
                )

    def page(self, settings: Settings, asker: Asker) -> None:
        """The page that `--html` writes."""
        question = self._question(settings)
        with _blaming(question.settings):
            asker.send(page=forms.shown(self._plan(question), "html"))

    def fit(self, asked: Settings, asker: Asker) -> None:
        settings, typed = fitting.split(asked)
        question = self._question(settings)
        with _blaming(asked):
            subject = question.settings, typed, question.name, question.model
            if settings.command == "analyze":
                asker.send(shrunk=self.shrinker.shrink(*subject))
            else:
                asker.send(layouts=fitting.search(*subject))

    def _fields(self, settings: Settings) -> list[Json]:
        if settings.command != "analyze":
            return number_fields(self.library.config(settings))
        return dimension_fields(list(self.library.graph(settings)[1].dimensions))

    def _question(self, settings: Settings) -> Question:
        with _blaming(settings):
            if settings.command == "analyze":
                name, graph = self.library.graph(settings)
                return Question(settings.filled(_usual_dims(graph, settings)), name, graph)
            source, keywords = self.library.config(settings), settings.keywords()
            context = context_limit(source, keywords.get("set", {}))
            usual = {"batch": 1, "seq": min(USUAL_SEQ, context)}
            missing = {n: size for n, size in usual.items() if n not in keywords.get("dims", ())}
            return Question(settings.filled(missing), source.name, source)

    def _plan(self, question: Question) -> Plan:
        """A frontier takes seconds, and is the same at any batch and seq, so the last is kept."""
        plan = question.plan()
        if not isinstance(plan, ServingPlan):
            return plan
        key = str(sorted(question.settings.without("batch", "seq").texts.items()))
        self._frontiers = {key: self._frontiers.get(key) or cache(plan.basis.frontier)}
        return replace(plan, basis=replace(plan.basis, frontier=self._frontiers[key]))


def _usual_dims(graph: Graph, settings: Settings) -> dict[str, int]:
    keywords = settings.keywords()
    shaped = liverange.load(graph, inputs=keywords.get("inputs"))
    binding = Analyzer(shaped, PLAIN).binding(keywords.get("dims", {}))
    return {f"dims.{name}": value for name, value in start_values(binding).items()}


def _shown_sections(document: Document) -> list[Section]:
    """Advice has a button here. A table of a transformer's tensors would need its whole graph."""
    left_out = "" if document.command == "analyze" else "tensors"
    sections = (s for s in html.page_sections(document) if s.content and s.place != "closing")
    return [section for section in sections if not left_out or html.view_of(section) != left_out]


def _answer_json(
    question: Question, document: Document, charts: Charts, sections: list[Section]
) -> Json:
    is_changed = any(name.partition(".")[0] == "set" for name in question.settings.texts)
    parts = [
        {
            "title": section.title,
            "view": html.view_of(section),
            "html": None if callable(section.content) else html.part(section, charts)[0],
        }
        for section in sections
    ]
    return {
        "title": printable(document.title) + (", changed" if is_changed else ""),
        "subtitle": document.subtitle,
        "data": charts.answers() | charts.expressions(),
        "parts": parts,
        "assumptions": html.macros().facts(document.facts),
        "command": question.settings.command_line(question.name),
    }


def _in_force(question: Question, plan: Plan, fields: list[Json]) -> dict[str, str]:
    """Each field's value in one spelling, also if it is empty. A framework sets other options."""
    values = {field["name"]: field.get("default") for field in fields}
    values |= question.settings.without("config").texts
    values |= {**getattr(plan, "settings", {}), "overhead": format_size(plan.overhead_bytes)}
    values |= {"target": plan.target, "order": plan.order, "allocator": plan.allocator}
    prefix = "dims." if question.settings.command == "analyze" else ""
    values |= {f"{prefix}{name}": size for name, size in plan.dims.items()}
    values |= {f"set.{key}": value for key, value in plan.options.get("set", {}).items()}
    if "budget" in question.settings.texts:
        values["budget"] = format_size(plan.budget_bytes)
    return {name: value_text(value) for name, value in values.items()}
