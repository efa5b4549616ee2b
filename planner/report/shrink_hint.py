"""The `shrink` command to try, for a model's file that does not fit."""

import os
import shlex

from liverange.frameworks.launch.snippet import Snippet
from liverange.ir.graph import Graph
from liverange.jobs.runtime import runtime_of
from liverange.report.document import Section
from liverange.results.plan import Plan
from liverange.support.options import flag

_REPEATED = ("align", "allocator", "overhead", "backend", "kernels", "sizes", "concurrency")


def shrink_section(plan: Plan) -> Section:
    runs_files = runtime_of(plan.target_rules).has_own_arena and plan.verdict.reason != "refused"
    path = plan.graph.origin.path if runs_files and plan.graph.origin else None
    is_one_size = not (plan.max or plan.sweep or plan.unbound_dims)
    if path is None or plan.fits is not False or not is_one_size:
        return Section("Making it fit", [])
    options, name = plan.options, str(path).removeprefix(os.path.join(os.getcwd(), ""))
    if plan.call and isinstance(plan.call.given["model"], Graph):  # Its file may have been a copy.
        name = plan.name
    words = ["liverange", "shrink", name]
    for each, shape in options.get("inputs", {}).items():
        words += ["--input", f"{each}={'x'.join(map(str, shape)) or '[]'}"]
    for each, size in plan.dims.items():
        words += ["--dim", f"{each}={size}"]
    for each in filter(options.__contains__, (*_REPEATED, "device")):
        words += [flag(each), str(options[each])]
    if not (
        plan.budget and plan.budget.device and plan.budget.size == plan.budget.device.memory_bytes
    ):
        words += ["--budget", _exact(plan.budget_bytes or 0)]
    words += ["--save", f"{path.stem}.small{path.suffix}"]
    snippet = Snippet("It may fit when it runs in pieces", shlex.join(words))
    return Section("Making it fit", [snippet], place="closing", is_for_planned_dims=True)


def _exact(size: int) -> str:
    for unit, step in (("GiB", 2**30), ("MiB", 2**20), ("GB", 10**9), ("MB", 10**6), ("KiB", 1024)):
        if size % step == 0:
            return f"{size // step}{unit}"
    return str(size)
