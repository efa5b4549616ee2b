"""Starts a command in the sandbox, and looks after it from outside."""

import codecs
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from liverange.frontends.dry_run import gateway, sandbox
from liverange.support.errors import UsageError

_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}
"""No tracker can be reached in any case. These keep the script from failing or waiting for one."""


class Outcome(NamedTuple):
    status: int | None
    """None if it was killed for taking too long."""
    hidden: list[str]
    """File systems that it could not see."""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """`TemporaryDirectory` can follow a script's links as it unlocks what it must remove."""
    scratch = Path(tempfile.mkdtemp(prefix="liverange-dry-run-"))
    try:
        yield scratch
    finally:
        for parent, folders, _ in os.walk(scratch):
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink():
                    folder.chmod(0o700)
        shutil.rmtree(scratch, ignore_errors=True)


def run_confined(
    command: Sequence[str],
    scratch: Path,
    variables: Mapping[str, str],
    timeout: float,
    shared_fds: Sequence[int] = (),
) -> Outcome:
    """All that it writes goes to `scratch`, and all that it prints to our stderr."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    launcher = [sys.executable, "-I", "-S", sandbox.__file__, str(theirs.fileno()), str(scratch)]
    # It gets a pipe, since through our own stderr it could reopen and empty the user's log file.
    with ours, theirs:
        process = subprocess.Popen(
            [*launcher, *command],
            env=_environment(variables, scratch),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=(theirs.fileno(), *shared_fds),
            start_new_session=True,
        )
        theirs.close()
        printer = threading.Thread(target=_print_all, args=(process.stdout,), daemon=True)
        printer.start()
        try:
            return _supervise(process, ours, timeout)
        finally:
            process.kill()
            process.wait()
            printer.join()


def _supervise(process: subprocess.Popen[bytes], control: socket.socket, timeout: float) -> Outcome:
    text, handles, _, _ = socket.recv_fds(control, 2**17, 1)
    message = json.loads(text or '{"refused": "the sandbox ended while it was being set up"}')
    if "refused" in message:
        raise _refusal(message["refused"])
    with gateway.serving(socket.socket(fileno=handles[0])):
        try:
            return Outcome(process.wait(timeout), message["hidden"])
        except subprocess.TimeoutExpired:
            return Outcome(None, message["hidden"])


def _refusal(reason: str) -> UsageError:
    return UsageError(
        "dry-run did not start the script, because it cannot keep it from changing your files on "
        f"this machine ({reason}). It needs Linux 5.12 or later, overlayfs, and either root or "
        "user namespaces. In Docker, start the container with `--cap-add SYS_ADMIN --security-opt "
        "apparmor=unconfined`. On Ubuntu, see the setting "
        "kernel.apparmor_restrict_unprivileged_userns.",
        code="no-sandbox",
    )


def _environment(variables: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """The gateway uses the user's proxy, which cannot be reached from inside."""
    kept = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    return {
        **kept,
        **_TRACKERS_OFF,
        "MLFLOW_TRACKING_URI": f"sqlite:///{scratch}/mlflow.db",
        "HF_ENDPOINT": f"http://127.0.0.1:{sandbox.GATEWAY_PORT}",
        "HF_HUB_DISABLE_XET": "1",
        **variables,
    }


def _print_all(pipe: IO[bytes]) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with pipe:
        while data := os.read(pipe.fileno(), 2**16):
            print(decoder.decode(data), end="", file=sys.stderr, flush=True)
