"""What differs between vLLM's versions, and what it takes outside its tensors.

docs/serving.md gives each constant's logs.
"""

import re
from dataclasses import dataclass

from liverange.frameworks.engine import Server
from liverange.jobs.devices import Budget
from liverange.jobs.runtime import CUDA_CONTEXT, NCCL_BUFFERS, Overhead
from liverange.support.errors import UsageError
from liverange.support.units import parse_size

BLOCK = 16
_GIB, _KIB = 2**30, 2**10
_OUTSIDE_PYTORCH, _WITH_NVLINK = parse_size("0.25 GiB"), parse_size("2.1 GiB")
_FOR_A_PCIE_PEER, _PCIE_CONTEXT = parse_size("0.1 GiB"), parse_size("1 GiB")
_COMPILED_KERNELS, _FOR_TOWERS = parse_size("0.11 GiB"), parse_size("0.15 GiB")
_LARGE_CARD = 70 * _GIB


@dataclass(frozen=True)
class Accounting:
    version: str
    utilization: float
    """Its default."""
    is_recent: bool = True
    """Whether CUDA graphs come out of the pool, and steps are scheduled ahead."""
    measures_cache: bool = False
    """Whether it sizes the pool after warming up, from the memory that is then free."""

    def limits(self, budget: Budget | None) -> tuple[int, int]:
        """Its server's max_num_batched_tokens and max_num_seqs. No limit is an H100."""
        size = budget.size if budget else 80 * _GIB
        name = budget.device.name if budget and budget.device else ""
        if size < _LARGE_CARD or name.startswith(("a100", "gb10") if self.is_recent else "a100"):
            return 2048, 256
        return 16384 if self.is_recent and size >= 160 * _GIB else 8192, 1024


_VERSIONS = {
    (0, 36): Accounting("0.36", 1.0, measures_cache=True),
    (0, 21): Accounting("0.32", 0.92),
    (0, 19): Accounting("0.19", 0.9, is_recent=False),
}
"""Each by the first release that is planned with it."""


def accounting(version: object) -> Accounting:
    text = "0.36" if version is None else str(version).strip().lower()
    found = re.fullmatch(r"v?(\d{1,3})\.(\d{1,3})(\.\w+)*", text)
    for first, rules in _VERSIONS.items():
        if found and (int(found[1]), int(found[2])) >= first:
            return rules
    raise UsageError(
        f"--vllm-version must be 0.19 or later, such as 0.36, not {version!r:.40}.", "vllm_version"
    )


def _has_nvlink(budget: Budget | None) -> bool:
    """A bare size is taken to be the card of that size which needs most."""
    return budget is None or (budget.device.nvlink if budget.device else budget.size >= _LARGE_CARD)


def before_start(server: Server) -> int:
    """What the process holds before vLLM first looks at the free memory."""
    if server.setup.overhead is not None:
        return 0
    if server.setup.ranks * server.setup.pp == 1:
        return CUDA_CONTEXT
    return CUDA_CONTEXT + NCCL_BUFFERS if _has_nvlink(server.budget) else _PCIE_CONTEXT


def outside_pytorch(server: Server) -> Overhead:
    """What its profiling run finds beyond `before_start`."""
    ranks, size = server.setup.ranks, _OUTSIDE_PYTORCH
    if ranks > 1:
        size = _WITH_NVLINK if _has_nvlink(server.budget) else size + _FOR_A_PCIE_PEER * (ranks - 2)
    if server.model.towers and accounting(server.setup.vllm_version).is_recent:
        size += _FOR_TOWERS
    return Overhead(size, "memory outside PyTorch")


def sampler_state(server: Server) -> int:
    """For penalties it counts each token of the vocabulary in an int32, for each sequence."""
    return (server.setup.max_seqs or 1) * server.model.vocab * 4


def cuda_graphs(server: Server) -> int:
    """It captures a piecewise graph for each size of a step, and a full one for decoding."""
    model, setup = server.model, server.setup
    if setup.enforce_eager:
        return 0
    capability = setup.capability or (9 if _has_nvlink(server.budget) else 8)
    decoded = (setup.max_seqs or 1) * (1 + setup.speculative_tokens)
    largest = min(2 * decoded, 1024 if 10 <= capability < 11 else 512, setup.chunk or 1)
    sizes = [n for n in (1, 2, 4, *range(8, 256, 8), *range(256, 1025, 16)) if n <= largest]
    graphs = len(sizes) + sum(size <= decoded for size in sizes)
    a_layer = (255 if capability >= 9 else 70) * _KIB * (2 if model.expert_count else 1)
    return _COMPILED_KERNELS + graphs * -(-len(model.layers) // setup.pp) * a_layer


def kept_free(server: Server, transient: int) -> int:
    """What a measured pool leaves of its share, beyond a step's peak of `transient` bytes.

    It keeps all that the allocator reserves for a step, which its authors found a quarter above
    the peak. Of the device it also leaves a margin, unless the share leaves that already.
    """
    assert server.budget and server.setup.utilization
    margin = max(_GIB, 3 * transient // 4) if server.setup.overhead is None else 0
    unshared = int(server.budget.size * (1 - server.setup.utilization))
    return transient // 4 + max(before_start(server) + margin - unshared, 0)
