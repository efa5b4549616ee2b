"""The best combination for a step that does not fit, on its own devices and global batch."""

from collections.abc import Mapping
from dataclasses import replace

from liverange.commands.layout_search import first_that_fits
from liverange.commands.search_budget import Effort, Limits, batch_and_seq
from liverange.commands.train.models import Transformer
from liverange.commands.train.run import TrainingRun
from liverange.commands.train.search.costs import Cluster
from liverange.commands.train.search.problem import TrainingProblem
from liverange.commands.train.search.space import Space
from liverange.commands.train.search.tree import Tree
from liverange.results.layouts import Remedy

_IMPLY_DP = ("ep", "expert_tp", "tp", "cp", "pp")
"""Where `dp` was not given it follows from these, so with a change to them it has to be named."""


def remedy(run: TrainingRun, limits: Limits, dims: Mapping[str, object]) -> Remedy | None:
    setup, effort = run.setup, Effort()
    if not isinstance(run.model, Transformer) or (sizes := batch_and_seq(dims)) is None:
        return None
    sequences = sizes["batch"] * setup.microbatches * setup.dp
    space = Space(run.model, setup, (), sizes["seq"], sequences, has_host=limits.has_host)
    tree = Tree(space, run.target, Cluster(), setup.devices, effort, limits)
    found = first_that_fits(TrainingProblem([tree]), setup.devices)
    if found:  # Only what changes.
        own = {**setup.values(), **sizes}
        if any(found.options.get(name, own[name]) != own[name] for name in _IMPLY_DP):
            del own["dp"]
        found = replace(found, options={n: v for n, v in found.options.items() if own.get(n) != v})
    return Remedy(found, not (effort.ran_out or (found and effort.hurried)), setup.devices)
