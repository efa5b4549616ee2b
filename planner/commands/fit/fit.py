"""`fit`: the layouts with which a job fits its devices, the best first."""

from typing import Any

from liverange.commands.fit.options import NOT_FOR_A_SEARCH, FitOptions
from liverange.commands.fit.serving import fit_serving
from liverange.commands.fit.training import fit_training
from liverange.commands.serve.serve import ServeOptions
from liverange.commands.train.train import TrainOptions
from liverange.frontends.transformer.config import Config
from liverange.results.layouts import Layouts
from liverange.support.errors import UsageError
from liverange.support.options import flag
from liverange.support.protection import keeping_inputs


@keeping_inputs
def fit(
    model: Config,
    *,
    devices: int | None = None,
    global_batch: int | None = None,
    serve: bool = False,
    node_size: int | None = None,
    host_budget: int | str | None = None,
    time_limit: float | None = None,
    **options: Any,
) -> Layouts:
    """Search for layouts of training, or with `serve` of serving, on up to `devices` devices.

    The other keywords are those of `train` or `serve`. One that is given is fixed, and the others
    are searched. Each layout's `options`, added to them, give its plan.
    """
    own = FitOptions.read(
        devices=devices,
        global_batch=global_batch,
        serve=serve,
        node_size=node_size,
        host_budget=host_budget,
        time_limit=time_limit,
    )
    given = {name: value for name, value in options.items() if value is not None}
    for name in (name for name in NOT_FOR_A_SEARCH if name in given):
        raise UsageError(f"fit does not take {flag(name)}. It is an option of train.")
    training, serving = TrainOptions.declared().keys(), ServeOptions.declared().keys()
    for name in sorted(given.keys() & (training - serving if own.serve else serving - training)):
        what = "training. Leave out --serve" if own.serve else "serving. Add --serve"
        raise UsageError(f"{flag(name)} is for {what}, or leave out {flag(name)}.")
    return (fit_serving if own.serve else fit_training)(model, own, given)
