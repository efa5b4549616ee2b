"""What PyTorch and its libraries are kept from doing while a model is traced."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

import torch

from liverange.frontends.torch import source_locations
from liverange.frontends.torch.data_dependent import cond
from liverange.support.errors import UsageError


@contextmanager
def plain_operators() -> Iterator[None]:
    """Nothing is compiled, and nothing takes a way that hides its tensors."""
    with ExitStack() as stack:
        # `nn.TransformerEncoderLayer` has one operator for all of its inference.
        stack.enter_context(patch.object(torch.backends.mha, "_is_fastpath_enabled", False))
        stack.enter_context(patch.object(torch, "cond", cond))
        stack.enter_context(patch.object(torch, "compile", _uncompiled))
        if "torch._dynamo" in sys.modules:  # Something may have been compiled before.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if flex := sys.modules.get("torch.nn.attention.flex_attention"):
            stack.enter_context(patch.object(flex, "_validate_device", _refuse_flex))
        if boxes := sys.modules.get("torchvision.ops.boxes"):
            # Its other way loops over the classes found, which at their bound never ends.
            one_call = boxes._batched_nms_coordinate_trick
            stack.enter_context(patch.object(boxes, "_batched_nms_vanilla", one_call))
        yield


def _uncompiled(function: Any = None, **_: Any) -> Any:
    return _uncompiled if function is None else function


def _refuse_flex(*_: Any) -> NoReturn:
    raise UsageError(
        f"flex_attention at {source_locations.here()} cannot be traced. For the plan, call "
        "scaled_dot_product_attention without a mask, which saves as much as the compiled kernel."
    )
