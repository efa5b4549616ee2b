"""Random programs, and their memory by running them on numpy with reference counts.

The replay shares no code with the analysis, and takes its sizes from real arrays.
"""

from dataclasses import dataclass

import numpy as np

import liverange as lr

SOURCES = {
    "x": ("n", 4),
    "z": ("m", 4),
    "unused": ("n", 1),
    "w": (4, 4),
    "wide": (4, 9),
    "bias": (1, 4),
}
WEIGHTS = ("w", "wide", "bias")
VIEWS = ("Identity", "Flatten")
ELEMENTWISE = ("Relu", "Add", "Cast")
KERNELS = {
    "Relu": lambda x: np.maximum(x, 0),
    "Add": np.add,
    "Cast": lambda x, to: x.astype(to),
    "Identity": lambda x: x,
    "Flatten": lambda x, axis: x.reshape(1, -1),
    "Transpose": np.transpose,
    "MatMul": np.matmul,
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "ReduceSum": lambda x, axes: x.sum(axes, x.dtype, keepdims=True),
    "Split": lambda x, axis, split: np.split(x, [split[0]], axis),
}


@dataclass
class Call:
    name: str
    op: str
    reads: list
    writes: list
    attrs: dict


def random_program(rng, count=14):
    """A graph, its calls and the names of its outputs."""
    b = lr.GraphBuilder()
    for name, shape in SOURCES.items():
        (b.weight if name in WEIGHTS else b.input)(name, shape)
    pool = [tensor for name, tensor in b.tensors.items() if name != "unused"]
    calls = []
    while len(calls) < count:
        x = rng.choice(pool[-3:] if rng.random() < 0.6 else pool)
        op = rng.choice([*KERNELS, "Relu", "Add"])
        if (drawn := _operands(rng, op, x, [t for t in pool if t.dtype == x.dtype])) is None:
            continue
        reads, attrs = drawn
        name = f"n{len(calls)}"
        writes = [f"{name}.{index}" for index in range(2 if op == "Split" else 1)]
        pool += b.add(lr.make_op(op, **attrs), reads, writes, name=name).writes
        calls.append(Call(name, op, [tensor.name for tensor in reads], writes, attrs))
    outputs = list(dict.fromkeys([pool[-1], *rng.sample(pool, rng.randint(0, 4))]))
    return b.build(*outputs), calls, [tensor.name for tensor in outputs]


def _operands(rng, op, x, others):
    rows, columns = x.shape
    partners = {
        "Add": [t for t in others if t.shape in (x.shape, (1, columns), (rows, 1))],
        "MatMul": [t for t in others if t.shape[0] == columns],
        "Concat": [t for t in others if t.shape[1] == columns],
    }
    if op in partners:
        attrs = {"axis": 0} if op == "Concat" else {}
        return ([x, rng.choice(partners[op])], attrs) if partners[op] else None
    if op == "Split":
        fits = isinstance(columns, int) and columns > 1
        return ([x], {"axis": 1, "split": (1, columns - 1)}) if fits else None
    if op == "Flatten" and len(str(rows * columns)) > 8:
        return None
    attrs = {
        "Cast": {"to": rng.choice(["float16", "int32", "float32"])},
        "Flatten": {"axis": 0},
        "ReduceSum": {"axes": (rng.randrange(2),)},
    }
    return [x], attrs.get(op, {})


def arrays_of(calls, dims):
    arrays = {n: np.zeros([dims.get(s, s) for s in shape], "f4") for n, shape in SOURCES.items()}
    for call in calls:
        result = KERNELS[call.op](*(arrays[name] for name in call.reads), **call.attrs)
        arrays.update(zip(call.writes, result if call.op == "Split" else [result]))
    return arrays


def replay(calls, outputs, dims, static=False, align=1, order=None):
    """The bytes of the weights, and for each call that runs the bytes alive beside them."""
    arrays = arrays_of(calls, dims)
    constants = set(WEIGHTS)
    block_of = {name: name for name in arrays}
    if static:
        calls = _fold(_without_dead(calls, outputs), constants, block_of)
    if order is not None:
        calls = sorted(calls, key=lambda call: order.index(call.name))
    read = {name for call in calls for name in call.reads} | set(outputs)
    weights = {block_of[name] for name in (constants & read if static else constants)}

    def total(blocks):
        return sum(-(-arrays[block].nbytes // align) * align for block in blocks)

    alive = {name for name in SOURCES if name not in constants}
    timeline = {}
    for step, call in enumerate(calls):
        later = {name for other in calls[step + 1 :] for name in other.reads} | set(outputs)
        if static:
            pinned = weights | {block_of[name] for name in alive & later}
            block_of[call.writes[0]] = _home(call, arrays, block_of, pinned)
        alive |= set(call.writes)
        timeline[call.name] = total({block_of[name] for name in alive} - weights)
        alive &= later
    return total(weights), timeline


def _home(call, arrays, block_of, pinned):
    made = arrays[call.writes[0]]
    if call.op in VIEWS:
        return block_of[call.reads[0]]
    for name in call.reads if call.op in ELEMENTWISE else ():
        alike = (arrays[name].shape, arrays[name].itemsize) == (made.shape, made.itemsize)
        if alike and block_of[name] not in pinned:
            return block_of[name]
    return call.writes[0]


def _without_dead(calls, outputs):
    while True:
        wanted = {name for call in calls for name in call.reads} | set(outputs)
        kept = [call for call in calls if wanted & set(call.writes)]
        if len(kept) == len(calls):
            return kept
        calls = kept


def _fold(calls, constants, block_of):
    running = []
    for call in calls:
        if not constants.issuperset(call.reads):
            running.append(call)
            continue
        constants.update(call.writes)
        if call.op in VIEWS:
            block_of[call.writes[0]] = block_of[call.reads[0]]
    return running
