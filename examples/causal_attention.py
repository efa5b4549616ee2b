"""Causal attention four ways, and the memory that each needs.

    python examples/causal_attention.py

Queries, keys and values arrive packed as 3 x G x L x D: G is batch times heads, L the sequence
and D a head's width. An accelerator kernel reads them where they lie, keeps one L x L mask, and
turns one G x L x L buffer of scores into probabilities in place.
"""

import math
from dataclasses import dataclass
from typing import Literal

import liverange as lr

Variant = Literal["in place", "out of place", "saves probabilities", "flash"]
VARIANTS: tuple[Variant, ...] = ("in place", "out of place", "saves probabilities", "flash")
G, L, D = 32, 4096, 64


@dataclass
class Layer:
    """What the forward pass of one layer leaves for the backward pass."""

    qkv: lr.Operand
    out: lr.Operand
    saved: lr.Operand | None = None


class Attention:
    """Builds layers that share one mask. `i` counts queries and `j` keys."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.g = g = lr.EinsumBuilder(f"causal attention, {variant}", dtype="bf16")
        g.dims(G=G, L=L, D=D)
        g.axes(part=3, i="L", j="L")
        if variant != "flash":
            (self.mask,) = g.kernel(to={"mask": "i j"}, dtypes={"mask": "bool"})

    def forward(self, name: str) -> Layer:
        g, qkv = self.g, self.g.input(f"{name}.qkv", "part G i D")
        if self.variant == "flash":  # Tiles of scores stay on the chip. A row leaves one number.
            out, lse = f"{name}.out", f"{name}.lse"
            return Layer(qkv, *g.kernel(qkv, to={out: "G i D", lse: "G i"}, dtypes={lse: "fp32"}))
        p = self.probabilities(qkv)
        result = g.einsum(p, qkv["2 G j D"], to="G i D", name=f"{name}.out")
        return Layer(qkv, result, p if self.variant == "saves probabilities" else None)

    def backward(self, name: str, layer: Layer) -> tuple[lr.Operand, ...]:
        """The gradients of the queries, the keys and the values."""
        g, qkv, d_out = self.g, layer.qkv, self.g.input(f"{name}.d_out", "G i D")
        if self.variant == "flash" and layer.saved:
            results = {f"{name}.d_{part}": "G i D" for part in "qkv"}
            return g.kernel(qkv, layer.out, layer.saved, d_out, to=results)
        p = layer.saved or self.probabilities(qkv)
        d_v = g.einsum(p, d_out, to="G j D", name=f"{name}.d_v")
        d_p = g.einsum(d_out, qkv["2 G j D"], to="G i j")
        d_p = self.update("sub", d_p, g.einsum(p, d_p, to="G i"))
        d_scores = self.update("mul", self.update("mul", d_p, p), 1 / math.sqrt(D))
        d_q = g.einsum(d_scores, qkv["1 G j D"], to="G i D", name=f"{name}.d_q")
        d_k = g.einsum(d_scores, qkv["0 G i D"], to="G j D", name=f"{name}.d_k")
        return d_q, d_k, d_v

    def probabilities(self, qkv: lr.Operand) -> lr.Operand:
        g = self.g
        scores = g.einsum(qkv["0 G i D"], qkv["1 G j D"], to="G i j")
        scores = self.update("mul", scores, 1 / math.sqrt(D))
        scores = g.map("where", self.mask, scores, -math.inf, into=self.place(scores))
        scores = self.update("sub", scores, g.reduce("max", scores, to="G i"))
        scores = self.update("exp", scores)
        return self.update("div", scores, g.reduce("sum", scores, to="G i"))

    def update(self, function: str, x: lr.Operand, *others: lr.Operand | float) -> lr.Operand:
        return self.g.map(function, x, *others, into=self.place(x))

    def place(self, x: lr.Operand) -> lr.Operand | None:
        return None if self.variant == "out of place" else x


def causal_attention(variant: Variant, *, backward: bool = False, layers: int = 1) -> lr.Graph:
    """Every layer's forward pass, and then, if asked, their backward passes in reverse."""
    attention = Attention(variant)
    done = {f"layer{n}": attention.forward(f"layer{n}") for n in range(layers)}
    outputs = [layer.out for layer in done.values()]
    for name in reversed(done) if backward else ():
        outputs += attention.backward(name, done[name])
    return attention.g.build(*outputs)


def peak_bytes(graph: lr.Graph, **dims: int) -> int:
    # This target writes in place only where the program says so. `static` would do it unasked.
    return lr.plan(graph, dims, target="pytorch").peak_bytes or 0


def main() -> None:
    print(f"Peak MiB at G={G}, L={L}, D={D} in bf16. Scores take {G * L * L * 2 / 2**20:,.0f}.\n")
    print(f"{'':20}{'forward':>12}{'with backward':>16}{'12 layers':>12}")
    for variant in VARIANTS:
        forward, both, deep = (
            peak_bytes(causal_attention(variant, backward=backward, layers=layers)) / 2**20
            for backward, layers in ((False, 1), (True, 1), (True, 12))
        )
        print(f"{variant:20}{forward:>12,.1f}{both:>16,.1f}{deep:>12,.1f}")


if __name__ == "__main__":
    main()
