"""`dry_run`: whether a user's unchanged script fits, from a run of it on a mock GPU."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from liverange.analysis.analyzer import Analyzer
from liverange.commands.options.shared import LimitOptions
from liverange.frontends.dry_run.graphs import as_graph
from liverange.frontends.dry_run.launch import Card, Script, record
from liverange.frontends.dry_run.recording import Recording
from liverange.frontends.dry_run.redaction import redacted_arguments
from liverange.jobs.devices import Budget
from liverange.jobs.footprint import Footprint
from liverange.jobs.job import Job, Run
from liverange.results.dry_run import DryRunPlan
from liverange.results.plan import Basis
from liverange.runtimes.pytorch.process import Caching, Expandable
from liverange.runtimes.registry import find_target, target_of
from liverange.support.errors import UsageError
from liverange.support.files import PathLike
from liverange.support.notes import Note
from liverange.support.option_kinds import Choice, Count, Seconds
from liverange.support.options import option, taking
from liverange.support.protection import note_input


@dataclass(frozen=True, kw_only=True)
class DryRunOptions(LimitOptions):
    topic = "The run"

    script: PathLike = field(kw_only=False)
    args: Sequence[str] = field(default=(), kw_only=False)
    module: bool = False
    devices: int | None = option(
        None, Count(most=2**16), "Run rank 0 of this many, as under torchrun: DDP, FSDP, DeepSpeed."
    )
    steps: int = option(20, Count(), "Stop after this many optimizer steps.")
    time_limit: float = option(
        300.0,
        Seconds("above 0 seconds and within a day", lambda x: 0 < x <= 86400, metavar="SECONDS"),
        "Stop the script after this long.",
    )
    allocator: str | None = option(
        None,
        Choice((Caching.name, Expandable.name, "none")),
        "The allocator to replay. Default: the one that PYTORCH_CUDA_ALLOC_CONF sets.",
    )


@taking(DryRunOptions)
def dry_run(options: DryRunOptions) -> DryRunPlan:
    """How much GPU memory a PyTorch script needs. It runs with no GPU, and changes no file.

    `args` are the script's own arguments. With `module=True`, `script` names a module, as after
    `python -m`. What the script prints goes to `sys.stderr`.
    """
    script = _script(options)
    options.limit(find_target("pytorch"))  # A mistake in the options shows before the run.
    card = _card(options.found_budget)
    recording = record(script, card, options.devices, options.steps, options.time_limit)
    for path in recording.modules:
        note_input(path)
    return plan_of(recording, script, options)


def run_again(script: Any, args: Sequence[str], keywords: Mapping[str, Any]) -> DryRunPlan:
    """For `diff`: a script or a module, with the arguments and the options of a saved dry run."""
    if keywords.get("dims"):
        raise UsageError("a script's sizes come from its own arguments. Leave them out.", "dims")
    given = {name: value for name, value in keywords.items() if name != "dims"}
    return dry_run(script, args, module=not str(script).endswith(".py"), **given)


def plan_of(recording: Recording, script: Script, options: DryRunOptions) -> DryRunPlan:
    recorded = as_graph(recording, script.name)
    graph, target = recorded.graph, target_of(recorded.graph, None, device=options.card)
    usage = Analyzer(graph, target, "file").usage({})
    is_expandable = "expandable_segments:true" in recording.allocator_settings.lower()
    allocator = options.allocator or (Expandable if is_expandable else Caching).name
    ranks = max(options.devices or 1, 2) if recording.is_distributed else 1
    limit = replace(options, allocator=allocator).limit(target, ranks)
    footprint = Footprint([Job((Run(usage),))], limit)
    given = {name: value for name, value in options.given.items() if name in options.declared()}
    notes = []
    if (options.devices or 1) > 1 and not recording.is_distributed:
        text = "The script starts no process group, so nothing is shared among the devices."
        notes.append(Note("not-distributed", text, "devices"))
    peak = graph.nodes[usage.peak_step or 0]
    return DryRunPlan(
        Basis(
            graph=graph,
            usage=usage,
            footprint=footprint,
            options={"given": {**given, "dims": {}}},
            notes=notes,
        ),
        "file",
        script=[script.name, *redacted_arguments(script.arguments)],
        ended_by=str(recording.ending),
        optimizer_steps=recording.optimizer_steps,
        peak_phase=peak.phase,
        peak_line=peak.scope,
        peak_optimizer_step=recorded.steps[usage.peak_step or 0] + 1,
        expandable_required_bytes=footprint.under(replace(limit, allocator=Expandable())).required,
        sites=recorded.sites,
    )


def _script(options: DryRunOptions) -> Script:
    if not isinstance(options.script, str | os.PathLike):
        raise UsageError(
            f"a {type(options.script).__name__} is no script. Give its path.", "script"
        )
    if isinstance(options.args, str) or not isinstance(options.args, Sequence):
        raise UsageError('the script\'s arguments are a list, as in ["--lr", "1e-4"].', "args")
    if not options.module:
        note_input(options.script)
    return Script(os.fspath(options.script), [str(word) for word in options.args], options.module)


def _card(budget: Budget | None) -> Card:
    if budget is None:
        return Card()
    if budget.device is None:
        return Card(memory_bytes=budget.size)
    if budget.device.capability is None:
        raise UsageError(
            f"dry-run mocks NVIDIA's GPUs only, and {budget.device.name} has other kernels. "
            "To plan for an NVIDIA card of that size, use --budget.",
            "device",
        )
    return Card(budget.device.cuda_name, budget.size, round(10 * budget.device.capability))
