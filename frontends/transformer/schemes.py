"""Reads a `quantization_config`, or a file that stands for one: which modules have which format.

    {"quant_method": "fp8", "modules_to_not_convert": ["model.layers.0.self_attn", "lm_head"]}

gives a `Scheme` whose usual format is fp8, with one rule: those modules have none.
"""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from liverange.frontends.transformer.quantization import WeightFormat, grouped, weight_format
from liverange.ir import dtypes
from liverange.ir.dtypes import DType

Settings = Mapping[str, Any]
_LEFT_OUT = (
    *("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules"),
    "llm_int8_skip_modules",
)
_CLASSES = {"MLP": ["mlp"], "Attention": ["self_attn"], "Experts": ["experts"]}
_EXPRESSION = re.compile(r"^\.\*|\.\*\w|[\\($]")
"""Characters that occur in regular expressions and not in globs."""


class Modules:
    """Names as the quantisers take them: `re:` and an expression, a glob, or whole dotted parts.

    `mlp.gate` names `model.layers.3.mlp.gate` and all within it, but not `mlp.gate_proj`.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self.plain, expressions = set[str](), []
        for pattern in patterns:
            if pattern.startswith("re:"):
                expressions.append(pattern[3:])
            elif _EXPRESSION.search(pattern):
                expressions.append(pattern)
            elif "*" in pattern:
                expressions += map(fnmatch.translate, (pattern, f"{pattern}.*"))
            else:
                self.plain.add(pattern.removesuffix(".weight").strip("."))
        self.expression = re.compile("|".join(f"(?:{e})" for e in expressions) or "(?!)")
        self.last_parts = {name.rpartition(".")[2] for name in self.plain}

    def has(self, name: str) -> bool:
        parts = name.split(".")
        ends = (end for end, part in enumerate(parts, 1) if part in self.last_parts)
        spans = (".".join(parts[start:end]) for end in ends for start in range(end))
        return not self.plain.isdisjoint(spans) or bool(self.expression.match(name))


Rule = tuple[Modules, WeightFormat | None]
_ALL = Modules(["*"])


@dataclass(frozen=True)
class Scheme:
    usual: WeightFormat
    rules: Sequence[Rule] = ()
    """The first that names a module gives its format."""

    def format_of(self, names: Sequence[str]) -> WeightFormat | None:
        """Of the module that has one of these names."""
        found = (kind for modules, kind in self.rules if any(map(modules.has, names)))
        return next(found, self.usual)


def read_scheme(config: Settings) -> Scheme | str | None:
    """The scheme, or the name of an unknown method, or None if no weight is quantised."""
    config = _settings(config)
    method = str(config.get("quant_method") or _implied_method(config))
    try:
        scheme = _READERS[method.lower()](config)
        left_out = [name for key in _LEFT_OUT for name in _names(config.get(key))]
        if scheme is None or not left_out:
            return scheme
        return replace(scheme, rules=[(Modules(left_out), None), *scheme.rules])
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, re.error):
        return f"{method} {config.get('quant_algo') or ''}".strip()


def declares_fp8_cache(config: Settings) -> bool:
    config = _settings(config)
    scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        return scheme.get("num_bits") == 8 and scheme.get("type") == "float"
    return str(scheme).upper() == "FP8"


def _settings(config: Settings) -> Settings:
    """ModelOpt's own file has them one level down."""
    inner = config.get("quantization")
    return {"quant_method": "modelopt", **inner} if isinstance(inner, dict) else config


def _implied_method(config: Settings) -> str:
    signs = {
        "quant_algo": "modelopt",
        **dict.fromkeys(("load_in_4bit", "_load_in_4bit"), "bitsandbytes"),
        **dict.fromkeys(("load_in_8bit", "_load_in_8bit"), "bitsandbytes"),
        "w_bit": "awq",
        "desc_act": "gptq",
        "group_size": "mlx",
    }
    return next((method for key, method in signs.items() if key in config), "?")


