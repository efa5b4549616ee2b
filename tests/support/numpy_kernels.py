"""What each operator of a training graph computes, in float64. Sizes in `attrs` are numbers.

A gradient kernel gets only the tensors that its node reads, so a rule that saves too little fails.
"""

import functools
import zlib

import numpy as np

KERNELS = {}


def kernel(*names):
    def register(function):
        KERNELS.update(dict.fromkeys(names, function))
        return function

    return register


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


UNARY = {
    "Abs": np.abs,
    "Cos": np.cos,
    "Exp": np.exp,
    "Gelu": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    "Log": np.log,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Rsqrt": lambda x: x**-0.5,
    "Sigmoid": sigmoid,
    "Sin": np.sin,
    "Softplus": lambda x: np.log1p(np.exp(x)),
    "Sqrt": np.sqrt,
    "Swish": lambda x: x * sigmoid(x),
    "Tan": np.tan,
    "Tanh": np.tanh,
}
SLOPE_FROM_RESULT = {
    "Exp": lambda y: y,
    "Reciprocal": lambda y: -(y**2),
    "Relu": lambda y: y > 0,
    "Rsqrt": lambda y: -(y**3) / 2,
    "Sigmoid": lambda y: y * (1 - y),
    "Sqrt": lambda y: 0.5 / y,
    "Tan": lambda y: 1 + y**2,
    "Tanh": lambda y: 1 - y**2,
}
PLAIN = UNARY | {
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Equal": np.equal,
    "Where": np.where,
    "MatMul": np.matmul,
    "Linear": lambda x, weight, bias=0: x @ weight.T + bias,
    **dict.fromkeys(("Add", "Sum"), lambda *xs: functools.reduce(np.add, xs)),
    **dict.fromkeys(("Identity", "Copy", "Cast", "Dequantize", "Replicated"), lambda x: x),
}
KERNELS.update({name: lambda _, *xs, f=f: f(*xs) for name, f in PLAIN.items()})
REDUCTIONS = {"ReduceSum": np.sum, "ReduceMean": np.mean, "ReduceMax": np.max, "ReduceMin": np.min}


@kernel("Slope")
def slope(call, grad, known):
    of = call.inner()
    if of.name in SLOPE_FROM_RESULT:
        return grad * SLOPE_FROM_RESULT[of.name](known)
    return grad * (KERNELS[of.name](of, known + 1e-6) - KERNELS[of.name](of, known - 1e-6)) / 2e-6


@kernel("Scale")
def scale(call, x):
    return x * call.get("factor", 1) / call.get("divisor", 1) + call.get("offset", 0)


@kernel("Power")
def power(call, x):
    return x ** call["exponent"]


@kernel("Clip")
def clip(call, x):
    return np.clip(x, call.get("min"), call.get("max"))


@kernel("Masked")
def masked(call, x, mask):
    return np.where(mask == call["keep"], x * call.get("factor", 1), call.get("fill", 0))


@kernel("FusedDropout")
def drop(call, x):
    kept = np.random.default_rng(zlib.crc32(call["seed"].encode())).random(x.shape) >= call["rate"]
    return x * kept / (1 - call["rate"]), kept


@kernel("Einsum")
def einsum(call, *operands):
    return np.einsum(call["equation"], *operands)


@kernel("Gemm")
def gemm(call, a, b, c=0):
    product = (a.T if call.get("transA") else a) @ (b.T if call.get("transB") else b)
    return call.get("alpha", 1) * product + call.get("beta", 1) * c


@kernel(*REDUCTIONS)
def reduce(call, x):
    return REDUCTIONS[call.name](x, axis=call.get("axes"), keepdims=bool(call.get("keepdims", 1)))


