"""What differs between vLLM's versions, and what it takes outside its tensors.

docs/serving.md has the sources.
"""

import re
from dataclasses import dataclass

from liverange.frontends.transformer.architecture import Architecture
from liverange.jobs.devices import Device
from liverange.jobs.runtime import Overhead
from liverange.support.errors import UsageError
from liverange.support.units import parse_size

BLOCK = 16
_OUTSIDE_PYTORCH, _WITH_NVLINK = parse_size("0.25 GiB"), parse_size("2.1 GiB")
_WITHOUT_NVLINK = ("rtx40", "rtx50")
_GRAPHS, _GRAPHS_A_LAYER, _GRAPHS_OF_EXPERTS = map(parse_size, ("0.4 GiB", "18 MiB", "0.7 GiB"))


@dataclass(frozen=True)
class Accounting:
    version: str
    is_current: bool

    def limits(self, device: Device | None) -> tuple[int, int]:
        """Its server's max_num_batched_tokens and max_num_seqs. No device is an H100."""
        size, name = (device.memory_bytes / 2**30, device.name) if device else (80, "")
        if size < 70 or name.startswith("a100") or (self.is_current and name.startswith("gb10")):
            return 2048, 256
        return 16384 if self.is_current and size >= 160 else 8192, 1024

    def steps_in_flight(self, stages: int) -> int:
        """A sliding layer keeps the tokens of so many steps, since they are scheduled ahead."""
        return stages + 1 if self.is_current else 1

    @property
    def states_kept(self) -> int:
        """Prefix caching, which is now on for hybrids too, keeps a second recurrent state."""
        return 2 if self.is_current else 1


CURRENT, RELEASED = Accounting("0.32", True), Accounting("0.19", False)


def accounting(version: object) -> Accounting:
    """That of the nearer version that is modelled. CUDA graphs left the pool's share in 0.21."""
    if version is None:
        return CURRENT
    found = re.fullmatch(r"v?(\d{1,3})\.(\d{1,3})(\.\w+)*", str(version).strip().lower())
    if found is None or (number := (int(found[1]), int(found[2]))) < (0, 19):
        raise UsageError(
            f"--vllm-version must be {RELEASED.version} or later, such as {CURRENT.version}, "
            f"not {version!r:.40}."
        )
    return CURRENT if number >= (0, 21) else RELEASED


def outside_pytorch(device: Device | None, ranks: int) -> Overhead:
    """What its profiling run finds beyond the CUDA context. Most of it is NCCL's."""
    has_buffers = ranks > 1 and not (device and device.name.startswith(_WITHOUT_NVLINK))
    return Overhead(_WITH_NVLINK if has_buffers else _OUTSIDE_PYTORCH, "memory outside PyTorch")


def cuda_graphs(model: Architecture, stages: int) -> int:
    """A line above nearly all of the sizes that it has logged."""
    layers = -(-len(model.layers) // stages)
    return _GRAPHS + layers * _GRAPHS_A_LAYER + bool(model.expert_count) * _GRAPHS_OF_EXPERTS
