"""Every operator that TFLite Micro has a kernel for, with what that kernel keeps and accepts.

The list is that of `MicroMutableOpResolver`. To add a kernel, read its `Init`, its `Prepare` and
its parser in flatbuffer_conversions.cc, and add a case to tests/support/tflite_operators.py.
"""

from dataclasses import dataclass, replace

from liverange.frontends.tflite.model import Operator
from liverange.runtimes.tflite_micro import cmsis_nn, reference, signal
from liverange.runtimes.tflite_micro.builds import Build
from liverange.runtimes.tflite_micro.requests import Rule


@dataclass(frozen=True)
class Kernel:
    dtypes: str = ""
    """Those that its main input may have. Empty if it takes any."""
    params: str | None = None
    """The struct into which its options are parsed, in the tail."""
    record: str | None = None
    """The struct that its `Init` puts in the tail."""
    requests: Rule = reference.nothing
    main: int = 0
    """The position of its main input."""
    converts: bool = False
    """Whether its output may have another dtype than its main input."""
    constants: tuple[int, ...] = ()
    """The positions of the inputs that must be constants."""
    max_rank: int | None = None


_FLOAT = "float32"
_TO_8 = "float32 int8"
_TO_16 = "float32 int8 int16"
_TO_32 = "float32 int8 int16 int32"
_TO_64 = "float32 int8 int16 int32 int64"
_ORDERED = "float32 int8 int32 int64"


def _each(names: str, kernel: Kernel) -> dict[str, Kernel]:
    return dict.fromkeys(names.split(), kernel)


def _comparison(dtypes: str) -> Kernel:
    return Kernel(dtypes, None, "comparisons::OpData", reference.opens_inputs, converts=True)


def _reducer(dtypes: str) -> Kernel:
    return Kernel(dtypes, "TfLiteReducerParams", "OpDataReduce", reference.reduce)


_ELEMENTWISE = {
    **_each("CEIL COS EXP FLOOR_DIV FLOOR_MOD LOG ROUND SIN SQRT SQUARE", Kernel(_FLOAT)),
    **_each("FLOOR NEG", Kernel(_FLOAT, requests=reference.no_prepare)),
    **_each("MAXIMUM MINIMUM", Kernel(_TO_64, requests=reference.no_prepare)),
    **_each("LOGICAL_AND LOGICAL_OR", Kernel("bool", requests=reference.no_prepare)),
    **_each("ABS RSQRT", Kernel(_TO_16, record="OpDataAbsRsqrt")),
    **_each("EQUAL NOT_EQUAL", _comparison(f"{_ORDERED} bool")),
    **_each("GREATER_EQUAL LESS LESS_EQUAL", _comparison(_ORDERED)),
    "GREATER": _comparison(_TO_64),
    "ADD": Kernel(_TO_32, "TfLiteAddParams", "OpDataAdd"),
    "ADD_N": Kernel(_TO_8, requests=reference.add_n),
    "CAST": Kernel(f"{_TO_32} uint32 bool", "TfLiteCastParams", converts=True),
    "DEQUANTIZE": Kernel("int8 int16 uint8", record="DequantizeOpData", converts=True),
    "DIV": Kernel("float32 int8 int32", "TfLiteDivParams", "OpDataDiv"),
    "ELU": Kernel(_TO_8, record="elu::OpData"),
    "HARD_SWISH": Kernel(_TO_8, record="HardSwishParams"),
    "LEAKY_RELU": Kernel(_TO_16, "TfLiteLeakyReluParams", "LeakyReluOpData"),
    "LOGICAL_NOT": Kernel("bool"),
    "LOGISTIC": Kernel(_TO_16, record="OpDataLogistic"),
    "MUL": Kernel(_TO_32, "TfLiteMulParams", "OpDataMul"),
    "PRELU": Kernel(_TO_16, record="PreluParams"),
    "QUANTIZE": Kernel(f"{_TO_32} uint8", record="OpDataQuantizeReference", converts=True),
    "RELU": Kernel(_TO_16, record="ReluOpData"),
    "RELU6": Kernel(_TO_16, record="Relu6OpData", requests=reference.opens_inputs),
    "SELECT_V2": Kernel(_TO_16, record="select::OpData", main=1),
    "SQUARED_DIFFERENCE": Kernel(_TO_32, record="squared_difference::OpData"),
    "SUB": Kernel(_TO_32, "TfLiteSubParams", "OpDataSub"),
    "TANH": Kernel(_TO_16, record="tanh::OpData", requests=reference.opens_input_twice),
    "ZEROS_LIKE": Kernel(_ORDERED),
}

