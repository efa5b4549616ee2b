"""Runs a script on the mock, in the sandbox, and gives what was recorded."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from liverange.frontends.dry_run import mock
from liverange.frontends.dry_run.confinement import Outcome, run_confined, scratch_folder
from liverange.frontends.dry_run.recording import Effect, Ending, Recording
from liverange.support.errors import FileError, LiverangeError

_GRACE_SECONDS = 120
"""Beyond the time limit: for importing torch, and for writing the recording out."""
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


class ScriptError(LiverangeError):
    """The user's script did not run far enough to be planned."""

    code = "script-failed"


@dataclass(frozen=True)
class Card:
    """The GPU that a script sees. It can allocate past `memory_bytes`."""

    name: str = "Dry GPU"
    memory_bytes: int = 2**42
    capability: int = 80


@dataclass(frozen=True)
class Script:
    name: str
    """A path, or the name of a module."""
    arguments: Sequence[str] = ()
    is_module: bool = False


def record(
    script: Script, card: Card, devices: int | None, steps: int, seconds: float
) -> Recording:
    """With `devices`, the script runs as rank 0 of so many under `torchrun`."""
    if not script.is_module and not Path(script.name).is_file():
        raise FileError(f"there is no script {script.name}. To run a module, use -m.")
    mock.check_installation()
    with scratch_folder() as scratch, tempfile.TemporaryFile() as out:
        settings = {
            "script": script.name,
            "is_module": script.is_module,
            "steps": steps,
            "time_limit": seconds,
            "devices": devices,
            "output": out.fileno(),
            "variables": {name: os.environ.get(name) for name in _ALLOCATOR_VARIABLES},
        }
        command = [sys.executable, "-u", "-P", "-m", f"{__package__}.child.main"]
        outcome = run_confined(
            [*command, json.dumps(settings), *script.arguments],
            scratch,
            _variables(card, devices or 1, scratch),
            seconds + _GRACE_SECONDS,
            [out.fileno()],
        )
        out.seek(0)
        recording = Recording.read(out)
    _check(recording, outcome, script.name)
    return recording


def _variables(card: Card, count: int, scratch: Path) -> dict[str, str]:
    return {
        **mock.build(scratch),
        **dict.fromkeys(_ALLOCATOR_VARIABLES, "backend:native"),
        "DRY_GPU_NAME": card.name,
        "DRY_GPU_SHOWN": str(card.memory_bytes),
        "DRY_GPU_BYTES": str(2**44),
        "DRY_GPU_CC": str(card.capability),
        "DRY_GPU_COUNT": str(count),
        "DRY_GPU_USERS": str(scratch / "users"),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
        "DS_ACCELERATOR": "cuda",
        "OMP_NUM_THREADS": "1",
    }


def _check(recording: Recording, outcome: Outcome, name: str) -> None:
    if outcome.status is None:
        raise ScriptError(f"{name} was stuck in native code at the time limit.", "time_limit")
    if recording.ending is None:
        raise ScriptError(
            f"the process of {name} died with status {outcome.status}. Native code may have "
            "crashed on the mock GPU, or the host's memory run out."
        )
    if recording.ending is Ending.FAILED:
        causes = [f.text for f in recording.findings if f.effect is not Effect.NONE][-1:]
        if outcome.hidden and "FileNotFound" in recording.error:
            causes.append(f"The script could not see {', '.join(outcome.hidden)}.")
        if any(word in recording.error for word in ("URLError", "Connect", "gaierror")):
            causes.append(
                "A dry run reaches few hosts but the Hugging Face Hub: download it first."
            )
        raise ScriptError(" ".join([f"{name} failed: {recording.error.rstrip('.')}.", *causes]))
    if recording.allocations:
        return
    if recording.ending is Ending.TIME_LIMIT:
        raise ScriptError(f"{name} had not used the GPU when the time ran out.", "time_limit")
    raise ScriptError(
        f"{name} put nothing on the GPU. If it is a launcher, give the script that it starts, with "
        "--devices. If it has a flag for CUDA, add that."
    )
