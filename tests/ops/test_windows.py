"""Convolutions, poolings and resampling, with drawn attributes, against onnxruntime."""

import random

import numpy as np
import pytest

from support.operators import case, check, conflict, floats, flops, inferred, ints, ones

LENGTHS = [{"b": 1, "n": n} for n in (*range(1, 14), 40, 41)]
IMAGE = "float[b,4,n,m]"


def drawn_window(seed, dilated=True):
    rng = random.Random(seed)
    kernel = rng.randint(1, 5)
    attrs = {"kernel_shape": [kernel], "strides": [rng.randint(1, 4)]}
    mode = rng.choice(["NOTSET"] * 4 + ["VALID", "SAME_UPPER", "SAME_LOWER"])
    if mode == "NOTSET":
        attrs["pads"] = [rng.randrange(kernel), rng.randrange(kernel)]
    else:
        attrs["auto_pad"] = mode
    if dilated and not mode.startswith("SAME"):
        attrs["dilations"] = [rng.randint(1, 3)]
    return rng, kernel, attrs


@pytest.mark.parametrize("seed", range(40))
def test_convolution(seed):
    _, kernel, attrs = drawn_window(seed)
    check("Conv", "float[b,4,n]", ones(6, 2, kernel), group=2, bindings=LENGTHS, **attrs)


@pytest.mark.parametrize("seed", range(40))
def test_transposed_convolution(seed):
    rng, kernel, attrs = drawn_window(seed)
    attrs["output_padding"] = [rng.randrange(attrs["strides"][0])]
    check("ConvTranspose", "float[b,4,n]", ones(4, 3, kernel), group=2, bindings=LENGTHS, **attrs)


@pytest.mark.parametrize("seed", range(120))
def test_pooling(seed):
    op, opset = [("MaxPool", 12), ("AveragePool", 11), ("AveragePool", 19), ("LpPool", 18)][
        seed % 4
    ]
    rng, kernel, attrs = drawn_window(seed, dilated=opset != 11)
    attrs |= {"ceil_mode": rng.randint(0, 1), "outputs": 1 + (op == "MaxPool") * rng.randint(0, 1)}
    reach = (kernel - 1) * attrs.get("dilations", [1])[0] + 1
    attrs["strides"] = (
        [min(attrs["strides"][0], kernel)] if "auto_pad" in attrs else attrs["strides"]
    )
    fitting = [dims for dims in LENGTHS if dims["n"] + sum(attrs.get("pads", ())) >= reach]
    check(op, "float[b,2,n]", opset=opset, bindings=fitting, **attrs)


@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize("length", range(4, 9))
def test_pooling_an_input_smaller_than_the_window(length, ceil_mode):
    check("MaxPool", f"float[b,1,{length}]", kernel_shape=[9], strides=[3], ceil_mode=ceil_mode)


@pytest.mark.parametrize("scale", [0.1, 0.25, 1 / 3, 0.6, 0.7, 1.1, 1.5, 2.0, 2.7])
def test_resize_by_a_scale(scale):
    lengths = [{"n": n} for n in range(1, 101)]
    check("Resize", "float[1,1,n]", None, floats(1, 1, scale), bindings=lengths)


def test_a_known_size_is_scaled_in_float32():
    graph = check("Resize", "float[1,1,82]", None, floats(1, 1, 1 / 41))
    assert graph.nodes[0].writes[0].shape == (1, 1, 1)


