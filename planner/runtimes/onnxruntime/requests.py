"""The requests that one session serves, and what they make of its arena.

What an arena takes depends on its history. Small requests leave small regions behind, which a large
one cannot use, and each shape that recurs takes a block of its own for its memory pattern. So where
sizes vary, several histories of growing requests are replayed before the largest one.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from weakref import WeakKeyDictionary

from liverange.analysis.liveness import Lifetimes
from liverange.analysis.usage import Usage
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Tensor
from liverange.jobs.job import REPEATS
from liverange.runtimes.onnxruntime.allocators.runs import Run, scaled
from liverange.runtimes.onnxruntime.graph import Optimised
from liverange.runtimes.onnxruntime.known_shapes import is_fixed
from liverange.runtimes.onnxruntime.session_run import SessionRun

_HISTORIES = ((0.2, 0.4, 0.8), (0.35, 0.5, 0.7, 0.85), (0.5, 0.75), (0.9,))
"""The sizes of earlier requests, as shares of the largest. Each is run twice."""
_CACHE_NAME = re.compile("past|cache", re.IGNORECASE)

_runs: WeakKeyDictionary[Lifetimes, SessionRun] = WeakKeyDictionary()


class Requests:
    def __init__(self, usage: Usage, may_vary: bool) -> None:
        self.usage, self.graph = usage, usage.lifetimes.graph
        known = self.graph.known if isinstance(self.graph, Optimised) else {}
        self._dynamic = [t for t in self.graph.inputs if may_vary and not is_fixed(known.get(t))]
        if usage.lifetimes not in _runs:
            _runs[usage.lifetimes] = SessionRun(usage.lifetimes)
        self._run = _runs[usage.lifetimes]

    @property
    def vary(self) -> bool:
        return bool(self._dynamic)

    @cached_property
    def largest(self) -> Run:
        return self._run.requests(self._number, set(self.cache.values()))

    def histories(self, largest: Run) -> Iterator[list[Run]]:
        """Each ends with runs at the largest sizes. The first has no others."""
        for shares in ((), *_HISTORIES) if self.vary else ((),):
            smaller = (scaled(largest, share) for share in shares)
            yield [*(run for run in smaller for _ in range(2)), *[largest] * REPEATS]

    @cached_property
    def cache(self) -> dict[Tensor, Tensor]:
        """For each input of a decoder's cache, the output that the caller feeds back into it."""
        pairs: dict[Tensor, Tensor] = {}
        outputs = {t: self._sizes(t) for t in self.graph.outputs if t in self.graph.producers}
        for given in self._dynamic:
            sizes, is_named = self._sizes(given), bool(_CACHE_NAME.search(given.name))
            for output, longer in outputs.items() if len(sizes) > 2 and all(sizes) else ():
                growth = [b - a for a, b in zip(sizes, longer) if a != b]
                is_alike = output.dtype == given.dtype and len(longer) == len(sizes)
                if is_alike and ((len(growth) == 1 and growth[0] > 0) or (is_named and not growth)):
                    pairs[given] = output
                    del outputs[output]
                    break
        # One output that is longer than one input may as well be that of an upsampler.
        return pairs if len(pairs) > 1 or any(_CACHE_NAME.search(t.name) for t in pairs) else {}

    @property
    def inputs(self) -> list[int]:
        """The sizes of those that the caller makes. A cache stays where the session made it."""
        made = (tensor for tensor in self.graph.inputs if tensor not in self.cache)
        return [self._number(tensor.type.nbytes or 0) for tensor in made]

    @property
    def heap_scratch(self) -> int:
        return self._run.outside_arena(self._number)

    def _sizes(self, tensor: Tensor) -> list[int]:
        return list(map(self._number, tensor.type.known_shape or ()))

    def _number(self, size: Dim) -> int:
        return max(self.usage.number(size) or 0, 0)
