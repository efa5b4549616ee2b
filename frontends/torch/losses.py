"""Where the backward pass of a module's result starts."""

from collections.abc import Mapping
from typing import Any

from liverange.frontends.torch.fake_tensor import tensors_in
from liverange.support.errors import UsageError
from liverange.support.notes import Note


class NoLoss(UsageError):
    """On this way through the model, there is nothing to train."""


def loss_of(result: Any) -> tuple[Any, str | None]:
    """The loss, and a note if the module gave none."""
    named = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    outputs = [t for t in tensors_in(result if named is None else named) if t.requires_grad]
    if not outputs:
        raise NoLoss(
            "nothing that the model returns depends on a trained parameter, so there is no "
            "backward pass. Return the loss, and leave some parameters unfrozen."
        )
    first, *others = outputs
    scalars = [tensor for tensor in others if tensor.numel() == 1]
    loss = sum(scalars, first if first.numel() == 1 else first.sum())
    if first.numel() == 1:
        return loss, None
    return loss, (
        Note(
            "no-loss",
            "the model returns no loss, so the sum of its first output stands for one. A real loss "
            "takes more: a cross-entropy, about three more copies of the logits.",
        )
    )
