"""What a layout costs in a step, and one number to rank by.

The costs are counts. To rank, each is turned into time at the rates below, which are an H100 node's
by NVIDIA's data sheets. Only their ratios matter, and none is fitted to a run.
"""

from collections.abc import Callable
from typing import NamedTuple

from liverange.commands.search_budget import NODE_SIZE
from liverange.commands.train.search.lower_bounds import Sharing
from liverange.commands.train.search.profile import Part, Sized
from liverange.frameworks.training_setup import TrainingSetup
from liverange.results.layouts import Costs

FLOPS = 989e12 / 2
"""Half of the dense bf16 peak."""
_MEMORY, _INSIDE_NODE, _BETWEEN_NODES, _TO_HOST = 3350e9, 450e9, 50e9, 64e9 / 2
"""Bytes a second, one way. Two devices share a link to the host."""
_NEVER_HIDDEN = 0.1
"""The share of traffic that is counted even where it can overlap with work."""


class Sent(NamedTuple):
    inside: float = 0
    between: float = 0

    @property
    def seconds(self) -> float:
        return self.inside / _INSIDE_NODE + self.between / _BETWEEN_NODES

    def plus(self, other: "Sent", times: float = 1) -> "Sent":
        return Sent(self.inside + times * other.inside, self.between + times * other.between)


