"""`fit`: the layouts with which a job fits its devices, the best first."""

from typing import Any

from liverange.commands.fit.options import FitOptions
from liverange.commands.fit.serving import fit_serving
from liverange.commands.fit.training import fit_training
from liverange.frontends.transformer.config import Config
from liverange.results.layouts import Layouts
from liverange.support.protection import keeping_inputs


@keeping_inputs
def fit(model: Config, **options: Any) -> Layouts:
    """Search for layouts of training, or with `serve` of serving, on up to `devices` devices.

    The keywords are the search's own, and those of `train` or `serve`. One of the latter that is
    given is fixed, and the others are searched. Each layout's `options`, added to them, give its
    plan.
    """
    own, job = FitOptions.apart(options)
    return (fit_serving if own.serve else fit_training)(model, own, job)
