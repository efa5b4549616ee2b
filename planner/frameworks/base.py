"""What `train` and `fit` ask of a training framework. docs/training.md has the sources.

A framework is a module of this package with a `FRAMEWORK`, and a function `write` if there is code
to paste for it. Nothing outside that module tests its name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from liverange.ir import dtypes
from liverange.transforms.training.data_parallel import Fsdp, ZeroEngine

NAMES = ("textbook", "pytorch", "trainer", "trl", "deepspeed", "megatron")
USUAL = ("trainer", "deepspeed", "megatron")
"""With no framework named, a job takes the first of these that runs it."""
ENGINE_OPTIONS = (
    *("reduce_bucket_size", "prefetch_bucket_size", "max_reuse_distance", "sub_group_size"),
    "overlap_comm",
)
CHUNKED_LOSS: Mapping[str, Any] = {"loss": "plain", "loss_chunks": 16}
LIGER_LOSS: Mapping[str, Any] = {"loss": "liger", "loss_chunks": 1}


class Offers(NamedTuple):
    """What a framework has settings for, and so what `fit` may choose under it."""

    splits_model: bool = True
    """Tensor, pipeline and expert parallelism."""
    zeros: tuple[int, ...] = (0, 1, 2, 3)
    context_zeros: tuple[int, ...] = (0, 1, 2, 3)
    """The stages of ZeRO with which it has context parallelism."""
    offloads: Mapping[tuple[str, ...], tuple[int, ...]] = {
        ("optimizer",): (0, 1, 2, 3),
        ("optimizer", "parameters"): (3,),
    }
    """Each with the stages of ZeRO that it goes with."""
    losses: tuple[Mapping[str, Any], ...] = (CHUNKED_LOSS,)
    by_hand: tuple[str, ...] = ("loss_chunks", "activations")
    """What takes some code of the user's own, and so is a last resort."""
    free: Mapping[str, Any] = {}
    """Settings that save memory with FSDP and accumulation, and change no result."""
    other_numerics: bool = True
    """Pure bf16, 8-bit optimizers and LoRA."""


@dataclass(frozen=True)
class Framework:
    title: str
    """As in "This is not expressed for TITLE"."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The options that it sets, unless they are given."""
    offers: Offers = Offers()  # noqa: RUF009
    kernels: str | None = "transformers"
    """Whose layers it runs. None if it is no real code, and so takes any."""
    stack: str = ""
    """Its own version of those kernels."""
    autocasts: bool = False
    """Whether every 16-bit precision runs under autocast, with outputs converted to fp32."""
    casts_model: bool = False
    """Whether it converts a model to its own precision, whatever that was loaded in."""
    has_fsdp: bool = False
    has_fused_loss: bool = False
    detaches_loss: bool = False
    defers_reduction: bool = False
    """Whether under FSDP2 it runs all micro-batches but the last under `no_sync`."""
    spares_embeddings: bool = False
    """Whether it keeps an 8-bit optimizer's state in fp32 for embeddings."""
    loads_fp32: bool = False
    """Whether fp16 means fp32 weights even where they are frozen."""
    has_device_map: bool = False
    """Whether it loads a model straight onto the device, into one block that it reserves first."""
    eval_batch: int | None = None
    """How many sequences it evaluates at a time unless told, if it has an evaluation."""
    has_engine: bool = False
    """Whether it is DeepSpeed's engine, and so takes its settings."""
    for_modules: str | None = None
    """The framework that takes its place as the default, for a module that it cannot train."""

    @property
    def is_real_code(self) -> bool:
        return self.kernels is not None

    def runs(self, given: Mapping[str, Any]) -> bool:
        """Whether it is what people use for a job with these options."""
        is_split = any(given.get(name, 1) > 1 for name in ("tp", "pp", "ep"))
        return (
            given.get("kernels", self.kernels) == self.kernels
            and (self.offers.splits_model or not is_split)
            and (self.has_fused_loss or given.get("loss") != "fused")
            and (self.has_engine or not any(map(given.get, ENGINE_OPTIONS)))
        )

    def defaults_for(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Whatever runs transformers' layers does DPO through TRL."""
        is_trls = given.get("task") == "dpo" and self.kernels == "transformers"
        return {**self.defaults, "loss": "tiled"} if is_trls else self.defaults

    def is_common_for(self, given: Mapping[str, Any]) -> bool:
        """Whether someone who gives these options, and names no framework, may well mean it."""
        return self.is_real_code and self.runs(given)

    def length_multiple(self, attention: str, capability: float | None) -> int:
        """It pads batches to a multiple of this many tokens."""
        return 1

    def fsdp(self, precision: str) -> Fsdp:
        """Its mixed-precision policy under FSDP2."""
        return Fsdp(dtypes.FLOAT32, dtypes.FLOAT32) if precision == "mixed" else Fsdp()

    def engine(self, settings: Mapping[str, Any]) -> ZeroEngine | None:
        """From the `ENGINE_OPTIONS`, each of which may be None."""
        return None


def module_of(name: str) -> ModuleType:
    return import_module(f"liverange.frameworks.{name}")


def find_framework(name: str) -> Framework:
    framework: Framework = module_of(name).FRAMEWORK
    return framework


def default_framework(given: Mapping[str, Any]) -> str:
    """`given` has the user's options, each in its one spelling."""
    asks_trl = given.get("task") == "dpo" or given.get("loss") == "tiled"
    names = ("trl", "deepspeed") if asks_trl else USUAL
    return next((name for name in names if find_framework(name).runs(given)), "textbook")
