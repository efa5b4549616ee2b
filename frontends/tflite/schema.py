"""Names and tables of TensorFlow Lite's schema, from the `tflite` package's generated code."""

import re
from functools import cache
from importlib import import_module
from types import ModuleType

import tflite

IDENTIFIER = b"TFL3"
CUSTOM: int = tflite.BuiltinOperator.CUSTOM


def _numbers(enum: type) -> dict[str, int]:
    return {name: value for name, value in vars(enum).items() if isinstance(value, int)}


OPERATOR_CODES = _numbers(tflite.BuiltinOperator)
OPERATOR_NAMES = {code: name for name, code in OPERATOR_CODES.items()}
OPTIONS_CODES = _numbers(tflite.BuiltinOptions)
OPTIONS_TABLES = {code: name for name, code in OPTIONS_CODES.items() if code}


def table_module(table: str) -> ModuleType:
    return import_module(f"tflite.{table}")


@cache
def fields_of(table: str) -> dict[str, str]:
    """The generated name of each field, by its name in the schema: `StrideW` for `stride_w`."""
    prefix = f"{table}Add"
    names = (n.removeprefix(prefix) for n in vars(table_module(table)) if n.startswith(prefix))
    return {re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): name for name in names}