def _names(listed: Any) -> list[str]:
    return [listed] if isinstance(listed, str) else list(listed or ())


def _only(groups: Sequence[tuple[list[str], WeightFormat | None]]) -> Scheme | None:
    """For a checkpoint that lists what it quantises. `Linear` is all that no other group names."""
    counts = Counter[WeightFormat]()
    for names, kind in groups:
        counts.update({kind: len(names)} if kind else {})
    general = [kind for names, kind in groups if "Linear" in names]
    usual = next(filter(None, general), None) or next(iter(counts.most_common(1)), (None,))[0]
    rules = [(Modules(names), kind) for names, kind in groups if "Linear" not in names]
    rules += [] if usual in general else [(_ALL, None)]
    return Scheme(usual, rules) if usual else None


def _fp8(config: Settings) -> Scheme:
    rows, columns = config.get("weight_block_size") or (0, 0)
    blocks = grouped("fp8", dtypes.FLOAT8, int(rows) * int(columns), 32)
    return Scheme(replace(blocks, columns=int(columns)))


def _integers(bits: int) -> DType:
    if not 1 <= bits <= 8:
        raise ValueError(bits)
    return DType(f"int{bits}", bits, "int")


def _with_zero_points(config: Settings) -> WeightFormat | None:
    """A group has a 16-bit scale, and a zero point as wide as a value."""
    bits = int(config.get("bits") or config["w_bit"])
    group = int(config.get("group_size") or config.get("q_group_size") or 128)
    return grouped(f"int{bits}", _integers(bits), group, 16 + bits) if bits < 16 else None


def _scheme_with(
    config: Settings, read: Callable[[Settings], WeightFormat | None], own: Mapping[str, Settings]
) -> Scheme | None:
    """`own` has the settings that differ, by module."""
    by_format: dict[WeightFormat | None, list[str]] = defaultdict(list)
    for name, changes in own.items():
        by_format[read({**config, **changes})].append(name)
    usual = read(config)
    rules = [(Modules(names), kind) for kind, names in by_format.items()]
    return Scheme(usual, rules) if usual else None


def _gptq(config: Settings) -> Scheme | None:
    """In `dynamic`, `-:` before an expression leaves its modules out, and `+:` changes them."""
    own = {
        f"re:{key[2:] if key[1:2] == ':' else key}": {"bits": 16} if key[:2] == "-:" else changes
        for key, changes in (config.get("dynamic") or {}).items()
    }
    scheme = _scheme_with(config, _with_zero_points, own)
    return _within(scheme, config.get("modules_in_block_to_quantize") or ())


def _within(scheme: Scheme | None, groups: Iterable[Any]) -> Scheme | None:
    """Only these modules, if any are listed."""
    listed = [name.strip() for names in groups for name in _names(names)]
    if scheme and listed:
        return replace(scheme, rules=[*scheme.rules, (Modules(listed), scheme.usual), (_ALL, None)])
    return scheme


def _auto_round(config: Settings) -> Scheme | None:
    def read(settings: Settings) -> WeightFormat | None:
        kind, bits = str(settings.get("data_type") or "int"), int(settings["bits"])
        if kind.startswith("int") or bits >= 16:
            return _with_zero_points(settings)
        return _floats(bits, int(settings.get("group_size") or 0))

    own = (config.get("extra_config") or {}).items()
    scheme = _scheme_with(config, read, {f"re:{k}" if "*" in k else k: v for k, v in own})
    blocks = config.get("block_name_to_quantize") or ()
    return _within(scheme, blocks.split(",") if isinstance(blocks, str) else blocks)


