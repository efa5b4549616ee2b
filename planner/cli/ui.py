"""`liverange ui`"""

import signal
import sys
import threading
import webbrowser
from collections.abc import Callable

import click

_SWITCH_SECONDS = 0.001


@click.command("ui")
@click.argument("model", required=False)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="Default: 8417, or any if that is taken. 0 is any free port.",
)
@click.option("--no-open", is_flag=True, help="Print the address, and open no browser.")
def command(model: str | None, port: int | None, no_open: bool) -> None:
    """A calculator in the browser, for exported models, training and serving.

    MODEL is one to start with: a preset, a config, a hub id, or an ONNX or .tflite file.
    """
    from liverange.ui.server import Server

    with Server(model, port) as server:
        click.echo(f"The calculator is at {server.url} until you press Ctrl-C.")
        _serve(server.run, None if no_open else server.url)


def _serve(run: Callable[[], None], opened: str | None) -> None:
    if opened:  # Opening a browser can block until it is closed.
        threading.Thread(target=webbrowser.open, args=[opened], daemon=True).start()
    sys.setswitchinterval(_SWITCH_SECONDS)  # A new request must not wait for a slow one.
    for name in ("SIGTERM", "SIGHUP"):  # Each ends it as Ctrl-C does, so that copies of files go.
        number = getattr(signal, name, None)  # Windows has no SIGHUP, and nohup ignores it.
        if number and signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    run()
