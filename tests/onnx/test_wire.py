"""The wire-level reader against onnx.load, on random models and on damaged files."""

import io
import math
import random

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from liverange.frontends.onnx.reader import read_model
from liverange.frontends.onnx.wire import SHORT_MESSAGE_BYTES, strip_weights
from liverange.support.errors import FileError, LimitError

PAYLOADS = (
    *("raw_data", "float_data", "int32_data", "string_data"),
    *("int64_data", "double_data", "uint64_data"),
)
SHAPES = ([], [0, 5000], [3], [1024], [32, 32], [1025], [2, 3, 900], [1, 1, 6000])


def random_tensor(rng):
    shape = rng.choice(SHAPES)
    name = rng.choice(["w", "größe", "n" * 200])
    if rng.random() < 0.1:
        return helper.make_tensor(name, TensorProto.STRING, shape, [b"ab"] * math.prod(shape))
    array = np.arange(math.prod(shape)).reshape(shape)
    array = array.astype(rng.choice(["f4", "f8", "i1", "i4", "i8", "u8", "c16"]))
    if rng.random() < 0.5:
        return numpy_helper.from_array(array, name)
    return helper.make_tensor(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape, array)


def random_sparse(rng):
    return helper.make_sparse_tensor(random_tensor(rng), random_tensor(rng), [100, 100])


def random_node(rng, depth):
    makers = [random_tensor, random_sparse, lambda rng: rng.random(), lambda rng: -7]
    if depth:
        makers.append(lambda rng: random_graph(rng, depth - 1))
    attributes = {}
    for index in range(rng.randrange(3)):
        make = rng.choice(makers)
        attributes[f"a{index}"] = make(rng) if rng.random() < 0.7 else [make(rng), make(rng)]
    return helper.make_node(
        "Op", ["x"], ["y"], doc_string="d" * rng.choice([0, 5000]), **attributes
    )


def random_graph(rng, depth):
    return helper.make_graph(
        [random_node(rng, depth) for _ in range(rng.randrange(4))],
        "g",
        [helper.make_tensor_value_info("x", 1, ["batch", 3])],
        [],
        [random_tensor(rng) for _ in range(rng.randrange(3))],
        sparse_initializer=[random_sparse(rng) for _ in range(rng.randrange(2))],
    )


def random_model(rng):
    model = helper.make_model(random_graph(rng, depth=2))
    if rng.random() < 0.4:
        function = model.functions.add(name="f", node=[random_node(rng, 1)])
        function.attribute_proto.append(helper.make_attribute("default", random_tensor(rng)))
    if rng.random() < 0.2:
        model.training_info.add(initialization=random_graph(rng, 0), algorithm=random_graph(rng, 0))
    return model


def tensors(message):
    """Every tensor in a message, found by reflection and not by the reader's table of fields."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from tensors(child)


def without_large_payloads(model):
    for tensor in tensors(model):
        if math.prod(dim % 2**64 for dim in tensor.dims) > 1024:
            for name in PAYLOADS:
                tensor.ClearField(name)
    return model


@pytest.mark.parametrize("seed", range(30))
def test_only_large_payloads_are_lost(seed, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(random_model(random.Random(seed)), path)
    expected = without_large_payloads(onnx.load(path))

    with open(path, "rb") as file:
        assert onnx.load_from_string(strip_weights(file, short=0)) == expected
    slim = read_model(path)
    large = [tensor for tensor in tensors(slim) if math.prod(tensor.dims) > 1024]
    assert all(tensor.ByteSize() <= SHORT_MESSAGE_BYTES for tensor in large)
    assert without_large_payloads(slim) == expected


def mutate(data, rng):
    data = bytearray(data)
    # Most of a file is payload, so aim at the bytes around a name, where tags and lengths lie.
    names = [at for at in range(len(data) - 1) if data[at : at + 2] in (b"\x01w", b"Op", b"a0")]
    at = rng.choice(names or [0]) + rng.randrange(-12, 12)
    at = min(max(at, 1), len(data) - 1)
    match rng.randrange(4):
        case 0:
            del data[at:]
        case 1:
            data[at] ^= 1 << rng.randrange(8)
        case 2:
            data[at] = rng.randrange(256)
        case 3:
            data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
    return bytes(data)


def test_a_damaged_file_is_refused_or_read_as_onnx_reads_it(tmp_path):
    rng, path = random.Random(0), tmp_path / "model.onnx"
    models = (random_model(rng).SerializeToString() for _ in range(60))
    outcomes = {"refused": 0, "read": 0}
    for data in [data for data in models if 5000 < len(data) < 40_000][:4]:
        for _ in range(40):
            path.write_bytes(mutate(data, rng))
            try:
                expected = onnx.load(path, load_external_data=False)
            except DecodeError:
                with pytest.raises(FileError):
                    read_model(path)
                outcomes["refused"] += 1
            else:
                assert without_large_payloads(read_model(path)) == without_large_payloads(expected)
                outcomes["read"] += 1
    assert min(outcomes.values()) > 10


class CountingFile(io.BytesIO):
    bytes_read = 0

    def read(self, size=-1):
        data = super().read(size)
        self.bytes_read += len(data)
        return data


def test_weights_are_not_read_even_inside_a_subgraph():
    weight = numpy_helper.from_array(np.zeros(5_000_000, np.float32), "w")
    branch = helper.make_graph([helper.make_node("Constant", [], ["c"], value=weight)], "b", [], [])
    node = helper.make_node("If", ["flag"], ["y"], then_branch=branch)
    model = helper.make_model(helper.make_graph([node], "g", [], [], [weight]))
    file = CountingFile(model.SerializeToString())
    assert len(strip_weights(file)) < 200
    assert file.bytes_read < 500_000


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, body):
    return varint(number << 3 | 2) + varint(len(body)) + body


def test_packed_dimensions_may_follow_the_payload():
    small, large = (field(9, bytes(8 * n)) + field(1, varint(n)) for n in (1000, 2000))
    data = field(7, field(5, small) + field(5, large))
    kept, stripped = onnx.load_from_string(strip_weights(io.BytesIO(data))).graph.initializer
    assert (kept.dims, len(kept.raw_data)) == ([1000], 8000)
    assert (stripped.dims, len(stripped.raw_data)) == ([2000], 0)


def test_a_file_above_protobufs_two_gigabytes(tmp_path):
    size = 3 * 2**30
    tensor = TensorProto(name="w", dims=[size], data_type=TensorProto.UINT8).SerializeToString()
    head = tensor + varint(9 << 3 | 2) + varint(size)
    for number in (5, 7):
        head = varint(number << 3 | 2) + varint(len(head) + size) + head
    with open(tmp_path / "big.onnx", "wb") as file:
        file.write(b"\x08\x09" + head)
        file.truncate(file.tell() + size)  # A hole: it takes no room on the disk.
    assert read_model(tmp_path / "big.onnx").graph.initializer[0].dims == [size]


@pytest.mark.parametrize("depth", [40, 3000])
def test_deep_nesting_is_a_limit_and_not_damage(depth, tmp_path):
    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))
    (tmp_path / "deep.onnx").write_bytes(b"\x08\x09" + field(7, graph))
    with pytest.raises(LimitError, match="nests subgraphs"):
        read_model(tmp_path / "deep.onnx")
