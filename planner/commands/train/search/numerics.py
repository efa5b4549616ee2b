"""Changes that save memory and give other results. They are offered, and never chosen."""

from collections.abc import Iterator
from dataclasses import replace

from liverange.commands.train.search.search import Search
from liverange.commands.train.search.space import Choice, Space
from liverange.results.layouts import Layout

_RANK = 16


def _changes(space: Space) -> Iterator[Choice]:
    """The mildest first."""
    setup = space.setup
    if not space.offers.other_numerics:
        return
    if setup.precision in ("mixed", "autocast", "fp32") and not setup.lora:
        yield {"precision": "bf16"}
    if setup.optimizer == "adamw" and not setup.lora:
        yield {"optimizer": "adamw8bit"}
    if not setup.lora:
        yield {"lora": _RANK}
    if not (setup.weights or space.model.architecture.stored_as):
        yield {"lora": setup.lora or _RANK, "weights": "nf4"}
    frozen = space.model.recipe(setup).weights
    if setup.unquantised == "fp32" and frozen and frozen.is_bitsandbytes(True):
        yield {"unquantised": "bf16"}


def with_other_numerics(search: Search) -> Iterator[Layout]:
    """For each change, the best layout that fits with it."""
    space = search.tree.space
    for change in _changes(space):
        if any(n in space.fixed and getattr(space.setup, n) != v for n, v in change.items()):
            continue
        changed = replace(space, setup=replace(space.setup, **change))
        for layout in search.over(changed).cheapest(1):
            yield replace(layout, options={**change, **layout.options}, numerics=change)
