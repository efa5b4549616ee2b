"""What to trace, and how. Nothing here needs torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from liverange.frontends.torch.recording import Recording
from liverange.ir.dtypes import DType
from liverange.support.errors import unknown_name

BACKENDS = ("cuda", "cpu")
Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Request:
    backend: str = "cuda"
    task: str = "forward"
    """`forward` is `eval()` under `no_grad`. `train` adds the backward pass, `serve` a cache."""
    dtype: str | None = None
    """What floats are cast to, unless most parameters have it already."""
    autocast: str | None = None
    """The dtype of autocast, if it is on."""
    checkpointed: frozenset[str] = frozenset()
    """The modules to run under `torch.utils.checkpoint`."""
    frozen: tuple[str, ...] = ()
    """Patterns of the modules or parameters that are not trained."""
    attention: str | None = None
    """For a config: the name of transformers' implementation."""
    all_logits: bool = False


@dataclass(frozen=True)
class Example:
    module: Any
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    text_parameters: int | None = None
    """For a multimodal config: the count without the towers."""
    is_ours: bool = False
    """Whether liverange built it, so that no user's tensor needs to be kept from harm."""
    is_exported: bool = False
    """Whether its modules only hold weights, and are never called."""
    stored: Mapping[str, DType] = field(default_factory=dict)
    """By name, the parameters that are quantised although they are traced as floats."""
    is_dequantised: bool = False
    """Whether quantised weights are counted as floats, which makes the plan an upper bound."""
    default_dtype: Any = None
    """torch's, as the code that built it left it."""


class Outline(NamedTuple):
    """What is known of a model before it runs."""

    dtype: str
    """That of most of its parameters."""
    text_parameters: int | None
    is_exported: bool


class Traces(Protocol):
    """The recordings of one model under one request. They may be made in another process."""

    def outline(self) -> Outline: ...

    def modules(self, patterns: Sequence[str], flag: str) -> list[str]:
        """Those that the patterns name, or without any the repeated blocks."""

    def recording(self, sizes: Sizes, whole: bool = False) -> Recording:
        """Raises a `ShapeError` if the model does not run at these sizes."""

    def like(self, other: Recording, sizes: Sizes) -> Recording | None:
        """The recording at these sizes, unless it has other calls."""


class Subject(Protocol):
    """A model that can be had at any of its sizes."""

    @property
    def name(self) -> str: ...

    @property
    def path(self) -> Path | None: ...

    @property
    def sizes(self) -> Sizes:
        """Its dimensions, with values at which it works."""

    @property
    def defaults(self) -> Sizes:
        """Those of the values that are planned unless others are given."""

    @property
    def notes(self) -> tuple[str, ...]: ...

    @property
    def is_config(self) -> bool:
        """Whether it is built in the dtype and with the attention that a request names."""

    @property
    def context(self) -> int | None:
        """The longest sequence that it is made for, if it says."""

    def tracer(self, request: Request) -> Traces: ...


class LocalSubject(Subject, Protocol):
    """A model whose code runs in this process."""

    def example(self, sizes: Sizes, request: Request) -> Example:
        """Called under the mode in which new tensors are fake."""


def read_backend(given: object) -> str:
    backend = BACKENDS[0] if given is None else str(given).strip().lower()
    if backend not in BACKENDS:
        raise unknown_name("--backend", backend, BACKENDS, option="backend")
    return backend


def sizes_text(sizes: Sizes) -> str:
    return ", ".join(f"{name}={value}" for name, value in sizes.items())
