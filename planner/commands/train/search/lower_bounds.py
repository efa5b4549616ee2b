"""Bytes below which a layout's peak cannot be. They only spare plans: no figure comes from here.

A lower bound counts what is surely there at one of two moments. When a backward pass starts, that
is the state, what the micro-batches in flight have saved, and the last part's own tensors. In the
optimizer's step it is the state and the gradients. A seeded test holds them to planned peaks.
"""

from functools import lru_cache
from operator import add, mul
from typing import NamedTuple

from liverange.commands.train.search.profile import FRONT, HEAD, Part, Sized, StageSum
from liverange.frameworks.training_setup import TrainingSetup
from liverange.transforms.training.pipeline import in_flight


class State(NamedTuple):
    """One rank's bytes, wherever they are kept."""

    weights: float
    gradients: float
    optimizer: float
    buckets: float


class Sharing:
    """How a setup's ranks share the state of the parts that they all have."""

    def __init__(self, setup: TrainingSetup) -> None:
        self.setup, self.layout, self._stepper = setup, setup.data_parallel(), setup.stepper()
        self._states: dict[tuple[float, ...], State] = {}

    def state(self, part: Part) -> State:
        dense = (part.weights, part.trained, part.trained_values)
        experts = (part.expert_weights, part.expert_trained, part.expert_trained_values)
        if (key := dense + experts) not in self._states:
            both = (
                self._state(*dense, self.layout.ranks),
                self._state(*experts, self.layout.expert_ranks or 1),
            )
            self._states[key] = State._make(map(add, *both))
        return self._states[key]

    def _state(self, weights: float, trained: float, values: float, holders: int) -> State:
        layout, stepper = self.layout, self._stepper
        if layout.fsdp and layout.fsdp.shard_dtype:
            weights, trained = weights - trained + 4 * values, 4 * values
        gradients = 4 * values if layout.fp32_gradients and not layout.fsdp else trained
        moment = 4 * values if stepper.has_master else trained
        if stepper.name != "adamw":
            moment = values if stepper.name == "adamw8bit" else 0
        optimizer = 2 * moment + 4 * values * stepper.has_master
        shares = (holders if layout.zero >= stage else 1 for stage in (3, 2, 1))
        sizes = (size / share for size, share in zip((weights, gradients, optimizer), shares))
        return State(*(*sizes, gradients if layout.has_buckets and holders > 1 else 0))

    def on_device(self, part: Part) -> tuple[float, float]:
        """Through the passes, and in the optimizer's step."""
        state, layout = self.state(part), self.layout
        always = state.buckets + state.weights * (not layout.offloads_weights)
        always += state.optimizer * (not self._stepper.on_host)
        gradients = state.gradients * (not layout.offloads_gradients)
        return always + gradients * layout.accumulates, always + gradients

    def on_host(self, part: Part) -> float:
        state, layout = self.state(part), self.layout
        away = (layout.offloads_weights, layout.offloads_gradients, self._stepper.on_host)
        return sum(size for size, is_away in zip(state, away) if is_away)

    def gathered(self, sized: Sized, name: str) -> float:
        part = sized.parts[name]
        return part.weights + part.expert_weights if self.layout.zero == 3 else 0


def lower_bound(sized: Sized, sharing: Sharing) -> int:
    setup = sharing.setup
    stages = sized.stages(setup.pp, setup.interleave)
    return int(max(_of_stage(sized, sharing, stage, setup.microbatches) for stage in stages))


def with_any_loss(sized: Sized, sharing: Sharing, microbatches: int, interleave: int) -> int:
    """It leaves out the head's activations."""
    stages = sized.headless.stages(sharing.setup.pp, interleave)
    return int(max(_of_stage(sized.headless, sharing, stage, microbatches) for stage in stages))


def _of_stage(sized: Sized, sharing: Sharing, stage: StageSum, microbatches: int) -> float:
    setup, (in_passes, in_step) = sharing.setup, sharing.on_device(stage.whole)
    in_passes += sharing.gathered(sized, FRONT) * (stage.number == 0)
    working = sized.working[stage.last] + sharing.gathered(sized, stage.last)
    if "activations" not in setup.offload:
        saved = tuple(int(chunk.saved) for chunk in stage.chunks)
        schedule = setup.schedule if setup.pp > 1 else "1f1b"
        in_passes += _held(saved, stage.number, setup.pp, microbatches, schedule)
        in_passes -= sized.parts[stage.last].saved
    return max(in_passes + working, in_step)


@lru_cache(2**14)
def _held(saved: tuple[int, ...], stage: int, stages: int, microbatches: int, schedule: str) -> int:
    return sum(map(mul, in_flight(saved, stage, stages, microbatches, schedule)[-1], saved))


def at_any_size(smallest: Sized, sharing: Sharing) -> int:
    """Whatever the micro-batches, the chunks and the loss: some stage has the mean of the state."""
    in_passes, in_step = (size / sharing.setup.pp for size in sharing.on_device(smallest.whole))
    layers = smallest.working.keys() - {FRONT, HEAD}
    least = min(smallest.working[name] + sharing.gathered(smallest, name) for name in layers)
    return int(max(in_step, in_passes + least))
