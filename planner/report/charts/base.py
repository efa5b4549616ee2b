"""What a page asks of a result beside its document. These defaults are of a page with no script."""

from collections.abc import Mapping

from liverange.report.document import Json
from liverange.results.base import Result


class Charts:
    def __init__(self, result: Result, chosen: Mapping[str, int], is_live: bool = False) -> None:
        self.result = result
        self.chosen = chosen
        """The values that the page chose for dimensions that had none."""
        self.is_live = is_live
        """Whether it is for the calculator, which plans each change and so has no sliders."""

    @property
    def planned_dims(self) -> str:
        """The values that the sliders start from, if there are sliders."""
        return ""

    def tensors(self) -> Json:
        """What the peak, the timeline and the treemap need. No allocator is replayed for it."""
        return {}

    def answers(self) -> Json:
        """The figures and the verdict, at each set of values that is planned."""
        return {}

    def view(self, name: str) -> Json:
        """What that view needs beyond the tensors."""
        return {}

    def expressions(self) -> Json:
        """It is asked last, when all other data has added its symbolic sizes."""
        return {}