_LAYERS = {
    **_each("AVERAGE_POOL_2D MAX_POOL_2D", Kernel(_TO_16, "TfLitePoolParams", "OpDataPooling")),
    **_each("MEAN SUM", _reducer(_TO_16)),
    **_each("REDUCE_MAX REDUCE_MIN", _reducer(_TO_8)),
    "REDUCE_ALL": _reducer("bool"),
    "ARG_MAX": Kernel(_TO_8, "TfLiteArgMaxParams", None, reference.no_prepare, converts=True),
    "ARG_MIN": Kernel(_TO_8, "TfLiteArgMinParams", None, reference.no_prepare, converts=True),
    "BATCH_MATMUL": Kernel(
        _TO_16, "TfLiteBatchMatMulParams", "OpDataBatchMatmul", reference.batch_matmul, max_rank=5
    ),
    "CONV_2D": Kernel(_TO_16, "TfLiteConvParams", "OpDataConv", reference.conv),
    "CUMSUM": Kernel(_TO_8, "TfLiteCumsumParams", requests=reference.cumsum),
    "DEPTHWISE_CONV_2D": Kernel(_TO_16, "TfLiteDepthwiseConvParams", "OpDataConv", reference.conv),
    "EMBEDDING_LOOKUP": Kernel(_TO_8, requests=reference.embedding_lookup, main=1, converts=True),
    "FULLY_CONNECTED": Kernel(
        _TO_16, "TfLiteFullyConnectedParams", "OpDataFullyConnected", reference.fully_connected
    ),
    "L2_NORMALIZATION": Kernel(_TO_8, "TfLiteL2NormParams", "L2NormalizationParams", max_rank=4),
    "L2_POOL_2D": Kernel(_FLOAT, "TfLitePoolParams", requests=reference.copies_shape),
    "LOG_SOFTMAX": Kernel(_TO_8, requests=reference.log_softmax),
    "SOFTMAX": Kernel(
        _TO_16, "TfLiteSoftmaxParams", "SoftmaxParams", reference.softmax, converts=True
    ),
    "SVDF": Kernel(_TO_8, "TfLiteSVDFParams", "OpDataSvdf", reference.svdf),
    "TRANSPOSE_CONV": Kernel(
        _TO_16, "TfLiteTransposeConvParams", "transpose_conv::OpData", reference.transpose_conv, 2
    ),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Kernel(
        _TO_16, "TfLiteUnidirectionalSequenceLSTMParams", "OpDataLSTM", reference.lstm
    ),
}

_LAYOUT = {
    **_each("PAD PADV2", Kernel(_TO_32, record="pad::OpData", constants=(1,), max_rank=5)),
    "BATCH_TO_SPACE_ND": Kernel(_TO_8, max_rank=4),
    "BROADCAST_ARGS": Kernel("int32 int64"),
    "BROADCAST_TO": Kernel(constants=(1,), max_rank=5),
    "CONCATENATION": Kernel(
        f"{_TO_64} bool",
        "TfLiteConcatenationParams",
        "concatenation::OpData",
        reference.opens_input_twice,
        max_rank=6,
    ),
    "DEPTH_TO_SPACE": Kernel(_TO_8, "TfLiteDepthToSpaceParams", requests=reference.copies_shape),
    "DYNAMIC_UPDATE_SLICE": Kernel(_TO_32),
    "EXPAND_DIMS": Kernel(_TO_16, constants=(1,)),
    "FILL": Kernel("float32 int8 int32", main=1, constants=(0,)),
    "GATHER": Kernel(_TO_8, "TfLiteGatherParams", requests=reference.copies_shape),
    "GATHER_ND": Kernel(_TO_8, requests=reference.copies_shape),
    "MIRROR_PAD": Kernel(
        _TO_8, "TfLiteMirrorPaddingParams", "OpDataMirrorPad", reference.mirror_pad
    ),
    "PACK": Kernel(_TO_64, "TfLitePackParams", requests=reference.no_prepare),
    "RESHAPE": Kernel(params="TfLiteReshapeParams"),
    "RESIZE_BILINEAR": Kernel(_TO_8, "TfLiteResizeBilinearParams", constants=(1,)),
    "RESIZE_NEAREST_NEIGHBOR": Kernel(_TO_16, "TfLiteResizeNearestNeighborParams", constants=(1,)),
    "REVERSE_V2": Kernel(f"{_TO_64} uint8 bool"),
    "SHAPE": Kernel(params="TfLiteShapeParams", requests=reference.no_prepare, converts=True),
    "SLICE": Kernel(f"{_TO_32} bool", max_rank=5),
    "SPACE_TO_BATCH_ND": Kernel(_TO_8, record="SpaceToBatchParams", max_rank=4),
    "SPACE_TO_DEPTH": Kernel(_TO_8, "TfLiteSpaceToDepthParams", requests=reference.copies_shape),
    "SPLIT": Kernel(_TO_32, "TfLiteSplitParams", None, reference.opens_inputs, 1, constants=(0,)),
    "SPLIT_V": Kernel(_TO_32, "TfLiteSplitVParams", None, reference.opens_inputs, constants=(2,)),
    "SQUEEZE": Kernel(params="TfLiteSqueezeParams"),
    "STRIDED_SLICE": Kernel(
        f"{_TO_32} bool",
        "TfLiteStridedSliceParams",
        "StridedSliceParams",
        constants=(1, 2, 3),
        max_rank=4,
    ),
    "TRANSPOSE": Kernel(_TO_16, constants=(1,), max_rank=5),
    "UNPACK": Kernel(_TO_32, "TfLiteUnpackParams", requests=reference.no_prepare),
}

