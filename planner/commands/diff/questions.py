"""The question that a plan answered, asked again of another model."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from liverange.commands.plan import KEPT_FOR_GRAPHS, PlanOptions, plan, with_options
from liverange.commands.serve.serve import ServeOptions, serve
from liverange.commands.train.train import TrainOptions, train
from liverange.frameworks.serving_setup import ServingSetup
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.loading import Model, load
from liverange.frontends.transformer.quantization import WEIGHT_FORMATS
from liverange.ir.graph import Graph
from liverange.results.diff import Side
from liverange.results.plan import Plan
from liverange.support.errors import UsageError
from liverange.support.options import Options

Keywords = dict[str, Any]
OPTIONS: dict[str, type[Options]] = {
    "analyze": PlanOptions,
    "train": TrainOptions,
    "serve": ServeOptions,
}
_OF_A_TRACE = {"backend", "trace", "freeze", "checkpoint"}


def command_of(side: Side) -> str:
    if hasattr(side, "trained_parameters"):
        return "train"
    return "serve" if hasattr(side, "settings") else "analyze"


def keywords_of(side: Side, given: Mapping[str, Any]) -> Keywords:
    """Those that ask the plan's question, with the given ones in their place."""
    command = command_of(side)
    # A file is not trusted with any other option: one may name code to run.
    kept = (*KEPT_FOR_GRAPHS, "inputs", "device")
    asked = {name: value for name, value in (side.options or {}).items() if name in kept}
    if command != "analyze":
        asked |= _settings(side, command)
    if "target" not in given:
        target = side.basis.target if isinstance(side, Plan) else side.target
        asked |= {"target": target, "order": side.order}
    if "budget" in given or "device" in given:
        asked.pop("device", None)
    elif "device" not in asked and side.budget_bytes is not None:
        asked["budget"] = side.budget_bytes
    changes = [asked.get("set", {}), given.get("set", {})]
    merged = {**asked, **given, "dims": {**_dims(side, command), **given["dims"]}}
    if all(changes) and all(isinstance(keys, Mapping) for keys in changes):
        merged["set"] = {**changes[0], **changes[1]}
    declared = OPTIONS[command].declared()
    return {name: value for name, value in merged.items() if name in declared or name in given}


def _dims(side: Side, command: str) -> Mapping[str, int | str]:
    """Serving has further dimensions, which follow from these unless one was given."""
    dims = side.dims
    if command != "serve":
        return dims
    is_own = dims.get("new_tokens") != dims.get("seq") and not settings_of(side).get("chunk")
    return {n: dims[n] for n in ("batch", "seq", *["new_tokens"] * is_own) if n in dims}


def settings_of(side: Side) -> Keywords:
    return dict(getattr(side, "settings", {}))


def _settings(side: Side, command: str) -> Keywords:
    """Those that differ from the defaults, since some may be given only beside others."""
    settings, setup = settings_of(side), TrainingSetup if command == "train" else ServingSetup
    if stray := sorted(settings.keys() - setup.declared().keys() - _OF_A_TRACE):
        raise UsageError(f"this version has no setting {stray[0]!r:.60}. Save the plan again.")
    if command == "train":
        settings["framework"] = settings.get("framework") or "textbook"  # As plans once had it.
        usual = setup.read(framework=settings["framework"]).values() | {"framework": None}
        if "backend" in settings:  # A traced module's usual precision is its own.
            del usual["precision"]
        return {name: value for name, value in settings.items() if value != usual.get(name)}
    # What a config decides is left to the other config. Only an old plan cannot tell which that is.
    for name in ("weights", "kv_dtype"):
        if side.options is not None or settings.get(name) == settings.get("precision"):
            settings.pop(name, None)
    if side.options is not None or not settings.get("utilization"):
        settings.pop("overhead", None)
    return settings


def ask(command: str, model: Model, keywords: Keywords, like: Side | None) -> Plan:
    """`like` is the plan that the keywords come from, if any."""
    if keywords.get("order") == "given" and like is not None:
        with suppress(UsageError):  # Its list of nodes suits only a model with the same nodes.
            nodes = [step.node for step in getattr(like, "steps", ())]
            return ask(command, model, keywords | {"order": nodes}, like)
        keywords = keywords | {"order": None}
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


def _analyzed(model: Model, keywords: Keywords, like: Side | None) -> Plan:
    """The two models need not have the same dimensions."""
    loading = {n: v for n, v in keywords.items() if n in inspect.signature(load).parameters}
    graph = load(model, **loading)
    dims = {**(_from_inputs(graph, like) if like is not None else {}), **keywords["dims"]}
    own = {name: size for name, size in dims.items() if name in graph.symbols}
    rest = {name: value for name, value in keywords.items() if name not in (*loading, "dims")}
    return with_options(plan(graph, own, **rest), keywords, KEPT_FOR_GRAPHS)


def _from_inputs(graph: Graph, like: Side) -> dict[str, int]:
    """A dimension that has another name now, or none, takes the size of the same input's axis."""
    shapes = {tensor.name: tensor.shape for tensor in like.tensors if tensor.role == "input"}
    found: dict[str, int] = {}
    for tensor in graph.inputs:
        axes, sizes = tensor.type.known_shape or (), shapes.get(tensor.name) or ()
        if len(axes) == len(sizes):
            found |= {str(axis): size for axis, size in zip(axes, sizes) if size is not None}
    return {name: size for name, size in found.items() if name not in graph.dims}
