"""What the run learns besides its allocations: assumptions, and reasons to doubt its figures."""

import sys
import traceback
from itertools import islice
from types import CodeType, FrameType

from liverange.frontends.dry_run import data_flow
from liverange.frontends.dry_run.child import source_lines
from liverange.frontends.dry_run.child.source_lines import Owner
from liverange.frontends.dry_run.recording import Effect, Finding

_MOST_OF_A_KIND = 5
_PASSES_ON = (
    *("torch._tensor", "torch._ops", "torch.overrides", "torch.functional", "torch.nn.functional"),
    *("torch.utils._device", "torch._dynamo", "torch.nn.modules.module"),
)
"""PyTorch's modules that read a value for their caller. The others only check or print it."""
_BOOKKEEPING = (
    *("torch._tensor_str", "transformers.trainer", "transformers.generation", "accelerate."),
    *("deepspeed.runtime", "lightning", "pytorch_lightning", "torchmetrics", "safetensors"),
    *("tqdm", "logging", "wandb", "tensorboard", "diffusers.image_processor", "torchvision.utils"),
)
"""Code that reads losses, norms and predictions in order to log, clip, gather or save them."""

found: list[Finding] = []
_positions: dict[tuple[CodeType, int], data_flow.Position] = {}


def add(code: str, text: str, effect: Effect = Effect.NONE, option: str | None = None) -> None:
    finding = Finding(code, text, effect, option)
    if finding not in found and sum(other.code == code for other in found) < _MOST_OF_A_KIND:
        found.append(finding)


def unknown_size() -> None:
    add(
        "unknown-value",
        f"At {source_lines.here()}, a result of the GPU's arithmetic can decide a size or a "
        "branch. A dry run does not compute it, so the real run may need more.",
        Effect.MAY_BE_LOW,
    )


def worst_case() -> None:
    frames = traceback.walk_stack(sys._getframe())
    if any(frame.f_globals.get("__name__") == "torch._tensor_str" for frame, _ in frames):
        return  # Printing a tensor selects its finite values.
    add(
        "worst-case",
        f"At {source_lines.here()}, a result of the GPU's arithmetic selects elements. All of them "
        "were taken, so the real run may need less.",
        Effect.MAY_BE_HIGH,
    )


def unknown_read(is_discrete: bool) -> None:
    """A value that the mock does not know is leaving the device."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "dispatched":
        frame = frame.f_back
    caller = frame and frame.f_back
    is_within_kernel = caller and caller.f_globals.get("__package__") == __package__
    if not is_within_kernel and _decides(caller, is_discrete, False):
        unknown_size()


def _decides(frame: FrameType | None, is_discrete: bool, is_returned: bool) -> bool:
    while frame:
        module = frame.f_globals.get("__name__", "")
        whose = source_lines.owner(frame.f_code.co_filename)
        if whose is not Owner.USER and module.startswith(_BOOKKEEPING):
            return False
        if whose is Owner.TORCH and not module.startswith(_PASSES_ON):
            return False
        if whose in (Owner.USER, Owner.LIBRARY):
            path = frame.f_code.co_filename
            use = data_flow.use_at(path, _position(frame), is_discrete, is_returned)
            return use.decides or any(_decides(frame.f_back, kind, True) for kind in use.returns)
        frame = frame.f_back
    return False


def _position(frame: FrameType) -> data_flow.Position:
    key = frame.f_code, frame.f_lasti
    if key not in _positions:
        _positions[key] = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return _positions[key]