def _floats(bits: int, group: int) -> WeightFormat:
    """NVFP4 has a byte of scale for each 16 values, and the MX formats for each 32."""
    name = {(4, 16): "nvfp4", (4, 32): "mxfp4", (8, 32): "mxfp8"}.get((bits, group))
    scale_bits = 32 if group <= 0 else 8 if name or bits == 4 else 16
    return grouped(
        name or f"fp{bits}", {8: dtypes.FLOAT8, 4: dtypes.FLOAT4}[bits], group, scale_bits
    )


def _bitsandbytes(config: Settings) -> Scheme | None:
    four, eight = (config.get(f"load_in_{n}bit", config.get(f"_load_in_{n}bit")) for n in (4, 8))
    if not four:
        return None if eight is False else Scheme(weight_format("int8"))
    if config.get("bnb_4bit_use_double_quant"):
        return Scheme(weight_format("nf4"))
    return Scheme(grouped("nf4", dtypes.NF4, 64, 32))


def _compressed_tensors(config: Settings) -> Scheme | None:
    if config.get("format") == "dense":  # Calibrated, but saved in floats.
        return None
    groups = (config.get("config_groups") or {}).values()
    return _only([(_targets(group), _compressed(group["weights"])) for group in groups])


def _targets(group: Settings) -> list[str]:
    """A target may be a class, such as `LlamaMLP`, which stands for its modules."""
    names = _names(group.get("targets") or "Linear")
    kinds = (
        next((own for end, own in _CLASSES.items() if name.endswith(end)), None) for name in names
    )
    return [module for name, own in zip(names, kinds) for module in own or [name]]


def _compressed(weights: Settings | None) -> WeightFormat | None:
    if weights is None:
        return None
    bits, is_float = int(weights["num_bits"]), weights.get("type") == "float"
    size = int(weights.get("group_size") or 0)
    plain = _floats(bits, size) if is_float else WeightFormat(f"int{bits}", _integers(bits))
    if block := weights.get("block_structure"):
        return grouped(plain.name, plain.dtype, int(block[0]) * int(block[1]), 32)
    scale_bits = (32 if size <= 0 else 16) + (0 if weights.get("symmetric", True) else bits)
    return plain if is_float else grouped(plain.name, plain.dtype, size, scale_bits)


def _modelopt(config: Settings) -> Scheme | None:
    if config.get("quant_algo") != "MIXED_PRECISION":
        return _scheme_with(config, _modelopt_format, {})
    by_format: dict[WeightFormat | None, list[str]] = defaultdict(list)
    for name, own in config["quantized_layers"].items():
        by_format[_modelopt_format(own)].append(name)
    return _only([(names, kind) for kind, names in by_format.items()])


def _modelopt_format(config: Settings) -> WeightFormat | None:
    if config["quant_algo"] is None:
        return None
    algorithm, group = config["quant_algo"].upper(), int(config.get("group_size") or 0)
    if "NVFP4" in algorithm or "MXFP" in algorithm:
        return _floats(4 if "FP4" in algorithm else 8, 32 if "MXFP" in algorithm else group or 16)
    if algorithm.startswith("W4A"):
        return grouped("int4", dtypes.INT4, group or 128, 16)
    if algorithm == "FP8_PB_WO":
        return grouped("fp8", dtypes.FLOAT8, 128 * 128, 32)
    return weight_format(
        {"FP8": "fp8", "W8A8": "int8", "W8A16": "int8"}[algorithm.partition("_")[0]]
    )


def _mxfp4(config: Settings) -> Scheme:
    scales = "experts only, with 8 bits of scale for each 32 values"
    return Scheme(replace(_floats(4, 32), scales=scales, experts_only=True))


_READERS: dict[str, Callable[[Settings], Scheme | None]] = {
    **dict.fromkeys(("fp8", "fbgemm_fp8"), _fp8),
    **dict.fromkeys(("gptq", "awq"), _gptq),
    **dict.fromkeys(("auto-round", "auto_round", "intel/auto-round"), _auto_round),
    **dict.fromkeys(("modelopt", "modelopt_fp4"), _modelopt),
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
}
