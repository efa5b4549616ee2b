"""Closed forms on plain numbers: a calculator, and what `liverange check` holds graphs to.

    from liverange import formulas

    formulas.layer_activations(batch=1, seq=2048, hidden=12288, heads=96, tp=8)

Nothing here is shared with the graphs. Sizes are bytes on one device, and a bad argument raises a
`ValueError`. The names in `__all__` are the public interface.
"""

from liverange.formulas.counts import lora_parameters, parameters
from liverange.formulas.model import Experts, Latent, Model
from liverange.formulas.pipeline import layers_in_flight
from liverange.formulas.textbook import (
    ModelState,
    kv_cache,
    layer_activations,
    model_state,
    other_activations,
    prefill_activations,
    serving_weights,
)

__all__ = [
    "Experts",
    "Latent",
    "Model",
    "ModelState",
    "kv_cache",
    "layer_activations",
    "layers_in_flight",
    "lora_parameters",
    "model_state",
    "other_activations",
    "parameters",
    "prefill_activations",
    "serving_weights",
]
