"""A `Page` as HTML, with its styles, scripts and data inside it."""

import base64
import gzip
import hashlib
import json
from functools import cache
from importlib import resources

import jinja2
from markupsafe import Markup

from liverange.report.html.page import Bytes, Code, Json, Mark, Page
from liverange.report.text import printable
from liverange.support.units import format_size

_LARGEST_UNPACKED = 1_500_000
STYLES = ("page.css", "controls.css", "tables.css", "views.css", "lanes.css", "layouts.css")
# They run as one module, in this order, and each may use what those before it define.
VIEWS = (
    *("dom", "sizes", "run", "verdict", "model", "chart", "table", "answer", "sliders"),
    *("timeline", "treemap", "tensors", "orders", "stages", "serving", "arena"),
)


def render(page: Page, as_text: str) -> str:
    data = page.data | page.data_for(page.sections)
    script = "\n".join(asset(f"{name}.js") for name in (*VIEWS, "main")) if data else ""
    return (
        environment()
        .get_template("page.html")
        .render(
            page=page,
            as_text=Markup("\n").join(map(printable, as_text.split("\n"))),
            style=Markup("\n".join(map(asset, STYLES))),
            script=Markup(script),
            script_hash=script_hash(script),
            data=_packed(data),
        )
    )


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
    return printable(value) if type(value) is str else value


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
    made.globals.update(Bytes=Bytes, Mark=Mark)
    made.filters["size"] = format_size
    made.tests["bytes"] = lambda cell: isinstance(cell, Bytes)
    made.tests["mark"] = lambda cell: isinstance(cell, Mark)
    made.tests["code"] = lambda cell: isinstance(cell, Code)
    return made
