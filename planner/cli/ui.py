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
    """A calculator in the browser, for training, serving and ONNX files.

    MODEL is one to start with: a preset, a config, a hub id or an ONNX file.
    """
    from liverange.ui.server import Server

    with Server(model, port) as server:
        click.echo(f"The calculator is at {server.url} until you press Ctrl-C.")
        _serve(server.run, None if no_open else server.url)


def _serve(run: Callable[[], None], opened: str | None) -> None:
    if opened:  # Opening a browser can block until it is closed.
        threading.Thread(target=webbrowser.open, args=[opened], daemon=True).start()
    sys.setswitchinterval(_SWITCH_SECONDS)  # A new request must not wait for a slow one.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that copies of files go.
    run()
