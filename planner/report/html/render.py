"""A `Page` as HTML, with its styles, scripts and data inside it."""

import base64
import gzip
import hashlib
import json
from functools import cache
from importlib import resources

import jinja2
from markupsafe import Markup

from liverange.ir.units import format_size
from liverange.report.html.page import Bytes, Code, Json, Mark, Page
from liverange.report.text import printable

_LARGEST_UNPACKED = 1_500_000
_STYLES = ("page.css", "controls.css", "views.css", "lanes.css")
# They run as one module, in this order, and each may use what those before it define.
_SCRIPTS = (
    *("dom", "sizes", "run", "model", "chart", "table", "answer", "sliders", "timeline"),
    *("treemap", "tensors", "orders", "stages", "serving", "arena", "main"),
)


def render(page: Page, as_text: str) -> str:
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS) if page.data else ""
    template = _environment().get_template("page.html")
    return template.render(
        page=page,
        as_text=Markup("\n").join(map(printable, as_text.split("\n"))),
        style=Markup("\n".join(map(_asset, _STYLES))),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=_packed(page.data),
    )


def _packed(data: Json) -> str:
    """JSON in which no name can end a script, or for a large graph its gzip, a tenth as long.

    A browser unpacks gzip only after the page has loaded, too late for a thumbnail or a print.
    """
    text = json.dumps(data, separators=(",", ":"))
    if len(text) <= _LARGEST_UNPACKED:
        return Markup(text.replace("<", "\\u003c"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


@cache
def _asset(name: str) -> str:
    return resources.files("liverange.report").joinpath("assets", name).read_text("utf-8")


def _as_text(value: object) -> object:
    return printable(value) if type(value) is str else value


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(Bytes=Bytes, Mark=Mark)
    environment.filters["size"] = format_size
    environment.tests["bytes"] = lambda cell: isinstance(cell, Bytes)
    environment.tests["mark"] = lambda cell: isinstance(cell, Mark)
    environment.tests["code"] = lambda cell: isinstance(cell, Code)
    return environment
