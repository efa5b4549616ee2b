"""Runs training graphs in numpy, on one rank or on several in step."""

import itertools
from collections import defaultdict

import numpy as np

from liverange.analysis.aliasing import Storage
from liverange.ir.symbolic.dims import Expr, Substitution
from liverange.runtimes.pytorch.runtime import PYTORCH

from support.numpy_kernels import owners, softmax
from support.numpy_scans import KERNELS


def bound(value, sizes):
    if isinstance(value, tuple):
        return tuple(bound(item, sizes) for item in value)
    return Substitution(sizes)(value) if isinstance(value, Expr) else value


class Call(dict):
    """An operator's attributes, its outputs' shapes, and the rank that runs it."""

    def __init__(self, op, shapes, sizes, rank):
        super().__init__({name: bound(value, sizes) for name, value in op.attrs.items()})
        self.name, self.shapes, self.sizes, self.rank = op.name, shapes, sizes, rank

    def inner(self):
        return Call(self["of"], None, self.sizes, self.rank)


def all_reduce(call, parts):
    return [sum(parts)] * len(parts)


def all_gather(call, parts):
    return [np.concatenate(parts, call["axis"])] * len(parts)


def reduce_scatter(call, parts):
    return np.split(sum(parts), call["ranks"], call["axis"])


def sharded_cross_entropy(call, logits, labels):
    probabilities = softmax(np.concatenate(logits, -1))
    loss = -np.log(np.take_along_axis(probabilities, labels[0][..., None], -1)).mean()
    return [(loss, part) for part in np.split(probabilities, len(logits), -1)]


def destinations(ends):
    """For each rank, the sender and the row of all that its experts get, expert by expert."""
    ranks, count = len(ends), len(ends[0]) // len(ends)
    by_expert = [
        [(r, row) for r in range(ranks) for row in np.flatnonzero(owners(ends[r]) == expert)]
        for expert in range(count * ranks)
    ]
    return [by_expert[rank * count : (rank + 1) * count] for rank in range(ranks)]


def all_to_all(call, parts, ends):
    """What does not arrive is zeros. An expert's number arrives as that on its own rank."""
    results = [np.zeros(call.shapes[0], parts[0].dtype) for _ in parts]
    for rank, experts in enumerate(destinations(ends)):
        for place, (sender, row) in enumerate(itertools.chain(*experts)):
            if call.get("returns"):
                results[sender][row] = parts[rank][place]
            else:
                first = rank * len(experts) if parts[0].dtype.kind == "i" else 0
                results[rank][place] = parts[sender][row] - first
    return results


def ends_on_arrival(ends, rows):
    """The ranks tell each other their counts. A rank's last expert takes the spare rows."""
    counts = (
        np.cumsum([len(e) for e in experts[:-1]], dtype=int) for experts in destinations(ends)
    )
    return [np.append(found, rows) for found in counts]


def gather_weights(call, *shards):
    wholes = zip(map(np.concatenate, shards), call.shapes, strict=True)
    return [tuple(whole.reshape(shape) for whole, shape in wholes)] * len(shards[0])


def scatter_gradients(call, buckets):
    ranks, sizes = len(buckets), [size for (size,) in call.shapes]
    wholes = np.split(sum(buckets), np.cumsum(sizes)[:-1] * ranks)
    return list(zip(*(np.split(whole, ranks) for whole in wholes)))


def shard(call, parts):
    """Of a flat gradient, or of each sequence's tokens."""
    is_flat = len(call.shapes[0]) == 1
    wholes = [x.ravel() if is_flat else x for x in parts]
    return [np.split(x, len(parts), axis=1 - is_flat)[rank] for rank, x in enumerate(wholes)]


def update(call, weights, grads):
    """Plain SGD at a rate of 1. Ranks that step their parts of a whole weight share the result."""
    if grads[0].size < weights[0].size:
        grads = [np.concatenate(grads)] * len(grads)
    return [weight - grad.reshape(weight.shape) for weight, grad in zip(weights, grads)]


COLLECTIVES = {
    "AllReduce": all_reduce,
    "AllGather": all_gather,
    "ReduceScatter": reduce_scatter,
    "AllToAll": all_to_all,
    "GatherWeights": gather_weights,
    "ScatterGradients": scatter_gradients,
    "Shard": shard,
    "Update": update,
}


class Run:
    """A graph's values on each rank. What a node overwrites is lost, and so are its views.

    `feeds` has a dict of arrays by name for each rank. Stages of a pipeline share a `mailbox`.
    """

    def __init__(self, graph, feeds, sizes=None, mailbox=None):
        self.graph, self.sizes, self.mailbox = graph, sizes or {}, mailbox
        self.ranks = range(len(feeds))
        self.values = {
            t: [feed[t.name] for feed in feeds] for t in (*graph.inputs, *graph.resident)
        }
        self._storage = Storage(graph, PYTORCH)
        self.spreads_experts = any(node.op.name == "AllToAll" for node in graph.nodes)
        self._sharing = defaultdict(list)

    def through(self, *phases):
        """Run the nodes of these phases, or all."""
        for node in self.graph.nodes:
            if not phases or node.phase in phases:
                self._run(node)
        return self

    def __getitem__(self, tensor):
        return self.values[tensor][0]

    def _run(self, node):
        shapes = [bound(tensor.shape, self.sizes) for tensor in node.writes]
        assert all(t in self.values for t in node.reads), f"{node} reads an overwritten tensor"
        results = self._results(node, shapes, [self.values[tensor] for tensor in node.reads])
        results = [r if isinstance(r, tuple | list) else (r,) for r in results]
        if node.overwrites is not None:
            for lost in self._sharing.pop(self._storage.owner(node.writes[0]), ()):
                del self.values[lost]
        for tensor, shape, arrays in zip(node.writes, shapes, zip(*results), strict=True):
            assert np.shape(arrays[0]) == shape, f"{node} gives {np.shape(arrays[0])}, not {shape}"
            self.values[tensor] = list(map(np.asarray, arrays))
            self._sharing[self._storage.owner(tensor)].append(tensor)

    def _results(self, node, shapes, inputs):
        calls, name = [Call(node.op, shapes, self.sizes, rank) for rank in self.ranks], node.op.name
        if name == "Send":
            self.mailbox.append(inputs[0])
            return [np.zeros(0)] * len(calls)
        if name == "Receive":
            return self.mailbox.pop()
        if name == "CrossEntropy" and node.op.attrs["sharded"]:
            return sharded_cross_entropy(calls[0], *inputs)
        if name.startswith("GroupedLinear") and self.spreads_experts:
            inputs[-1] = ends_on_arrival(inputs[-1], len(inputs[0][0]))
        if name in COLLECTIVES:
            return COLLECTIVES[name](calls[0], *inputs)
        return [KERNELS[name](call, *(x[call.rank] for x in inputs)) for call in calls]


def finite_difference(graph, feed, direction, sizes=None, step=1e-6):
    """How the sum of the graph's first output changes along a direction of some inputs."""

    def at(distance):
        moved = feed | {name: feed[name] + distance * change for name, change in direction.items()}
        return Run(graph, [moved], sizes).through()[graph.outputs[0]].sum()

    return (at(step) - at(-step)) / (2 * step)
