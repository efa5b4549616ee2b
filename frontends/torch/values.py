"""The values of tensors that no weight has touched, worked out only when the model asks.

Models branch on masks and positions. So each store remembers the calls that wrote it, and for
`bool((torch.arange(n).diff() == 1).all())` those four calls are then run on real tensors.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from liverange.frontends.torch.fake_tensor import CPU, Handle, Layout, Source, Store
from liverange.frontends.torch.kernels import Template, call

MOST_BYTES = 2**30
_clock = itertools.count()

Place = tuple[Store, Layout]


class TooLarge(Exception):
    """Working the values out would take more than `MOST_BYTES`."""


class Write(NamedTuple):
    time: int
    func: Any
    """An operator, or a real tensor, or None for a copy of the one argument."""
    template: Template | None
    arguments: tuple[Place, ...]
    results: tuple[tuple[Layout, int] | None, ...]
    """For each result with a new store, its layout and that store's number."""


def remember(
    func: Any,
    template: Template | None,
    arguments: Sequence[Handle],
    results: Sequence[Handle | None],
    changed: Sequence[Handle] = (),
) -> None:
    places = tuple([(handle.store, handle.layout) for handle in arguments])
    made = tuple([(handle.layout, handle.store.number) if handle else None for handle in results])
    write = Write(next(_clock), func, template, places, made)
    for handle in (*results, *changed):
        if handle and handle.store.source is not Source.UNKNOWN:
            handle.store.writes.append(write)


def evaluate(handle: Handle, draw: float = 0.0) -> Any:
    """A real tensor. `draw` is the number that a store of `Source.DRAW` starts from."""
    writes, stores = _needed(handle.store)
    sizes = {store.number: layout.storage_bytes for w in writes for store, layout in w.arguments}
    if sum(sizes.values()) + handle.layout.storage_bytes > MOST_BYTES:
        raise TooLarge
    storages: dict[int, Any] = {}

    def real(key: int, layout: Layout) -> Any:
        if key not in storages:
            storages[key] = torch.zeros(layout.storage_bytes, dtype=torch.uint8).untyped_storage()
        return layout.over(storages[key])

    with for_real(), torch.no_grad(), torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(0)
        for write in writes:
            given = [real(store.number, layout) for store, layout in write.arguments]
            for place, result in zip(write.results, _run(write, given)):
                if place and place[1] in stores:
                    is_draw = not given and stores[place[1]].source is Source.DRAW
                    if is_draw:
                        real(place[1], place[0]).fill_(draw)
                    elif write.template is not None and Layout.of(result) == place[0]:
                        storages[place[1]] = result.untyped_storage()
                    else:
                        real(place[1], place[0]).copy_(result)
        return real(handle.store.number, handle.layout)


def _run(write: Write, given: list[Any]) -> Sequence[Any]:
    if write.template is None:
        return given or [write.func]
    returned = call(write.func, write.template, given, CPU)
    returned = returned if isinstance(returned, list | tuple) else [returned]
    return [result for result in returned if isinstance(result, torch.Tensor)]


def _needed(wanted: Store) -> tuple[list[Write], dict[int, Store]]:
    writes: dict[int, Write] = {}
    stores = {wanted.number: wanted}
    pending = [(wanted, next(_clock))]
    while pending:
        store, before = pending.pop()
        for write in store.writes:
            if write.time < before and write.time not in writes:
                writes[write.time] = write
                pending += [(argument, write.time) for argument, _ in write.arguments]
                stores.update((argument.number, argument) for argument, _ in write.arguments)
    return [writes[time] for time in sorted(writes)], stores


@contextmanager
def for_real() -> Iterator[None]:
    """Past the tracer's modes and autocast."""
    guards = (
        torch._C._DisableTorchDispatch,
        torch._C.DisableTorchFunction,
        torch._C._DisableAutocast,
    )
    with guards[0](), guards[1](), guards[2]():
        yield
