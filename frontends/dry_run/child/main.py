"""The script's process: it patches PyTorch and its libraries, and runs the script as `__main__`."""

import faulthandler
import json
import os
import runpy
import sys
import threading
import traceback
from typing import NoReturn

from liverange.frontends.dry_run.child import (
    checkpoints,
    cuda_libraries,
    distributed,
    network,
    operators,
    source_lines,
    trainer,
)
from liverange.frontends.dry_run.child.recorder import Recorder
from liverange.frontends.dry_run.recording import Ending


def main() -> NoReturn:
    faulthandler.enable(all_threads=False)
    settings = json.loads(sys.argv[1])
    os.set_inheritable(settings["output"], False)
    recorder = Recorder(os.fdopen(settings["output"], "w"), settings["steps"])
    recorder.install()
    operators.install(cuda_libraries.install(), recorder.flush)
    checkpoints.install()
    network.install()
    trainer.install(recorder)
    distributed.install(recorder, settings["devices"])
    # The allocator has started with its defaults, which do not depend on the device's size.
    for name, value in settings["variables"].items():
        del os.environ[name]
        os.environ.update({} if value is None else {name: value})
    timer = threading.Timer(settings["time_limit"], recorder.finish, [Ending.TIME_LIMIT])
    timer.daemon = True
    timer.start()
    try:
        _variables = _run(settings["script"], settings["is_module"], sys.argv[2:])
    except SystemExit as stop:
        recorder.exit(stop.code)
    except BaseException as error:
        recorder.finish(Ending.FAILED, _report(error))
    recorder.finish(Ending.FINISHED)


def _run(script: str, is_module: bool, arguments: list[str]) -> object:
    """Gives the script's variables, which keep its tensors alive to the end."""
    sys.argv = [script, *arguments]
    if is_module:
        sys.path.insert(0, os.getcwd())
        variables = runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
        variables = runpy.run_path(os.path.abspath(script), run_name="__main__")
    for thread in threading.enumerate():
        is_pool = thread.name.startswith("ThreadPoolExecutor") or "Manager" in type(thread).__name__
        if thread is not threading.current_thread() and not thread.daemon and not is_pool:
            thread.join()
    return variables


def _report(error: BaseException) -> str:
    """Prints its traceback without our frames, and gives one line about it."""
    report = traceback.TracebackException.from_exception(error)
    nobody = source_lines.Owner.NOBODY
    report.stack[:] = [f for f in report.stack if source_lines.owner(f.filename) is not nobody]
    print("".join(report.format()), end="", file=sys.stderr)
    user, _ = source_lines.innermost((f.filename, f.lineno or 0) for f in reversed(report.stack))
    place = f" at {source_lines.short(user)}" if user else ""
    return f"{type(error).__name__}{place}: {' '.join(str(error).split())[:300]}"


if __name__ == "__main__":
    main()
