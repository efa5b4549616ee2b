"""What training and serving a transformer have in common: options, checks and notes."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from liverange.analysis.binding import Dims
from liverange.analysis.target import Target
from liverange.commands.options.shared import SharedOptions
from liverange.commands.plan import Question
from liverange.commands.search_budget import Limits
from liverange.frameworks.layout_options import AttentionOptions
from liverange.frontends.loading import Inputs, read_model
from liverange.frontends.torch.request import Subject
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.attention import Attention
from liverange.frontends.transformer.recipe import Recipe
from liverange.results.plan_parts import Context
from liverange.runtimes.registry import find_target, placed
from liverange.support.errors import LiverangeError, UsageError
from liverange.support.option_kinds import Count, Switch
from liverange.support.options import Some, flag, option
from liverange.support.units import parse_count


@dataclass(frozen=True, kw_only=True)
class ConfigOptions(SharedOptions):
    topic = "The model and its sizes"

    batch: int | None = option(
        None, Count(most=2**62), "Batch size. In training, the micro-batch on each device."
    )
    seq: int | None = option(None, Count(most=2**62), "Sequence length, in tokens.")
    trace: bool = option(
        False, Switch(), "Trace transformers' own code, even of a built-in family."
    )
    asked: Mapping[str, Any] = field(default_factory=dict, init=False, repr=False)
    """The options that were given, and not left to a default."""

    @classmethod
    def read(cls, *args: Any, **given: Any) -> Self:
        options = super().read(*args, **given)
        names = (name for name in cls.declared() if given.get(name) is not None)
        object.__setattr__(options, "asked", {name: getattr(options, name) for name in names})
        return options

    def part(self, kind: type[Some]) -> Some:
        """A setup takes its compute capability from the device, unless one was given."""
        setup = super().part(kind)
        if isinstance(setup, AttentionOptions) and self.card and setup.capability is None:
            return dataclasses.replace(setup, capability=self.card.capability)
        return setup

    def given_dims(self) -> dict[str, int | str]:
        """`--batch` and `--seq` are dimensions like any other."""
        if not isinstance(self.dims or {}, Mapping):
            example = '{"seq": 512}'
            raise UsageError(f"dims must be a dict such as {example}, not {self.dims!r:.60}.")
        merged = dict(self.dims or {})
        for name, size in (("batch", self.batch), ("seq", self.seq)):
            if size is not None and parse_count(str(merged.setdefault(name, size))) != size:
                raise UsageError(f"{name} is given twice, as {flag(name)} and with --dim.", name)
        return merged

    def question(self) -> Question:
        return Question(self.given_dims(), self.found_budget, self.max, self.sweep)

    def limits(self, host: int | None = None) -> Limits:
        """For a search of other layouts."""
        return Limits(partial(self.limit, self.stateful_target()), self.allocator is None, host)

    def subject(self, inputs: Inputs | None = None) -> Architecture | Subject:
        try:
            model = read_model(self.model, inputs, self.set, self.backend, self.trace)
        except LiverangeError as error:
            error.option = error.option or "model"
            raise
        if isinstance(model, Architecture):
            _expect_context(model, self.given_dims(), self.sweep)
        return model

    def stateful_target(self) -> Target:
        """Under any target, an update of the weights or the cache makes no second copy of them."""
        found = placed(find_target(self.target or "pytorch", self.align), self.card, self.backend)
        if found.overwrites:
            return found
        assumes = "; ".join(filter(None, (found.assumes, "updates are in place")))
        return dataclasses.replace(found, overwrites=True, assumes=assumes)


def listed(values: Iterable[int]) -> str:
    return ", ".join(map(str, values))


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def tensor_parallel_sizes(model: Architecture) -> list[int]:
    most = max((block.heads for block in model.blocks_of(Attention)), default=model.hidden)
    return [tp for tp in divisors(most) if all(block.splits_over(tp) for block in model.blocks)]


def expect_layout(model: Architecture, tp: int, pp: int, interleave: int = 1) -> None:
    if odd := next((block for block in model.blocks if not block.splits_over(tp)), None):
        raise UsageError(
            f"--tp {tp} does not divide {model.name}'s {odd.what_splits()}. "
            f"These would work: {listed(tensor_parallel_sizes(model))}.",
            "tp",
        )
    if pp * interleave > len(model.layers):
        chunks = f" with {interleave} chunks each" if interleave > 1 else ""
        raise UsageError(
            f"{pp} stages{chunks} need more than {model.name}'s {len(model.layers)} layers. "
            f"--pp{' times --interleave' if chunks else ''} can be from 1 to {len(model.layers)}.",
            "pp",
        )


def _expect_context(model: Architecture, dims: Dims, sweep: object = None) -> None:
    swept = sweep.get("seq") if isinstance(sweep, Mapping) else None
    given = map(str, [dims.get("seq"), *(swept if isinstance(swept, Collection) else ())])
    seq = max(parse_count(size) or 0 for size in given)
    if model.learns_positions and seq > model.context:
        raise UsageError(
            f"{model.name} has learned only {model.context:,} positions, so seq cannot be {seq:,}. "
            f"For a model with more, add --set max_position_embeddings={seq}.",
            "seq",
        )


def context_of(model: Architecture) -> Context:
    return Context(model.context, is_learned=model.learns_positions)


def window_notes(model: Architecture, recipe: Recipe, seq: object) -> list[str]:
    """A caution where transformers' two fused attentions need different memory."""
    window = min(filter(None, model.windows), default=None)
    is_past = window and isinstance(seq, int) and seq >= window
    is_flash = recipe.kernels == "transformers" and recipe.flash and not recipe.masks_windows
    if not (is_flash and is_past and model.has_sdpa):
        return []
    return [
        f"the sliding window of {window:,} tokens is taken to be the flash kernel's own. "
        "transformers' sdpa needs more, for a mask: add --attention sdpa."
    ]
