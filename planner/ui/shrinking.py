""" "Make it fit" for an exported model: `shrink`, with the rewritten file to download."""

import os
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from secrets import token_urlsafe
from typing import Any

from markupsafe import escape

import liverange
from liverange.commands.shrink.shrink import ShrinkOptions
from liverange.report import forms, html
from liverange.report.document import Json
from liverange.results.base import Result
from liverange.support.options import flag
from liverange.ui.library import Library
from liverange.ui.settings import Settings


@dataclass
class Shrinker:
    """It keeps the latest file only, under a key that no other site can guess."""

    library: Library
    key: str = ""
    path: Path | None = None

    def shrink(self, settings: Settings, typed: Mapping[str, str], name: str, model: Any) -> Json:
        """`typed` has the search's own fields. It chooses the order, and has its own time limit."""
        others = settings.mode.options.keys() - ShrinkOptions.declared().keys()
        asked, own = settings.without("order", "time_limit", *others), Path(name)
        saved = f"{own.stem}-shrunk{'.tflite' if own.suffix.lower() == '.tflite' else '.onnx'}"
        path = self.library.new_folder() / saved
        keywords: dict[str, Any] = {**asked.keywords(), **typed}
        try:
            result = liverange.shrink(model, save=path, **keywords)
        except BaseException:  # Also if a newer request has ended this one.
            shutil.rmtree(path.parent)
            raise
        if self.path:
            shutil.rmtree(self.path.parent, ignore_errors=True)
        self.key, self.path = token_urlsafe(), path
        flags = [word for field, text in typed.items() for word in (flag(field), text)]
        flags += ["--save", saved]
        return {
            "html": _markup(result).replace(f"{escape(path.parent)}{os.sep}", ""),
            "file": {"name": saved, "key": self.key} if result.rewrites else None,
            "command": f"{asked.command_line(name, 'shrink')} {shlex.join(flags)}",
        }


def _markup(result: Result) -> str:
    document, charts, macros = forms.document_of(result), forms.charts_of(result, {}), html.macros()
    parts = (html.part(section, charts)[0] for section in html.page_sections(document))
    return "".join([macros.answer(document.answer), macros.facts([], document.notes), *parts])
