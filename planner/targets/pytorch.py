"""Eager PyTorch."""

from liverange.ir.ops.base import View
from liverange.targets.target import Target

PYTORCH = Target(
    "pytorch",
    "eager PyTorch, with its views and what autograd and variables keep",
    "the CUDA context and the allocator's slack",
    views=frozenset(View),
    overwrites=True,
    holds_inputs=True,
    holds_variables=True,
)
