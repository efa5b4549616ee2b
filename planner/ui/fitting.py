""" "Make it fit": the search of `fit`, asked from the form's settings and answered in them.

Unlike the command, it searches the options of a layout even if the form has them filled, since an
earlier search may have filled them.
"""

import math
import shlex
from collections.abc import Mapping
from typing import Any

import liverange
from liverange.commands.fit.options import NOT_FOR_A_SEARCH, FitOptions
from liverange.report import layouts as words
from liverange.report.document import Json
from liverange.report.html import macros
from liverange.report.words import printable
from liverange.results.layouts import Layout, Layouts
from liverange.support.options import flag
from liverange.support.units import format_size
from liverange.ui.form import SEARCH_FIELDS, value_text
from liverange.ui.settings import Settings, mistakes_at

_SEARCHED = {
    "train": "tp cp pp dp ep expert_tp sequence_parallel zero batch microbatches interleave "
    "recompute loss loss_chunks offload optimizer_impl",
    "serve": "tp pp ep chunk max_seqs",
}


def search(settings: Settings, typed: Mapping[str, str], name: str, model: Any) -> Json:
    """`typed` has the search's own fields. An empty one stands for what the settings take now."""
    own = _taken_now(settings, model) | dict(typed)
    for field, text in own.items():
        with mistakes_at(field):
            FitOptions.read(**{field: text})
    fixed = settings.without(*_SEARCHED[settings.command].split(), *NOT_FOR_A_SEARCH, "time_limit")
    serves = settings.command == "serve"
    keywords: dict[str, Any] = own | fixed.keywords()
    found = liverange.fit(model, serve=serves, **keywords)
    flags = ["--serve"] * serves + [word for n, text in own.items() for word in (flag(n), text)]
    return _found_json(found, fixed) | {
        "in_force": own,
        "command": f"{fixed.command_line(name, 'fit')} {shlex.join(flags)}",
    }


def split(settings: Settings) -> tuple[Settings, dict[str, str]]:
    """A request has the search's own fields among the settings."""
    names = SEARCH_FIELDS.get(settings.command, {})
    return settings.without(*names), {n: t for n, t in settings.texts.items() if n in names}


def _taken_now(settings: Settings, model: Any) -> dict[str, str]:
    plan = getattr(liverange, settings.command)(
        model, **settings.without("max", "sweep").keywords()
    )
    now = plan.settings
    if settings.command == "serve":
        return {"devices": str(max(now["tp"], now["ep"]) * now["pp"])}
    return {
        "devices": str(math.prod(now[name] for name in ("tp", "cp", "pp", "dp"))),
        "global_batch": str(plan.dims["batch"] * now["microbatches"] * now["dp"]),
    }


def _found_json(found: Layouts, fixed: Settings) -> Json:
    """Only the first of the first list is applied unasked. The others change the question."""
    lists = {
        "Layouts, the best first": found.layouts,
        "With a change to the numerics": found.numerics,
        "On more devices": [found.fewest] if found.fewest else [],
    }
    nearest = [words.nearest_text(found.nearest)] if found.nearest else []
    return {
        "fits": found.fits,
        "verdict": words.verdict_text(found),
        "best": _settings(found.layouts[0], fixed) if found.layouts else None,
        "lists": [
            (t, [_layout_json(x, found, fixed) for x in xs]) for t, xs in lists.items() if xs
        ],
        "notes": list(map(printable, [*nearest, *found.warnings])),
    }


def _settings(layout: Layout, fixed: Settings) -> dict[str, str]:
    return dict(fixed.texts) | {name: value_text(value) for name, value in layout.options.items()}


def _layout_json(layout: Layout, found: Layouts, fixed: Settings) -> Json:
    snippets = found.launch_for(layout) if found.launch_for else ()
    return {
        "flags": words.flags(layout.options),
        "settings": _settings(layout, fixed),
        "devices": layout.devices,
        "required": str(layout.required_bytes),
        "launch": "".join(map(macros().snippet, snippets)),
        "host": str(layout.host_bytes),
        "spare": format_size(layout.spare_bytes),
    }
