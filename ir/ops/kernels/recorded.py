"""The steps of a run that is known only by what it asked of its allocator."""

from liverange.ir.ops.base import KERNELS, register
from liverange.ir.ops.kernels.fused import Kernel


@register(domain=KERNELS)
class Allocate(Kernel):
    """Its outputs are blocks of bytes."""


@register(domain=KERNELS)
class EmptyCache(Kernel):
    """`torch.cuda.empty_cache()`"""
