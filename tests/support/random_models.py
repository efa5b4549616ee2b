"""Random ONNX graphs whose sizes follow from two dimensions, and what onnxruntime makes of them."""

import numpy as np
import onnx

from support.operators import REFUSALS, session_of, text_model

END = 2**63 - 1


class Drawing:
    """Each step takes a float[1, 1, length] and gives another."""

    def __init__(self, rng):
        self.rng, self.lines = rng, []

    def node(self, op, *inputs):
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {op}({', '.join(inputs)})")
        return name

    def ints(self, *values):
        return self.node(f"Constant<value_ints={list(values)}>")

    def floats(self, *values):
        return self.node(f"Constant<value_floats={[float(value) for value in values]}>")

    def length(self, x):
        return self.node("Shape<start=2>", x)

    def real_length(self, x):
        return self.node("Cast<to=1>", self.length(x))

    def filled(self, length):
        return self.node("ConstantOfShape", self.node("Concat<axis=0>", self.ints(1, 1), length))

    def rounded(self, real):
        whole = self.node(self.rng.choice(["Floor", "Ceil", "Round", "Identity"]), real)
        return self.filled(self.node("Cast<to=7>", whole))

    def cut(self, x, start, end, step=1):
        return self.node("Slice", x, *map(self.ints, (start, end, 2, step)))

    def sliced(self, x):
        start, end = self.rng.choice([0, 1, 3, -20, -5]), self.rng.choice([END, END, -1, -4, 30])
        return self.cut(x, start, end, self.rng.choice([1, 1, 1, 2]))

    def differences(self, x):
        for _ in range(self.rng.choice([1, 7])):
            x = self.node("Sub", self.cut(x, 1, END), self.cut(x, 0, -1))
        return x

    def filled_out(self, x):
        """onnxruntime's windows and resizes have rules of their own for an empty input."""
        return self.node("Pad", x, self.ints(0, 0, 0, 0, 0, 1))

    def pooled(self, x):
        kernel, stride, ceil = (self.rng.randint(*ends) for ends in ((2, 5), (1, 3), (0, 1)))
        attrs = f"kernel_shape=[{kernel}], strides=[{stride}], ceil_mode={ceil}"
        return self.node(f"MaxPool<{attrs}>", self.filled_out(x))

    def resized(self, x):
        scale = self.rng.choice([0.3, 0.53, 0.625, 0.7, 1.1, 2])
        return self.node("Resize", self.filled_out(x), "", self.floats(1, 1, scale))

    def joined(self, x):
        for _ in range(self.rng.choice([1, 9])):
            third = self.cut(x, 0, END, 3)
            x = self.node("Concat<axis=2>", third, self.cut(x, 1, END, 2))
        return x

    def scaled(self, x):
        by = self.floats(self.rng.choice([0.1, 0.3, 0.7, 1.5]))
        return self.rounded(self.node(self.rng.choice(["Mul", "Div"]), self.real_length(x), by))

    def to_a_short_side(self, x):
        own, other = self.real_length(self.filled_out(x)), self.real_length("y")
        scale = self.node(
            "Div", self.floats(self.rng.choice([7, 25])), self.node("Min", own, other)
        )
        return self.rounded(self.node("Mul", self.rng.choice([own, other]), scale))

    def narrowed(self, x):
        to, times = self.rng.choice([(2, 9), (3, 5), (10, 97), (16, 13)])
        wide = self.node("Mul", self.node("Min", self.length(x), self.ints(600)), self.ints(times))
        back = self.node("Cast<to=7>", self.node(f"Cast<to={to}>", wide))
        return self.filled(self.node("Mod", back, self.ints(41)))

    def regrouped(self, x):
        """An entry that is 0 or -1 at some sizes."""
        entry = self.node("Div", self.length(x), self.ints(self.rng.choice([2, 5])))
        entry = self.node("Sub", entry, self.ints(self.rng.randint(0, 1)))
        rest = self.ints(self.rng.choice([-1, -1, 2]))
        grouped = self.node("Reshape", x, self.node("Concat<axis=0>", entry, self.ints(1), rest))
        return self.node("Reshape<allowzero=1>", grouped, self.node("Shape", x))

    def squared(self, x):
        side = self.node("Cast<to=7>", self.node("Sqrt", self.real_length(x)))
        square = self.node("Reshape", x, self.node("Concat<axis=0>", self.ints(1), side, side))
        return self.node("ReduceMax", square, self.ints(1))

    def computed(self, x):
        """A size that passes through operators which exporters seldom use for one."""
        both = self.node("Concat<axis=0>", self.length(x), self.length("y"))
        match self.rng.randrange(5):
            case 0:
                row = self.node("Unsqueeze", both, self.ints(0))
                size = self.node("MatMul", row, self.ints(1, 2))
            case 1:
                larger = self.node("Equal", both, self.node("ReduceMax", both))
                kept = self.node("Compress", both, larger)
                size = self.node("ReduceSum", kept)
            case 2:
                hot = self.node("OneHot", self.ints(-2), self.ints(2), self.ints(1, 2))
                size = self.node("ReduceSum<keepdims=0>", self.node("Mul", hot, both), self.ints(1))
            case 3:
                size = self.node("Gather", both, self.node("ArgMin", both))
            case _:
                up = self.node("Add", self.length(x), self.ints(7))
                size = self.node("BitwiseAnd", up, self.ints(self.rng.choice([-8, 15, 21])))
        return self.filled(size)

    def repeated(self, x):
        return self.node("Tile", x, self.ints(1, 1, self.rng.randint(2, 3)))


