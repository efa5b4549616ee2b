"""Recordings of one model under one request, at any sizes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import accumulate, count
from math import prod
from typing import Any

from liverange.frontends.torch import layer_folding, modules, source_locations
from liverange.frontends.torch.data_dependent import Answers, listed
from liverange.frontends.torch.graphs import element_type
from liverange.frontends.torch.log import Diverged
from liverange.frontends.torch.losses import NoLoss
from liverange.frontends.torch.recording import Call, Recording
from liverange.frontends.torch.request import (
    Example,
    LocalSubject,
    Outline,
    Request,
    Sizes,
    sizes_text,
)
from liverange.frontends.torch.run import CannotSkip, Run, built
from liverange.ir.blocks import Blocks
from liverange.support.errors import LiverangeError, ShapeError, UsageError
from liverange.support.notes import Note
from liverange.support.progress import report_progress

MOST_PATHS = 8
_AS_FLOATS = Note(
    "quantised-as-floats",
    "the checkpoint is quantised, but its weights count as plain floats, as they do in full "
    "training. Quantised, they take less.",
)


class Local:
    """The base of subjects whose code runs in this process."""

    def tracer(self: Any, request: Request) -> "Tracer":
        return Tracer(self, request)


class Tracer:
    """The first trace runs every block, to find which are equal. Later ones skip most of those."""

    def __init__(self, subject: LocalSubject, request: Request) -> None:
        self.subject, self.request = subject, request
        self._checks: dict[str, bool] = {}
        """Branches of which the other way raises an error, each with the way that goes on."""
        self._follows_masks = False
        self._recordings: dict[tuple[object, ...], Recording] = {}

    @cached_property
    def first(self) -> Example:
        return self._built(self.subject.sizes)

    def outline(self) -> Outline:
        first = self.first
        return Outline(modules.main_dtype(first.module), first.text_parameters, first.is_exported)

    def modules(self, patterns: Sequence[str], flag: str) -> list[str]:
        model = self.first.module
        if not patterns:
            return modules.repeated_blocks(model)
        return modules.callable_parts(model, modules.matching(model, patterns, flag))

    def recording(self, sizes: Sizes, whole: bool = False) -> Recording:
        whole = whole or not self._blocks.repeats
        key = (whole, *sorted(sizes.items()))
        if key not in self._recordings:
            found = self._whole(sizes) if whole else self._folded(sizes, self._blocks)
            self._recordings[key] = found or self.recording(sizes, whole=True)
        return self._recordings[key]

    def like(self, other: Recording, sizes: Sizes) -> Recording | None:
        """A run with other calls is stopped at the first that differs."""
        key = (not other.blocks.repeats, *sorted(sizes.items()))
        found = self._recordings.get(key)
        with suppress(Diverged, CannotSkip):
            found = found or self._explored(self._example(sizes), sizes, other.blocks, other.calls)
        if not (found and found.is_like(other) and layer_folding.are_equal(found)):
            return None
        return self._recordings.setdefault(key, found)

    def _example(self, sizes: Sizes) -> Example:
        return self.first if sizes == self.subject.sizes else self._built(sizes)

    def _built(self, sizes: Sizes) -> Example:
        report_progress(f"Building {self.subject.name}")
        with self._failing(sizes, "be built"):
            return built(self.subject, sizes, self.request)

    @cached_property
    def _blocks(self) -> Blocks:
        sizes, named = self.subject.sizes, dict(self.first.module.named_modules())
        whole = self.recording(sizes, whole=True)
        settings: Any = {name: modules.settings(named[name]) for name in whole.blocks.names}
        blocks = whole.blocks if whole.has_branches else layer_folding.folded(whole, settings)
        if blocks.repeats and not self._may_skip(whole, blocks):
            parts = (layer_folding.keeping(whole.blocks, [repeat]) for repeat in blocks.repeats)
            good = [
                part.repeats[0]
                for part in parts
                if blocks.repeats[1:] and self._may_skip(whole, part)
            ]
            blocks = layer_folding.keeping(whole.blocks, good)
            return blocks if good and self._may_skip(whole, blocks) else whole.blocks
        return blocks

    def _may_skip(self, whole: Recording, blocks: Blocks) -> bool:
        short = self._folded(self.subject.sizes, blocks)
        if not (short and layer_folding.stands_for(short, whole)):
            return False
        self._recordings[False, *sorted(self.subject.sizes.items())] = short
        return True

    def _whole(self, sizes: Sizes) -> Recording:
        example = self._example(sizes)
        return self._explored(
            example, sizes, Blocks(tuple(modules.repeated_blocks(example.module)))
        )

    def _folded(self, sizes: Sizes, blocks: Blocks) -> Recording | None:
        """None if the blocks are not equal at these sizes, or cannot be skipped."""
        with suppress(CannotSkip, LiverangeError):
            short = self._explored(self._example(sizes), sizes, blocks)
            if short.blocks == blocks and layer_folding.are_equal(short) and not short.has_branches:
                return short
        return None

    def _explored(
        self, example: Example, sizes: Sizes, blocks: Blocks, expected: Sequence[Call] | None = None
    ) -> Recording:
        title = f"Tracing {self.subject.name}{' at ' if sizes else ''}{sizes_text(sizes)}"
        report_progress(title)
        run = partial(Run, example, self.request, blocks, title=title, expected=expected)
        with self._failing(sizes, "run"):
            found = None
            while found is None:
                found = self._paths(lambda answers: run(answers=answers).recorded())
        if example.is_dequantised:
            found.is_bound = True
            found.notes.append(_AS_FLOATS)
        return found

    def _paths(self, run: Callable[[Answers], Recording]) -> Recording | None:
        """The costliest path through data-dependent branches, or None if it must be retried."""
        pending: list[tuple[bool, ...]] = [()]
        found: list[Recording] = []
        branches: dict[str, None] = {}
        for tried in count():
            if not pending:
                break
            if tried == MOST_PATHS:
                raise UsageError(
                    f"the model branches on values at {listed(list(branches))}, in more than "
                    f"{MOST_PATHS} ways. For the plan, make it take the way that needs most."
                )
            path = pending.pop()
            answers = Answers(path, self._checks, self._follows_masks)
            try:
                found.append(run(answers))
                found[-1].notes += answers.notes()
                found[-1].is_bound = bool(answers.bounds)
            except NoLoss:  # As where no expert gets a token. Another way may have one.
                if not (found or pending or len(answers.taken) > len(path)):
                    raise
            except Exception as error:
                if self._learns_from(error, answers):
                    return None
                raise
            ways = list(answers.taken.values())
            pending += [(*ways[:i], True) for i in reversed(range(len(path), len(ways)))]
            branches.update(dict.fromkeys(answers.taken))
        return _worst(found, list(branches))

    def _learns_from(self, error: Exception, answers: Answers) -> bool:
        if place := answers.failed_check(error):
            self._checks[place] = not answers.taken[place]
            return True
        if answers.bounded_a_mask and not self._follows_masks:
            self._follows_masks = True
            return True
        return False

    @contextmanager
    def _failing(self, sizes: Sizes, verb: str) -> Iterator[None]:
        try:
            yield
        except LiverangeError:
            raise
        except (Exception, SystemExit) as error:
            at = f" at {sizes_text(sizes)}" if sizes else ""
            cause = " ".join(str(error).split()).rstrip(".")
            lacks_inputs = self.subject.is_config and verb == "run" and not self._recordings
            remedy = (
                " If it needs other inputs, give it as FILE.py:FUNCTION." if lacks_inputs else ""
            )
            raise ShapeError(
                f"{self.subject.name} cannot {verb}{at}. {type(error).__name__}: {cause:.300}. "
                f"That is at {source_locations.raised_at(error)}.{remedy}"
            ) from error


def _worst(found: list[Recording], branches: list[str]) -> Recording:
    if all(other.is_like(found[0]) and other.shapes == found[0].shapes for other in found[1:]):
        return found[0]
    worst = max(found, key=_weight)
    worst.is_bound = worst.has_branches = True
    worst.notes.append(
        Note(
            "data-dependent-branch",
            f"the model branches on values at {listed(branches)}. Of {len(found)} ways, with each "
            "line deciding alike every time, the plan takes the one that needs most.",
        )
    )
    return worst


def _weight(recording: Recording) -> int:
    """The most bytes that a path has alive. It only chooses one, which is then planned."""
    change = [0] * (len(recording.calls) + 1)
    for owner, born in recording.producers().items():
        if recording.owners[owner] == owner:
            size = prod(recording.shapes[owner]) * element_type(recording.dtypes[owner]).bits
            change[born] += size
            change[recording.freed.get(owner, len(change) - 2) + 1] -= size
    return max(accumulate(change))
