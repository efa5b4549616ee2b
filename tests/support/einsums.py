"""Runs an einsum graph in numpy. A node that works in place really overwrites its operand."""

import numpy as np

from liverange.frontends.einsum.ops import Contraction, axis_names

ELEMENTWISE = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "exp": np.exp,
    "where": np.where,
}
REDUCTIONS = {"sum": np.sum, "max": np.max}


def run(graph, given):
    """The outputs. `given` has the inputs, the weights and the results of kernels, by name."""
    values = {name: np.array(value) for name, value in given.items()}
    for node in graph.nodes:
        if node.op.name != "Kernel":
            result = _evaluate(node, [values[tensor.name] for tensor in node.reads])
            if node.overwrites is not None:
                values[node.reads[node.overwrites].name][...] = result
            values[node.writes[0].name] = result
    return [values[tensor.name] for tensor in graph.outputs]


def _evaluate(node, arrays):
    terms, (result,) = node.op.attrs["operands"], node.op.attrs["results"]
    axes = axis_names(result, *terms)
    spread = [_over(array, term, axes) for array, term in zip(arrays, terms)]
    summed = tuple(range(len(result), len(axes)))
    if isinstance(node.op, Contraction):
        return np.prod(np.broadcast_arrays(*spread), axis=0).sum(summed)
    if node.op.name in REDUCTIONS:
        return REDUCTIONS[node.op.name](spread[0], summed)
    for position, number in node.op.attrs["numbers"]:
        spread.insert(position, number)
    return ELEMENTWISE[node.op.name](*spread)


def _over(array, term, axes):
    """The operand with one axis for each of `axes`, of size 1 where it lacks that one."""
    picked = array[tuple(s if isinstance(s, int) else slice(None) for s in term)]
    own = [axes.index(s) for s in term if isinstance(s, str)]
    ordered = np.einsum(picked, own, sorted(set(own)))
    return np.expand_dims(ordered, [i for i in range(len(axes)) if i not in own])
