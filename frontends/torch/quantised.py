"""The weights of a traced config whose checkpoint is quantised.

The model is traced in floats, since quantised kernels cannot run on fake tensors. Its matrices
then count in the checkpoint's format. What those kernels hold is not known, so such a plan is a
lower bound.
"""

from typing import Any

import torch

from liverange.frontends.transformer.schemes import Scheme
from liverange.ir.dtypes import DType

_NEVER_QUANTISED = (torch.nn.Embedding, torch.nn.modules.conv._ConvNd)


def stored_dtypes(model: Any, scheme: Scheme) -> dict[str, DType]:
    """By the name of each parameter that the scheme quantises."""
    found, head = {}, model.get_output_embeddings()
    for name, module in model.named_modules():
        is_left_out = module is head or isinstance(module, _NEVER_QUANTISED)
        if is_left_out or (scheme.usual.experts_only and "experts" not in name):
            continue
        for key, weight in module.named_parameters(recurse=False):
            is_matrix = weight.dim() > 1 and not key.endswith("bias")
            if is_matrix and (kind := scheme.format_of([name, f"{name}.{key}"])):
                found[f"{name}.{key}"] = kind.of_matrix(weight.shape[-1])
                # Layers are folded only if their plain attributes are equal.
                setattr(module, f"{key}_stored_as", kind.name)
    return found
