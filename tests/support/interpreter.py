"""Runs training graphs in numpy, on one rank or on several in step."""

from collections import defaultdict

import numpy as np

from liverange.analysis.storage import Storage
from liverange.ir.dims import Expr, Substitution
from liverange.targets.pytorch import PYTORCH

from support.numpy_kernels import softmax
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


COLLECTIVES = {"AllReduce": all_reduce, "AllGather": all_gather, "ReduceScatter": reduce_scatter}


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
            for lost in self._sharing.pop(self._storage.owner(node.writes[0])):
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
        if name in COLLECTIVES:
            return COLLECTIVES[name](calls[0], *inputs)
        return [KERNELS[name](call, *(x[call.rank] for x in inputs)) for call in calls]


def finite_difference(graph, feed, direction, sizes=None, step=1e-6):
    """How the sum of the graph's first output changes along a direction of some inputs."""

    def at(distance):
        moved = feed | {name: feed[name] + distance * change for name, change in direction.items()}
        return Run(graph, [moved], sizes).through()[graph.outputs[0]].sum()

    return (at(step) - at(-step)) / (2 * step)
