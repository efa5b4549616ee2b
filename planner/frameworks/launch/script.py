"""What every writer of a training job is given, and what it gives back."""

from dataclasses import dataclass, field

from liverange.frameworks.launch import shell
from liverange.frameworks.launch.checkpoint import Checkpoint
from liverange.frameworks.launch.snippet import Snippet
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.transformer.architecture import Architecture

_FACTS = ("sizes", "capability")
"""These describe the data and the card, and no script sets them."""


@dataclass(frozen=True)
class Launch:
    checkpoint: Checkpoint
    overrides: dict[str, object]
    model: Architecture
    setup: TrainingSetup
    seq: int
    batch: int
    allocator: str | None
    per_node: int

    @property
    def global_batch(self) -> int:
        return self.batch * self.setup.microbatches * self.setup.dp

    @property
    def launcher(self) -> str:
        return shell.environment(self.allocator) + shell.torchrun(self.setup.devices, self.per_node)


@dataclass
class Script:
    snippets: list[Snippet] = field(default_factory=list)
    said: set[str] = field(default_factory=lambda: {*_FACTS})
    """The options that the snippets express. Any other is named unless it is the default."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why an option is not expressed, where there is more to say than that the code lacks it."""
    remarks: list[str] = field(default_factory=list)

    def say(self, names: str, where: object = True) -> bool:
        if where:
            self.said.update(names.split())
        return bool(where)
