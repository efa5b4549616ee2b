"""The recurrent kernels in numpy: a token at a time, as the papers state them."""

import numpy as np

from support.numpy_kernels import KERNELS, kernel, sigmoid

RECURRENCES = {}


def recurrence(name):
    """What the kernel saves or holds besides its result is no concern of these tests."""

    def register(function):
        RECURRENCES[name] = function
        KERNELS[name] = lambda call, *xs: [function(call, *xs), *map(np.zeros, call.shapes[1:])]
        return function

    return register


@kernel("RecurrenceGrad")
def recurrence_grad(call, grad, *given):
    """By a complex step in each input value, which is exact to rounding."""
    inputs, of = [x.astype(complex) for x in given[: call["inputs"]]], call.inner()
    grads = list(map(np.zeros, call.shapes))
    for x, found in zip(inputs, grads):
        for place in np.ndindex(x.shape):
            x[place] += 1e-30j
            found[place] = (RECURRENCES[of.name](of, *inputs).imag * grad).sum() * 1e30
            x[place] = x[place].real
    return grads


@recurrence("CausalConv")
def causal_conv(call, x, weight, bias=0):
    width, tokens = weight.shape[1], x.shape[1]
    padded = np.concatenate([np.zeros((len(x), width - 1, x.shape[2])), x], 1)
    y = sum(padded[:, i : i + tokens] * weight[:, i] for i in range(width)) + bias
    return y * sigmoid(y) if call["activates"] else y


@recurrence("DeltaRule")
def delta_rule(call, q, k, v, log_decay, rate):
    times = v.shape[2] // k.shape[2]
    q, k = (np.repeat(x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6), times, 2) for x in (q, k))
    state, results = np.zeros((len(v), v.shape[2], k.shape[3], v.shape[3])), []
    for t in range(v.shape[1]):
        state = state * np.exp(log_decay[:, t, :, None, None])
        error = v[:, t] - (k[:, t, :, :, None] * state).sum(2)
        state = state + k[:, t, :, :, None] * (rate[:, t, :, None] * error)[:, :, None]
        results.append((q[:, t, :, :, None] * state).sum(2) / np.sqrt(k.shape[3]))
    return np.stack(results, 1)


@recurrence("DeltaChunks")
def delta_chunks(call, q, k, values, corrections, within, decay):
    state, results = np.zeros((*q.shape[:2], k.shape[4], values.shape[4])), []
    for c in range(q.shape[2]):
        new = values[:, :, c] - corrections[:, :, c] @ state
        results.append(q[:, :, c] @ state + within[:, :, c] @ new)
        state = state * decay[:, :, c] + k[:, :, c].swapaxes(2, 3) @ new
    return np.stack(results, 2)


@recurrence("SelectiveScan")
def selective_scan(call, x, step, decay, b, c, skip):
    b, c = (np.repeat(each, x.shape[2] // b.shape[2], 2) for each in (b, c))
    state, results = 0, []
    for t in range(x.shape[1]):
        added = (step[:, t, :, None] * x[:, t])[..., None] * b[:, t, :, None]
        state = np.exp(step[:, t] * decay)[..., None, None] * state + added
        results.append((state * c[:, t, :, None]).sum(3) + skip[:, None] * x[:, t])
    return np.stack(results, 1)


@kernel("RunningSum")
def running_sum(call, x):
    turned = (lambda y: np.flip(y, call["axis"])) if call.get("reverse") else (lambda y: y)
    return turned(np.cumsum(turned(x), call["axis"]))


@kernel("ZeroPad", "Unpad")
def resized(call, x):
    result = np.zeros(call.shapes[0])
    common = tuple(slice(min(sizes)) for sizes in zip(x.shape, result.shape))
    result[common] = x[common]
    return result


@kernel("SolveLower")
def solve_lower(call, a, b):
    system = np.tril(a, -1) + np.eye(a.shape[-1])
    return np.linalg.solve(system.swapaxes(-1, -2) if call.get("transposed") else system, b)


@kernel("BelowDiagonal")
def below_diagonal(call, x):
    return np.tril(x, -1)