@kernel("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(call, x):
    return x.reshape(call.shapes[0])


@kernel("Transpose")
def transpose(call, x):
    return x.transpose(call.get("perm"))


@kernel("Expand")
def expand(call, x):
    return x * np.ones(call["shape"])


def cuts(call, rank):
    found, count = [slice(None)] * rank, len(call["starts"])
    bounds = zip(call["starts"], call["ends"], call.get("steps", [1] * count))
    for axis, bound in zip(call.get("axes", range(count)), bounds):
        found[axis] = slice(*bound)
    return tuple(found)


@kernel("Slice")
def sliced(call, x):
    return x[cuts(call, x.ndim)]


@kernel("SliceGrad")
def slice_grad(call, grad):
    result = np.zeros(call["shape"])
    result[cuts(call.inner(), result.ndim)] = grad
    return result


@kernel("Concat")
def concat(call, *parts):
    return np.concatenate(parts, call["axis"])


@kernel("Split")
def split(call, x):
    return np.split(x, np.cumsum(call["split"])[:-1], call.get("axis", 0))


def causal_mask(tokens, window):
    distance = np.arange(tokens)[:, None] - np.arange(tokens)
    return np.where((distance >= 0) & (distance < (window or tokens)), 0.0, -1e4)


def own_positions(call, count):
    """A rank with a part of the sequence has its own stretch."""
    return (np.arange(count) + call.rank * count) % call.sizes["seq"]


@kernel("Fill")
def fill(call):
    (shape,), value = call.shapes, call["value"]
    if value == "causal":
        return np.broadcast_to(causal_mask(shape[-1], call["window"]), shape)
    if value == "positions":
        return own_positions(call, shape[1])[None]
    if value in ("cos", "sin"):
        positions = own_positions(call, shape[1]) if call.rank else np.arange(shape[1])
        angles = np.outer(positions, 0.7 ** (np.arange(shape[3]) % (shape[3] // 2)))
        return getattr(np, value)(angles).reshape(shape)
    if value in ("below", "not_above"):
        return np.tri(*shape, -(value == "below"), dtype=bool)
    if value == "ones":
        return np.ones(shape)
    return np.zeros(shape, int) if value == "zeros" else np.full(shape, value)


def softmax(x, axis=-1):
    raised = np.exp(x - x.max(axis, keepdims=True))
    return raised / raised.sum(axis, keepdims=True)


@kernel("Softmax", "LogSoftmax", "ScaledSoftmax")
def softmaxes(call, x):
    mask = causal_mask(x.shape[-1], call["window"]) if call.get("causal") else 0
    result = softmax(x * call.get("factor", 1) + mask, call.get("axis", -1))
    return np.log(result) if call.name == "LogSoftmax" else result


@kernel("SoftmaxGrad")
def softmax_grad(call, grad, y):
    of = call.inner()
    axis = of.get("axis", -1)
    if of.name == "LogSoftmax":
        return grad - np.exp(y) * grad.sum(axis, keepdims=True)
    return of.get("factor", 1) * y * (grad - (grad * y).sum(axis, keepdims=True))


@kernel("FusedNorm")
def norm(call, x, weight, bias=None):
    mean = np.zeros(x.shape[:-1]) if bias is None else x.mean(-1)
    centred = x - mean[..., None]
    factor = ((centred**2).mean(-1) + 1e-6) ** -0.5
    result = centred * factor[..., None] * weight
    return (result, factor) if bias is None else (result + bias, factor, mean)


@kernel("FusedNormGrad")
def norm_grad(call, grad, x, weight, factor, mean=None):
    normed = (x if mean is None else x - mean[..., None]) * factor[..., None]
    inner, rows = grad * weight, tuple(range(x.ndim - 1))
    centred = inner if mean is None else inner - inner.mean(-1, keepdims=True)
    to_x = (centred - normed * (inner * normed).mean(-1, keepdims=True)) * factor[..., None]
    return (to_x, (grad * normed).sum(rows), grad.sum(rows))[: len(call.shapes)]


@kernel("Rotate")
def rotate(call, x, cos, sin):
    first, second, rest = np.split(x, [cos.shape[-1] // 2, cos.shape[-1]], -1)
    across = np.concatenate([-second, first], -1) * (-sin if call.get("inverse") else sin)
    return np.concatenate([np.concatenate([first, second], -1) * cos + across, rest], -1)


def own_rows(call, indices, count):
    """One-hot rows, which are zero for an index that another rank owns."""
    first = call.rank * count if call.get("sharded") else 0
    return (indices[..., None] == first + np.arange(count)).astype(float)


@kernel("Embedding", "Unsort")
def rows(call, table, indices):
    return own_rows(call, indices, len(table)) @ table


@kernel("EmbeddingGrad")
def rows_grad(call, grad, indices, *_):
    count, width = call.shapes[0]
    return own_rows(call, indices.ravel(), count).T @ grad.reshape(-1, width)


@kernel("NLLLoss")
def pick_loss(call, scores, labels):
    return -(scores * own_rows(call, labels, scores.shape[-1])).sum() / labels.size


@kernel("NLLLossGrad")
def pick_loss_grad(call, grad, scores, labels):
    return -grad * own_rows(call, labels, scores.shape[-1]) / labels.size


@kernel("CrossEntropy")
def cross_entropy(call, logits, labels):
    probabilities = softmax(logits)
    return pick_loss(call, np.log(probabilities), labels), probabilities


@kernel("CrossEntropyGrad")
def cross_entropy_grad(call, probabilities, labels, grad):
    return grad * (probabilities - own_rows(call, labels, probabilities.shape[-1])) / labels.size


def for_each_head(x, q):
    return np.repeat(x, q.shape[2] // x.shape[2], axis=2)


def raised_scores(call, q, k):
    scores = np.einsum("bshd,bthd->bsht", q, for_each_head(k, q)) / np.sqrt(q.shape[3])
    own = own_positions(call, q.shape[1]) if k.shape[1] > q.shape[1] else slice(None)
    return np.exp(
        scores + (causal_mask(k.shape[1], call["window"])[own, None] if call["causal"] else 0)
    )


@kernel("FlashAttention")
def flash(call, q, k, v, *rest):
    (sinks,) = rest[: len(rest) - call.get("carried", 0)] or [-np.inf]
    raised = raised_scores(call, q, k)
    total = raised.sum(-1) + np.exp(sinks)
    mixed = np.einsum("bsht,bthd->bshd", raised, for_each_head(v, q))
    return mixed / total[..., None], np.log(total)


@kernel("Workspace")
def workspace(call, *inputs):
    """A bucket of gradients, or a sparse index's picks. As a mask, zeros hide no token."""
    if call.shapes[0] == (sum(x.size for x in inputs),):
        return np.concatenate([grad.ravel() for grad in inputs])
    return list(map(np.zeros, call.shapes))


@kernel("FlashAttentionGrad")
def flash_grad(call, grad, mixed, log_total, q, k, v, *sinks):
    sinks = sinks[: len(call.shapes) - 3]

    def over_groups(x):
        return x.reshape(*k.shape[:3], -1, x.shape[3]).sum(3)

    weights = raised_scores(call.inner(), q, k) / np.exp(log_total)[..., None]
    shared = (grad * mixed).sum(-1)
    to_weights = np.einsum("bshd,bthd->bsht", grad, for_each_head(v, q))
    to_scores = weights * (to_weights - shared[..., None]) / np.sqrt(q.shape[3])
    return (
        np.einsum("bsht,bthd->bshd", to_scores, for_each_head(k, q)),
        over_groups(np.einsum("bsht,bshd->bthd", to_scores, q)),
        over_groups(np.einsum("bsht,bshd->bthd", weights, grad)),
        *(-(np.exp(sink - log_total) * shared).sum((0, 1)) for sink in sinks),
    )


@kernel("TopKScores")
def choose(call, scores):
    columns = np.argsort(-scores)[..., : call["count"]]
    return np.take_along_axis(scores, columns, -1), columns


@kernel("GatherElements")
def gather_elements(call, x, columns):
    return np.take_along_axis(x, columns, call["axis"])


@kernel("TopKScoresGrad", "Scatter")
def choose_grad(call, grad, columns):
    result = np.zeros(call.shapes[0])
    np.put_along_axis(result, columns, grad, -1)
    return result


@kernel("SortByExpert")
def sort_by_expert(call, chosen):
    order = np.argsort(chosen.ravel(), kind="stable")
    ends = np.cumsum(np.bincount(chosen.ravel(), minlength=call["experts"]))
    return order // chosen.shape[1], np.argsort(order), chosen.ravel()[order], ends


def owners(ends):
    return np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))


@kernel("GroupedLinear")
def grouped(call, x, weights, ends):
    return np.einsum("rk,rnk->rn", x, weights[owners(ends)])


@kernel("GroupedLinearGrad")
def grouped_grad(call, grad, other, ends):
    if call["index"] == 0:
        return np.einsum("rn,rnk->rk", grad, other[owners(ends)])
    return np.einsum("re,rn,rk->enk", np.eye(len(ends))[owners(ends)], grad, other)


@kernel("GatedActivation")
def gated_activation(call, x):
    gate, value = np.split(x, 2, -1)
    return gate * sigmoid(gate) * value


@kernel("GatedActivationGrad")
def gated_activation_grad(call, grad, x):
    gate, value = np.split(x, 2, -1)
    slope = sigmoid(gate) * (1 + gate * (1 - sigmoid(gate)))
    return np.concatenate([grad * value * slope, grad * gate * sigmoid(gate)], -1)


@kernel("LinearCrossEntropy")
def linear_cross_entropy(call, x, weight, labels):
    loss, probabilities = cross_entropy(call, x @ weight.T, labels)
    to_logits = cross_entropy_grad(call, probabilities, labels, 1.0)
    grads = [to_logits @ weight, np.einsum("bsv,bsh->vh", to_logits, x)]
    return loss, *grads[: len(call.shapes) - 2], np.zeros(call.shapes[-1])


@kernel("Transfer")
def transfer(call, *tensors):
    return tensors


@kernel("Release")
def release(call, *tensors):
    return [np.zeros(shape) for shape in call.shapes]