_CONTROL = {
    "ASSIGN_VARIABLE": Kernel(record="assign_variable::OpData", requests=reference.opens_inputs),
    "CALL_ONCE": Kernel(params="TfLiteCallOnceParams", record="call_once::OpData"),
    "IF": Kernel("bool", "TfLiteIfParams", "if::OpData", reference.opens_inputs, converts=True),
    "READ_VARIABLE": Kernel(converts=True),
    "VAR_HANDLE": Kernel("", "TfLiteVarHandleParams", "var_handle::OpData", reference.no_prepare),
    "WHILE": Kernel("", "TfLiteWhileParams", "while::OpData", reference.no_prepare),
}


def _signal(dtypes: str, record: str | None, requests: Rule = reference.nothing) -> Kernel:
    return Kernel(dtypes, record=record, requests=requests, converts=True)


BUILTIN = _ELEMENTWISE | _LAYERS | _LAYOUT | _CONTROL
CUSTOM = {
    "CIRCULAR_BUFFER": Kernel("int8", record="OpDataCircularBuffer"),
    "TFLite_Detection_PostProcess": Kernel(
        _FLOAT, record="detection_postprocess::OpData", requests=reference.detection_postprocess
    ),
    "SignalDelay": _signal("int16", "TFLMSignalFrontendDelayParams", signal.delay),
    "SignalEnergy": _signal("int16", "TFLMSignalEnergyParams"),
    "SignalFftAutoScale": _signal("int16", None),
    "SignalFilterBank": _signal("uint32", "TFLMSignalFilterBankParams", signal.filter_bank),
    "SignalFilterBankLog": _signal("uint32", "TFLMSignalLogParams"),
    "SignalFilterBankSpectralSubtraction": _signal(
        "uint32", "TFLMSignalSpectralSubtractionParams", signal.spectral_subtraction
    ),
    "SignalFilterBankSquareRoot": _signal("uint64", None),
    "SignalFramer": _signal("int16", "TFLMSignalFramerParams", signal.framer),
    "SignalIrfft": _signal("float32 int16 int32", "TfLiteAudioFrontendIrfftParams", signal.irfft),
    "SignalOverlapAdd": _signal("float32 int16", "TFLMSignalOverlapAddParams", signal.overlap_add),
    "SignalPCAN": _signal("uint32", "TfLitePcanParams"),
    "SignalRfft": _signal("float32 int16 int32", "TfLiteAudioFrontendRfftParams", signal.rfft),
    "SignalStacker": _signal("int16", "TFLMSignalStackerParams", signal.stacker),
    "SignalWindow": _signal("int16", "TFLMSignalWindowParams"),
}

_CMSIS_NN = BUILTIN | {
    name: replace(BUILTIN[name], record=record, requests=requests)
    for name, (record, requests) in cmsis_nn.KERNELS.items()
}


def find_kernel(operator: Operator, build: Build) -> Kernel | None:
    if operator.is_custom:
        return CUSTOM.get(operator.name)
    return (_CMSIS_NN if build.cmsis_nn else BUILTIN).get(operator.name)