STEPS = [
    *(Drawing.sliced, Drawing.differences, Drawing.pooled, Drawing.resized, Drawing.joined),
    *(Drawing.scaled, Drawing.to_a_short_side, Drawing.narrowed, Drawing.regrouped),
    *(Drawing.squared, Drawing.computed, Drawing.repeated),
]


def random_model(rng):
    drawing, x = Drawing(rng), "x"
    for step in rng.choices(STEPS, k=rng.randint(1, 4)):
        x = step(drawing, x)
    model = text_model("(float[1, 1, n] x, float[1, 1, m] y)", "\n".join(drawing.lines))
    model.graph.output.add(name=x)
    return model


class Runner:
    def __init__(self, model):
        self.graph = model.graph
        exposed = onnx.ModelProto.FromString(model.SerializeToString())
        # numpy has no bfloat16, so the result of such a cast is not fetched.
        casts = (n for n in model.graph.node if n.op_type == "Cast" and n.attribute[0].i == 16)
        self.unfetched = {node.output[0]: node.input[0] for node in casts}
        self.names = [n.output[0] for n in model.graph.node if n.output[0] not in self.unfetched]
        del exposed.graph.output[:]
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.names)
        self.session = session_of(exposed)

    def tensors(self, n, m):
        """Every tensor of a run, or None if onnxruntime refuses these sizes."""
        feeds = {"x": np.ones((1, 1, n), np.float32), "y": np.ones((1, 1, m), np.float32)}
        try:
            made = dict(zip(self.names, self.session.run(None, feeds)))
        except REFUSALS:
            return None
        halves = {name: made[source].astype(np.uint16) for name, source in self.unfetched.items()}
        return feeds | made | halves

    def peak(self, tensors):
        """With constants throughout, and any other tensor from its maker to its last reader."""
        nodes, end = self.graph.node, len(self.graph.node) - 1
        first = {"x": 0, "y": 0} | {node.output[0]: step for step, node in enumerate(nodes)}
        last = first | {name: step for step, node in enumerate(nodes) for name in node.input}
        last[self.graph.output[0].name] = end
        for name in (node.output[0] for node in nodes if node.op_type == "Constant"):
            first[name], last[name] = 0, end
        change = np.zeros(end + 2, np.int64)
        for name, array in tensors.items():
            change[first[name]] += array.nbytes
            change[last[name] + 1] -= array.nbytes
        return int(change.cumsum().max())
