"""The question that a plan answered, asked again of another model."""

import inspect
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from liverange.commands.diff.migration import (
    Keywords,
    keywords_from_settings,
    settings_of,
    with_earlier_defaults,
)
from liverange.commands.dry_run import DryRunOptions, run_again
from liverange.commands.options.files import FILES
from liverange.commands.other_models import Models
from liverange.commands.plan import PlanOptions, plan, with_options
from liverange.commands.serve.serve import ServeOptions, serve
from liverange.commands.train.train import TrainOptions, train
from liverange.frontends.loading import Model, frontend_of, load
from liverange.frontends.torch.loading import is_pytorch
from liverange.frontends.transformer.quantization import WEIGHT_FORMATS
from liverange.ir.graph import Graph
from liverange.results.diff import Side
from liverange.results.plan import Plan
from liverange.support.errors import UsageError
from liverange.support.options import Options
from liverange.support.protection import keeping_inputs

OPTIONS: dict[str, type[Options]] = {
    "analyze": PlanOptions,
    "train": TrainOptions,
    "serve": ServeOptions,
    "dry-run": DryRunOptions,
}
NOT_TAKEN = ("max", "sweep")


def command_of(side: Side) -> str:
    if hasattr(side, "peak_by_line"):
        return "dry-run"
    if hasattr(side, "trained_parameters"):
        return "train"
    return "serve" if hasattr(side, "settings") else "analyze"


def given_to(side: Side) -> Keywords | None:
    """The options that its command was given. Earlier versions did not record them."""
    given = (side.options or {}).get("given")
    return None if given is None else dict(given)


def unreadable_files(side: Side, given: Mapping[str, Any]) -> list[str]:
    """The options that named a config file which is not here, unless they name another now."""
    saved = given_to(side) or {}
    return [n for n in FILES if n in saved and n not in given and not os.path.isfile(saved[n])]


def keywords_of(side: Side, given: Keywords) -> Keywords:
    """The plan's command as it was given, with these options in the place of its own."""
    command = command_of(side)
    asked = _asked(side, command, given)
    if inputs := (side.options or {}).get("inputs"):
        asked["inputs"] = inputs
    if "target" in given:  # Another runtime has another order.
        asked.pop("order", None)
    elif isinstance(side, Plan) and "target" in asked:
        asked["target"] = side.basis.target
    if "budget" in given or "device" in given:
        asked = {name: value for name, value in asked.items() if name not in ("budget", "device")}
    merged = {**asked, **given}
    for name in ("dims", "set"):
        if isinstance(asked.get(name), Mapping) and isinstance(given.get(name), Mapping):
            merged[name] = {**asked[name], **given[name]}
    declared = OPTIONS[command].declared()
    return {name: value for name, value in merged.items() if name in declared or name in given}


def _asked(side: Side, command: str, given: Keywords) -> Keywords:
    saved = given_to(side)
    if saved is None:
        asked = keywords_from_settings(side, command, given)
        return with_earlier_defaults(side, command, asked, given)
    for name, value in saved.items():
        # A saved plan is data, so it must not name code to run.
        is_known = name in OPTIONS[command].declared() or name == "dims"
        if not is_known or name in NOT_TAKEN or is_pytorch(value):
            raise UsageError(f"this version has no setting {name!r:.60}. Save the plan again.")
    if absent := unreadable_files(side, given):
        kept = {name: value for name, value in saved.items() if name not in absent}
        followed = keywords_from_settings(side, command, kept | given)
        return followed | kept | {"dims": followed["dims"] | kept["dims"]}
    return saved


def ask(command: str, model: Model, keywords: Keywords, like: Side | None) -> Plan:
    """`like` is the plan that the keywords come from, if any."""
    if keywords.get("order") == "given" and like is not None:
        with suppress(UsageError):  # Its list of nodes suits only a model with the same nodes.
            nodes = [step.node for step in getattr(like, "steps", ())]
            return ask(command, model, keywords | {"order": nodes}, like)
        keywords = keywords | {"order": None}
    if command == "dry-run":
        return run_again(model, getattr(like, "script", [])[1:], keywords)
    if command == "analyze":
        return _analyzed(model, keywords, like)
    return train(model, **keywords) if command == "train" else _served(model, keywords, like)


def _served(model: Model, keywords: Keywords, like: Side | None) -> Plan:
    """An old plan's format of the weights may have been given, or have been the config's own."""
    old = settings_of(like).get("weights") if like is not None and like.options is None else None
    if old and old == keywords.get("weights"):
        own = serve(model, **{n: value for n, value in keywords.items() if n != "weights"})
        if own.settings["weights"] == old or old not in WEIGHT_FORMATS:
            return own
    return serve(model, **keywords)


@keeping_inputs
def _analyzed(model: Model, keywords: Keywords, like: Side | None) -> Plan:
    """The two models need not have the same dimensions."""
    loading = {n: v for n, v in keywords.items() if n in inspect.signature(load).parameters}
    if "backend" not in frontend_of(model).options:  # Then it chooses the runtime's kernels.
        loading.pop("backend", None)
    graph = load(model, **loading)
    dims = {**(_from_inputs(graph, like) if like is not None else {}), **keywords["dims"]}
    graphs = [graph, *map(load, Models().read("--beside", keywords.get("beside") or ()))]
    own = {name: size for name, size in dims.items() if any(name in g.symbols for g in graphs)}
    rest = {name: value for name, value in keywords.items() if name not in (*loading, "dims")}
    return with_options(plan(graph, own, **rest), {**keywords, "dims": own, "given": keywords})


def _from_inputs(graph: Graph, like: Side) -> dict[str, int]:
    """A dimension that has another name now, or none, takes the size of the same input's axis."""
    shapes = {tensor.name: tensor.shape for tensor in like.tensors if tensor.role == "input"}
    found: dict[str, int] = {}
    for tensor in graph.inputs:
        axes, sizes = tensor.type.known_shape or (), shapes.get(tensor.name) or ()
        if len(axes) == len(sizes):
            found |= {str(axis): size for axis, size in zip(axes, sizes) if size is not None}
    return {name: size for name, size in found.items() if name not in graph.dims}
