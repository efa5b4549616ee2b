"""Functions on sequences of several lengths, whose own kernels read storage that we lack."""

from typing import Any

import torch

from liverange.frontends.torch.values import for_real


def pack(padded: Any, lengths: Any, batch_first: bool) -> tuple[Any, Any]:
    """As many rows as the example's lengths give. Recurrent kernels need real sizes."""
    known = lengths.tolist()
    sizes = [sum(length > step for length in known) for step in range(max(known))]
    steps = padded.transpose(0, 1) if batch_first else padded
    data = steps.flatten(0, 1)[: sum(sizes)].clone()
    with for_real():
        return data, torch.tensor(sizes)


def pad(data: Any, sizes: Any, batch_first: bool, value: float, total: int) -> tuple[Any, Any]:
    with for_real():
        known = sizes.tolist()
    padded = data.new_full((max(total, len(known)) * known[0], *data.shape[1:]), value)
    padded[: len(data)] = data
    padded = padded.unflatten(0, (-1, known[0]))
    lengths = torch.tensor([sum(size > row for size in known) for row in range(known[0])])
    return padded.transpose(0, 1) if batch_first else padded, lengths


def ctc_loss(scores: Any, targets: Any, *lengths: Any, **options: Any) -> Any:
    return torch.nn.functional.ctc_loss(scores, targets, *map(torch.as_tensor, lengths), **options)
