"""A `Document` as one page, with its styles, scripts and data inside it."""

import base64
import gzip
import hashlib
import json
import re
from functools import cache
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from liverange.report.charts.base import Charts
from liverange.report.document import Bytes, Document, Json, Section, View
from liverange.report.words import budget_text, dims_text, printable
from liverange.support.units import format_size

_LARGEST_UNPACKED = 1_500_000
STYLES = ("page.css", "controls.css", "tables.css", "views.css", "lanes.css", "layouts.css")
# They run as one module, in this order, and each may use what those before it define.
VIEWS = (
    *("dom", "page", "sizes", "run", "verdict", "model", "chart", "table", "answer", "sliders"),
    *("timeline", "treemap", "tensors", "orders", "stages", "serving", "arena"),
)


_VIEW_ORDER = ("timeline", "treemap")
"""A page shows these views in this order, wherever the text has what stands for them."""


def render(document: Document, charts: Charts, as_text: str) -> str:
    parts = [part(section, charts) for section in page_sections(document)]
    data = charts.tensors() | charts.answers() | {k: v for _, own in parts for k, v in own.items()}
    data |= charts.expressions()
    script = "\n".join(asset(f"{name}.js") for name in ((*VIEWS, "main") if data else VIEWS[:2]))
    return (
        environment()
        .get_template("page.html")
        .render(
            document=document,
            parts=[markup for markup, _ in parts],
            is_plan="runs" in data,
            chosen=dims_text(charts.chosen),
            as_text=Markup("\n").join(map(printable, as_text.split("\n"))),
            style=Markup("\n".join(map(asset, STYLES))),
            script=Markup(script),
            script_hash=script_hash(script),
            data=data and _packed(data),
        )
    )


def page_sections(document: Document) -> list[Section]:
    """Advice comes first, where the text has it last so that it stays on the screen."""
    sections = sorted(document.sections, key=lambda section: section.place != "closing")
    places = [i for i, section in enumerate(sections) if view_of(section) in _VIEW_ORDER]
    ordered = sorted((sections[i] for i in places), key=lambda s: _VIEW_ORDER.index(view_of(s)))
    for place, section in zip(places, ordered):
        sections[place] = section
    return sections


def view_of(section: Section) -> str:
    """The name of its view, if it is known without any work."""
    blocks = () if callable(section.content) else section.content
    return next((block.name for block in blocks if isinstance(block, View)), "")


def part(section: Section, charts: Charts) -> tuple[Markup, Json]:
    """A section's markup, and the data that its views read."""
    if not (blocks := section.blocks()):
        return Markup(), {}
    views = (charts.view(block.name) for block in blocks if isinstance(block, View))
    planned = charts.planned_dims if section.is_for_planned_dims else ""
    return macros().part(section.title, blocks, planned), {
        k: v for d in views for k, v in d.items()
    }


def macros() -> Any:
    return environment().get_template("parts.html").module


def script_hash(script: str) -> str:
    """By which a content security policy allows it."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _packed(data: Json) -> str:
    """JSON in which no name can end a script, or for a large graph its gzip, a tenth as long.

    A browser unpacks gzip only after the page has loaded, too late for a thumbnail or a print.
    """
    text = json.dumps(data, separators=(",", ":"))
    if len(text) <= _LARGEST_UNPACKED:
        return Markup(text.replace("<", "\\u003c"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


@cache
def asset(name: str) -> str:
    return resources.files("liverange.report").joinpath("assets", name).read_text("utf-8")


def _as_text(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def environment() -> jinja2.Environment:
    made = jinja2.Environment(
        loader=jinja2.FunctionLoader(asset),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.globals.update(Bytes=Bytes)
    made.filters.update(
        size=format_size,
        budget=budget_text,
        kind=lambda value: type(value).__name__,
        sentence_case=lambda text: text[:1].upper() + text[1:],
        around_words=re.compile(r"((?<!\S)--[a-z][a-z-]*|\(?\d[\d,.]* [KMGTPE]iB[).,:]*)").split,
        each_flag=re.compile(" (?=--)").split,
    )
    return made