class Cluster(NamedTuple):
    """Ranks are numbered as in Megatron-LM: tensor first, then context, data and pipeline."""

    node_size: int = NODE_SIZE

    def ring(self, size: float, ranks: int, stride: int) -> Sent:
        """Of the ranks that share a node, one sends to the next node."""
        together = self._together(ranks, stride)
        share = 0 if together >= ranks else 1 / together
        return Sent(size * (1 - share), size * share)

    def all_to_all(self, size: float, ranks: int, stride: int) -> Sent:
        share = (ranks - self._together(ranks, stride)) / max(ranks - 1, 1)
        return Sent(size * (1 - share), size * share)

    def _together(self, ranks: int, stride: int) -> int:
        return min(max(self.node_size // stride, 1), ranks)

    def in_layers(self, part: Part, setup: TrainingSetup) -> Sent:
        """What the passes wait for."""
        sent = self.ring(part.tensor_sent, setup.tp, 1)
        sent = sent.plus(self.ring(part.context_sent, setup.cp, setup.tp))
        return sent.plus(self.all_to_all(part.expert_sent, setup.ep, setup.expert_tp or setup.tp))

    def passes_seconds(self, part: Part, setup: TrainingSetup) -> float:
        return (part.flops + part.repeated_flops) / FLOPS + self.in_layers(part, setup).seconds

    def among_replicas(self, part: Part, sharing: Sharing) -> tuple[Sent, Sent]:
        """For each micro-batch, and once in a step, by ZeRO's own count (arXiv 1910.02054)."""
        setup, layout = sharing.setup, sharing.layout
        each, once = Sent(), Sent()
        for weights, trained, ranks in (
            (part.weights, part.trained, layout.ranks),
            (part.expert_weights, part.expert_trained, layout.expert_ranks),
        ):
            unit = self.ring(1 - 1 / ranks, ranks, setup.tp * layout.ranks // ranks)
            gradients = trained * (2 if layout.fp32_gradients and setup.held_as != "fp32" else 1)
            times = (
                (0, 2 * gradients),
                (0, gradients + trained),
                (gradients, trained),
                (gradients + 2 * weights, 0),
            )[layout.zero]
            each, once = each.plus(unit, times[0]), once.plus(unit, times[1])
        return each, once


def host_traffic(part: Part, sharing: Sharing) -> tuple[float, float]:
    """Bytes of state in both directions, for each micro-batch and once in a step."""
    setup, layout, state = sharing.setup, sharing.layout, sharing.state(part)
    each = 2 * state.weights * layout.offloads_weights
    each += state.gradients * layout.offloads_gradients
    if "optimizer" not in setup.offload or layout.offloads_weights:
        return each, 0
    own = state.gradients / (layout.ranks if layout.zero == 1 else 1)
    return each, own * (1 if layout.offloads_gradients else 2)


def offloaded_seconds(part: Part) -> float:
    """For its saved activations, to the host and back."""
    return 2 * part.saved / _TO_HOST


def _exposed(seconds: float, work: float) -> float:
    return seconds - (1 - _NEVER_HIDDEN) * min(seconds, work)


class StepTime:
    """A stage's step. `part` is one micro-batch, and `handed` what that sends to other stages."""

    def __init__(self, part: Part, handed: float, sharing: Sharing, cluster: Cluster) -> None:
        setup, self._part = sharing.setup, part
        self.in_layers, self.work = (
            cluster.in_layers(part, setup),
            cluster.passes_seconds(part, setup),
        )
        self.each, self.once = cluster.among_replicas(part, sharing)
        self.handed = cluster.ring(handed * (setup.pp > 1), setup.pp, setup.tp * setup.replicas)
        self.host_each, self.host_once = host_traffic(part, sharing)
        self._offloaded = offloaded_seconds(part) * ("activations" in setup.offload)
        # A host's memory is so much slower that reading the optimizer's state counts like a copy.
        self._host_state = sharing.state(part).optimizer if "optimizer" in setup.offload else 0

    def seconds(self, turns: float, scale: float = 1) -> float:
        """Of so many micro-batches' turns, each `scale` times as large as `part`."""
        part = self._part
        cover = scale * part.flops / FLOPS
        # Adding to the gradients reads two tensors and writes one, however small a micro-batch is.
        turn = 3 * (part.trained + part.expert_trained) / _MEMORY + self.host_each / _TO_HOST
        turn += scale * (self.work + self._offloaded)
        turn += _exposed(self.each.seconds + scale * self.handed.seconds, cover)
        at_end = _exposed(self.once.seconds, cover) + (self.host_once + self._host_state) / _TO_HOST
        return turns * turn + at_end


def least_seconds(
    one: Sized, sharing: Sharing, cluster: Cluster, own: int
) -> Callable[[int, int], float]:
    """For `own` sequences, by the micro-batch and a stage's chunks, if all stages were equal."""
    stages = sharing.setup.pp
    part = Part._make(size / stages for size in one.whole)
    step = StepTime(part, 2 * one.between_layers, sharing, cluster)
    return lambda batch, chunks: step.seconds(own / batch + (stages - 1) / chunks, batch)


def step_costs(sized: Sized, sharing: Sharing, cluster: Cluster, ideal: float) -> Costs:
    """Those of the slowest stage. `ideal` is the time of the FLOPs alone, on all the devices."""
    setup, count = sharing.setup, sharing.setup.microbatches
    stages = [stage.whole for stage in sized.stages(setup.pp, setup.interleave)]
    part = max(stages, key=lambda stage: cluster.passes_seconds(stage, setup))
    step = StepTime(part, 2 * setup.interleave * sized.between_layers, sharing, cluster)
    turns = count + (setup.pp - 1) / setup.interleave
    busy = count * cluster.passes_seconds(sized.whole, setup) / setup.pp
    sent = step.once.plus(step.each.plus(step.handed).plus(step.in_layers), count)
    offloaded = 2 * part.saved * ("activations" in setup.offload)
    return Costs(
        repeated_flops_fraction=sized.whole.repeated_flops / sized.whole.flops,
        bubble_fraction=max(1 - busy / (turns * step.work), 0.0) if setup.pp > 1 else 0.0,
        inside_node_bytes=round(sent.inside),
        between_nodes_bytes=round(sent.between),
        to_host_bytes=round(count * (step.host_each + offloaded) + step.host_once),
        relative_cost=step.seconds(turns) / ideal,
    )
