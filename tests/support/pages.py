"""Small models for the tests of the HTML report, and a result of every command."""

import base64
import gzip
import json
import re
from pathlib import Path

import numpy as np
from onnx import numpy_helper

import liverange as lr
from liverange.ir.symbolic.dims import symbol

from support.onnx_text import model_of
from support.textbook import TENSORS_ONLY

EXAMPLES = Path(__file__).parents[2] / "examples"
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "vocab_size": 4000,
    "max_position_embeddings": 512,
}
HOSTILE = (
    "</script><script>document.title='run'</script>",
    "<img src=x onerror=\"document.title='run'\">",
    "<!--<script>",
    "\"'&amp;{{ 7*7 }}${7*7}",
    "__proto__",
)


def branches():
    """Two wide branches, so that order matters."""
    b = lr.GraphBuilder("branches")
    x = b.input("x", ["batch", 8])
    wide = [b.apply("MatMul", x, b.weight(f"up{i}", [8, 512 >> i])) for i in range(2)]
    ends = [b.apply("MatMul", t, b.weight(f"down{i}", [512 >> i, 8])) for i, t in enumerate(wide)]
    return b.build(b.apply("Add", *ends))


def with_cache():
    """It needs `total == past + seq`."""
    b = lr.GraphBuilder("cache")
    joined = [b.input("past_keys", ["past", 16]), b.input("keys", ["seq", 16])]
    keys = b.apply(lr.make_op("Concat", axis=0), *joined)
    return b.build(b.apply("MatMul", b.input("mask", [2, "total"]), keys))


def windowed():
    """It needs a length that is a multiple of 7."""
    return model_of("""g (float[length, 4] x) => (float[?, ?, ?] y) {
        shape = Constant<value = int64[3] {-1, 7, 4}>()
        windows = Reshape(x, shape)
        y = Softmax(windows)
    }""")


def decoder():
    """An ONNX model with a cache, which may be empty."""
    return model_of("""g (float[past, 16] cache, float[seq, 16] x) => (float[?, ?] y) {
        keys = Concat<axis = 0>(cache, x)
        turned = Transpose(keys)
        y = MatMul(x, turned)
    }""")


def feed_forward():
    """Its wide intermediates can be computed a few rows at a time."""
    model = model_of("""g (float[rows, 16] x) => (float[rows, 16] y) {
        wide = MatMul(x, up)
        gated = Softmax(wide)
        y = MatMul(gated, down)
    }""")
    for name, shape in (("up", (16, 1024)), ("down", (1024, 16))):
        values = np.random.default_rng(0).random(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def unet():
    """Three times down and up again, so the height must be a multiple of 8."""
    return model_of("""g (float[1, 2, height, 8] x) => (float[?, ?, ?, ?] y) {
        scales = Constant<value = float[4] {1, 1, 8, 8}>()
        low = MaxPool<kernel_shape = [8, 8], strides = [8, 8]>(x)
        high = Resize(low, , scales)
        y = Concat<axis = 1>(x, high)
    }""")


def with_unknown():
    return model_of("g (float[n, 3] x) => (float[?] y) { r = Relu(x) y = com.example.Odd(r) }")


def with_nonzero():
    return model_of("g (float[n, 3] x) => (int64[?, ?] y) { r = Relu(x) y = NonZero(r) }")


def of_size(size):
    """One input of so many bytes, given `a` and `b`, beside one that names both."""
    b = lr.GraphBuilder("sized")
    a, other = symbol("a"), symbol("b")
    inputs = [b.input("both", [a, other], "uint8"), b.input("x", [size(a, other)], "uint8")]
    return b.build(*inputs)


def named(name):
    """The name stands wherever a model can put one."""
    b = lr.GraphBuilder(name)
    b.scope = name
    x = b.input(f"in {name}", [name, 4])
    product = b.add("MatMul", [x, b.weight(f"w {name}", [4, 64])], [name], name=name)
    return b.build(b.apply("Softmax", product.writes[0]))


def phase_file(tenant="engine", phase="rollout", **more):
    sizes = {"model": "gpt2", "set": {"n_layer": 1}, "batch": 2, "seq": 64}
    return {
        "tenants": {tenant: {"serve": sizes}, "trainer": {"train": sizes}},
        "phases": [
            {"name": phase, "run": tenant, "seconds": 6},
            {"name": "learn", "run": "trainer", "seconds": 3},
        ],
        **more,
    }


RESULTS = {
    "analyze": lambda: lr.plan(
        EXAMPLES / "encoder.onnx", {"batch": 8, "seq": 512}, budget="1GiB", target="static"
    ),
    "compare": lambda: lr.compare(EXAMPLES / "low_rank.einsum", budget="1GiB"),
    "pack": lambda: lr.pack(branches(), {"batch": 16}, capacity="64KiB"),
    "train": lambda: lr.train(
        LLAMA, batch=2, seq=64, pp=2, microbatches=2, budget="16MiB", **TENSORS_ONLY
    ),
    "serve": lambda: lr.serve(LLAMA, batch=2, seq=64, budget="4MiB", **TENSORS_ONLY),
    "phases": lambda: lr.phases(phase_file(budget="4GiB", bandwidth="1GB/s")),
    "check": lambda: lr.check(LLAMA, batch=2, seq=64),
    "fit": lambda: lr.fit(LLAMA, seq=64, budget="16MiB", devices=2, global_batch=8, **TENSORS_ONLY),
    "diff": lambda: lr.diff(LLAMA, LLAMA | {"hidden_size": 256}, dims={"batch": 2, "seq": 64}),
}


def html_of(result, folder):
    result.write_html(folder / "page.html")
    return (folder / "page.html").read_text("utf-8")


def data_of(html):
    packed = re.search(r'<script id="data"[^>]*>([^<]*)<', html)[1]
    is_plain = packed.startswith("{")
    return json.loads(packed if is_plain else gzip.decompress(base64.b64decode(packed)))
