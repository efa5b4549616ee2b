"""The values at which a page's sliders stop. The job is planned at every combination of them.

A script cannot replay an allocator, so that is the only way for a page to have true verdicts.
"""

import math
import time
from collections.abc import Callable, Mapping
from itertools import product

from liverange.analysis.start_values import dims_at
from liverange.report.document import Json
from liverange.report.verdict import largest_text
from liverange.report.words import dims_text, printable
from liverange.results.plan import Plan
from liverange.support.errors import LiverangeError
from liverange.support.progress import report_progress

MOST_PLANS = 120
CPU_SECONDS = 4.0
"""For starting searches, and again for adding stops. A large model so gets fewer stops."""


class Stops:
    def __init__(
        self, plan: Plan, start: Mapping[str, int], answer: Callable[[Plan], Json]
    ) -> None:
        self._plan, self._start, self._answer = plan, start, answer
        self._values = {name: [value] for name, value in start.items()}
        self._largest: dict[str, int] = {}
        self._remarks: dict[str, str] = {}
        self._is_filled = False
        self.answers = {tuple(start.values()): answer(plan)}
        self._deadline = time.process_time() + CPU_SECONDS
        self._seconds_a_plan = 0.0

    def add_largest(self) -> None:
        """For each slider, what `--max` finds with the others where they start."""
        for name in self._start:
            if not self._has_time_for(0):
                return
            others = {n: v for n, v in self._start.items() if n != name}
            dims = {n: v for n, v in self._dims(self._start).items() if n != name}
            if (largest := self._plan.largest(name, dims)) is None:
                continue
            none = f"No {name} fits." if largest.is_certain else f"No {name} was found that fits."
            remark = largest_text(self._plan, largest) or none
            if others:
                remark = f"At {dims_text(others)}, {remark[0].lower()}{remark[1:]}"
            self._remarks[name] = printable(remark)
            if largest.value:
                self._largest[name] = largest.value
                self._add(name, largest.value)

    def fill(self) -> None:
        """The slider with the fewest stops gets the next, while there is room and time for it."""
        self._is_filled, self._deadline = True, time.process_time() + CPU_SECONDS
        waiting = {name: self._candidates(name) for name in self._start}
        while waiting := {name: values for name, values in waiting.items() if values}:
            name = min(waiting, key=lambda name: len(self._values[name]))
            count = math.prod(len(own) for n, own in self._values.items() if n != name)
            if len(self.answers) + count > MOST_PLANS or not self._has_time_for(count):
                del waiting[name]
            else:
                self._add(name, waiting[name].pop(0))

    def json(self) -> list[Json]:
        """Where the peak alone gives the verdict, a slider has the usual stops beside these."""
        return [
            {
                "values": list(map(str, sorted(values))),
                "are_all": self._is_filled and len(values) > 2,
                "remark": self._remarks.get(name, ""),
            }
            for name, values in self._values.items()
        ]

    def _candidates(self, name: str) -> list[int]:
        """The first value that does not fit, then powers of two, then those half way between."""
        start = self._start[name]
        largest = self._largest.get(name, start)
        top = 4 * max(start, largest)

        def distance(value: int) -> float:
            return min(abs(math.log2(value / max(near, 1))) for near in (start, largest))

        powers = [2**power for power in range(top.bit_length())]
        halves = [3 * power // 2 for power in powers[1:-1] if distance(power) <= 2]
        first = [largest + 1] if name in self._largest else []
        return [*first, *sorted(powers, key=distance), *sorted(halves, key=distance)]

    def _has_time_for(self, plans: int) -> bool:
        return time.process_time() + plans * self._seconds_a_plan <= self._deadline

    def _add(self, name: str, value: int) -> None:
        """A value that the model does not allow, with the others at their start, is no stop."""
        if value in self._values[name] or not self._planned({**self._start, name: value}):
            return
        self._values[name].append(value)
        for values in product(*self._values.values()):
            self._planned(dict(zip(self._start, values)))

    def _planned(self, values: Mapping[str, int]) -> bool:
        if (key := tuple(values.values())) not in self.answers:
            report_progress(f"Planning the page's sliders at {dims_text(values)}")
            began = time.process_time()
            try:
                self.answers[key] = self._answer(self._plan.at(self._dims(values)))
            except LiverangeError:
                return False
            self._seconds_a_plan = time.process_time() - began
        return True

    def _dims(self, values: Mapping[str, int]) -> dict[str, int | str]:
        return dims_at(self._plan.basis.asked.binding, values)
