"""The ways to compile TFLite Micro that change the size of its arena."""

from dataclasses import dataclass
from typing import Literal

from liverange.runtimes.tflite_micro.structs import STRUCTS
from liverange.support.errors import unknown_name
from liverange.support.spellings import spelt

ALIGNMENT = 16
"""Of every buffer in the head, and of all that a kernel puts in the tail."""


@dataclass(frozen=True)
class Build:
    name: str
    description: str
    pointer: int = 4
    """The bytes of a pointer."""
    cmsis_nn: Literal["plain", "dsp", "mve"] | None = None
    """With CMSIS-NN's kernels: the instructions that they are compiled for."""
    records_allocations: bool = False

    def sizeof(self, struct: str) -> int:
        return STRUCTS[struct].on_64 if self.pointer == 8 else STRUCTS[struct].on_32

    def alignof(self, struct: str) -> int:
        return STRUCTS[struct].align or self.pointer


REFERENCE = Build("reference", "for portable kernels with 64-bit pointers", 8, None, True)
REFERENCE_32 = Build("reference-32", "for portable kernels with 32-bit pointers")
CMSIS_NN = (
    Build("cmsis-nn-plain", "for CMSIS-NN on Cortex-M0, M3 or M23", cmsis_nn="plain"),
    Build("cmsis-nn-dsp", "for CMSIS-NN on Cortex-M4, M7 or M33", cmsis_nn="dsp"),
    Build("cmsis-nn-mve", "for CMSIS-NN on Cortex-M55 or M85", cmsis_nn="mve"),
)
BUILDS = (REFERENCE, REFERENCE_32, *CMSIS_NN)
ANY = "any"
CHOICES: dict[str, tuple[Build, ...]] = {
    ANY: BUILDS,
    "cmsis-nn": CMSIS_NN,
    **{build.name: (build,) for build in BUILDS},
}
"""What `--kernels` takes. Where a name stands for several builds, the arena must hold each."""


def find_kernels(name: str) -> str:
    if (found := spelt(str(name), CHOICES)) is None:
        raise unknown_name("kernels", name, CHOICES, "kernels")
    return found


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return size + -size % alignment
