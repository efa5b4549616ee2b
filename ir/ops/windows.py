"""What convolutions and poolings share: a window that slides over the spatial axes."""

from collections.abc import Sequence
from typing import NamedTuple

from liverange.ir.ops.base import Conflict
from liverange.ir.ops.typed import Typed
from liverange.ir.symbolic.dims import Dim, Shape
from liverange.ir.tensors import TensorType


class Window(NamedTuple):
    """A window along one axis. `reach` is its extent with the gaps that dilation leaves."""

    reach: Dim
    stride: int
    before: Dim
    after: Dim


class Spatial(Typed):
    """An operator on a batch of images with any number of spatial axes."""

    @property
    def channels_last(self) -> bool:
        by_name = self.name.startswith("Nhwc") or self.domain.endswith(".nhwc")
        return bool(self.attrs.get("channels_last", by_name))

    @property
    def pads_to_same(self) -> bool:
        return self.attrs.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")

    def split(self, x: TensorType) -> tuple[Dim, Dim, Shape]:
        """The batch, the channels and the spatial sizes."""
        if x.rank < 2:
            raise Conflict(f"{x} lacks an axis for the batch or the channels")
        if self.channels_last:
            return x.shape[0], x.shape[-1], x.shape[1:-1]
        return x.shape[0], x.shape[1], x.shape[2:]

    def join(self, batch: Dim, channels: Dim, sizes: Sequence[Dim]) -> Shape:
        return (batch, *sizes, channels) if self.channels_last else (batch, channels, *sizes)

    def windows(self, kernel: Sequence[Dim], rank: int) -> list[Window]:
        strides = self.attrs.get("strides") or (1,) * rank
        dilations = self.attrs.get("dilations") or (1,) * rank
        explicit = self.attrs.get("auto_pad", "NOTSET") in ("NOTSET", "")
        pads = (explicit and self.attrs.get("pads")) or (0,) * (2 * rank)
        if {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank}:
            raise Conflict(f"its kernel, strides, dilations or pads do not fit {rank} spatial axes")
        if min((*strides, *dilations), default=1) < 1:
            raise Conflict("a stride or a dilation is less than 1")
        return [
            Window((size - 1) * dilations[axis] + 1, strides[axis], pads[axis], pads[rank + axis])
            for axis, size in enumerate(kernel)
        ]