BYTE, UNIT = np.uint8(0), np.float32(1)
QUANTISED = ("uint8[b,4,n,m]", UNIT, BYTE)
FILTERS = (ones(6, 4, 3, 3, dtype=np.uint8), UNIT, BYTE, UNIT, BYTE)
PADDED = {"pads": [1, 1, 1, 1], "strides": [2, 3]}
POOLED = {"kernel_shape": [3, 3], **PADDED}
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize"}


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        case("Conv", "float[b,2,n,m,3]", ones(5, 2, 1, 3, 2), ones(5), strides=[2, 1, 1]),
        case("ConvInteger", QUANTISED[0], FILTERS[0], **PADDED),
        case("QLinearConv", *QUANTISED, *FILTERS, **PADDED),
        case("com.microsoft.QLinearConv", "uint8[b,n,m,4]", UNIT, BYTE, *FILTERS, channels_last=1),
        case("com.microsoft.FusedConv", IMAGE, ones(6, 4, 3, 3), activation="Relu", **PADDED),
        case(
            "ConvTranspose", "float[b,4,3,3]", ones(4, 2, 3, 3), strides=[2, 2], output_shape=[8, 7]
        ),
        case(
            "com.microsoft.ConvTransposeWithDynamicPads",
            IMAGE,
            ones(4, 2, 3, 3),
            ints(1, 0, 1, 1),
        ),
        case(
            "com.microsoft.CausalConvWithState",
            "float[b,4,n]",
            ones(4, 1, 3),
            dilation=2,
            outputs=2,
        ),
        case("com.microsoft.NhwcMaxPool", "uint8[b,n,m,4]", **POOLED),
        case("com.microsoft.QLinearAveragePool", *QUANTISED, UNIT, BYTE, **POOLED),
        case("com.microsoft.QLinearGlobalAveragePool", *QUANTISED, UNIT, BYTE, channels_last=1),
        case("GlobalAveragePool", IMAGE),
        case("GlobalMaxPool", "float[b,3,n]"),
        case("GlobalLpPool", IMAGE),
        case("MaxUnpool", IMAGE, "int64[b,4,n,m]", kernel_shape=[2, 3], strides=[2, 2]),
        case("Col2Im", "float[b,12,20]", ints(5, 6), ints(2, 2)),
        case("RoiAlign", IMAGE, ones(3, 4), ints(0, 0, 0), output_height=2, output_width=5),
        case("MaxRoiPool", IMAGE, 0 * ones(3, 5), pooled_shape=[2, 5]),
        case("Resize", IMAGE, floats(1, 1, 2, 0.5), opset=10),
        case("Resize", IMAGE, floats(), floats(1, 1, 2, 1.5), opset=11),
        case("Resize", "float[1,4,n,m]", floats(), floats(), ints(1, 4, 9, 3), opset=11),
        case("Resize", IMAGE, None, floats(3, 2), axes=[3, 2]),
        case("Resize", IMAGE, floats(0, 0, 0.25, 0, 1, 1, 0.75, 1), floats(1, 1, 2, 2), **CROP),
        case(
            "Resize",
            IMAGE,
            None,
            None,
            ints(8, 6),
            axes=[2, 3],
            keep_aspect_ratio_policy="not_larger",
        ),
        case(
            "Resize",
            IMAGE,
            None,
            None,
            ints(8, 6),
            axes=[2, 3],
            keep_aspect_ratio_policy="not_smaller",
        ),
        case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], opset=7),
        case("Upsample", IMAGE, floats(1, 1, 2, 3), opset=9),
        case("Pad", IMAGE, pads=[0, 0, 1, 2, 0, 0, 3, 4], opset=10),
        case("Pad", IMAGE, ints(1, -2, 3, 0), None, ints(-1, 2), may_allow_more=True),
        case("Pad", ints(4, 5), ints(2, 1), np.int64(7)),
        case("CenterCropPad", IMAGE, ints(4, 6), axes=[-2, 3]),
        case("Tile", "float[b,n]", ints(3, 0)),
        case("Tile", ints(1, 2), ints(3)),
        case("DepthToSpace", IMAGE, blocksize=2),
        case("SpaceToDepth", IMAGE, blocksize=2),
        case("GridSample", IMAGE, "float[b,m,3,2]"),
        case("AffineGrid", "float[2,2,3]", ints(2, 3, 5, 7)),
        case("com.microsoft.UnfoldTensor", "float[b,n,2]", dim=1, size=3, step=2),
    ],
)
def test_against_onnxruntime(op, inputs, options):
    check(op, *inputs, **options)


def test_scales_from_data_leave_the_other_axes():
    assert inferred("Resize", IMAGE, None, "float[1]", axes=[3]) == [
        "float32[b, 4, n, Resize_0_size]"
    ]


def test_channels_that_the_weights_do_not_take():
    assert conflict("Conv", IMAGE, ones(8, 3, 1, 1)) == "its weights take 3 channels"


def test_an_image_smaller_than_the_kernel():
    assert "smaller than its kernel" in conflict("Conv", "float[1,1,2]", ones(1, 1, 3))


def test_weights_with_their_channels_last():
    assert inferred("com.microsoft.NhwcConv", "float[b,9,9,4]", ones(6, 3, 2, 4)) == [
        "float32[b, 7, 8, 6]"
    ]


def test_flops_are_two_for_each_tap():
    taps = 2 * 3 * 3
    assert flops("Conv", "float[1,4,10,10]", ones(6, 2, 3, 3), group=2) == 2 * taps * 6 * 8 * 8
    assert flops("ConvTranspose", "float[1,4,10,10]", ones(4, 2, 3, 3)) == 2 * taps * 4 * 10 * 10
