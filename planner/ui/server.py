"""The calculator's server. It listens on the loopback, and answers only its own page.

Any site that a user visits can send requests to the loopback, or point a name of its own there.
The first carry that site's `Origin` and the second its `Host`, and both are refused.
"""

import json
import socket
from collections.abc import Iterable
from functools import cached_property
from importlib import resources
from typing import Any, Self

from markupsafe import Markup
from werkzeug import exceptions
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.utils import send_file
from werkzeug.wrappers import Request, Response

from liverange.report import html as render
from liverange.support.errors import UsageError
from liverange.support.units import format_size
from liverange.ui.answers import Calculator
from liverange.ui.form import NUMBERS, SEARCH_FIELDS, form_json, modes, search_json
from liverange.ui.library import FRESH, PASTED, Library
from liverange.ui.settings import Settings
from liverange.ui.worker import Worker

HOST = "127.0.0.1"
USUAL_PORT = 8417
"""The same each time if it is free, so that a bookmark keeps working."""
MAX_REQUEST_BYTES = 2**20
MAX_FILE_BYTES = 2**31
_SCRIPTS = ("fields", "form", "asking", "results", "pin", "layouts", "calculator")


class _Handler(WSGIRequestHandler):
    disable_nagle_algorithm = True
    timeout = 60

    def log(self, type: str, message: str, *args: Any) -> None:
        """A line for each request would bury the address."""


class Server:
    def __init__(self, model: str | None = None, port: int | None = None) -> None:
        """Port 0 is any free one."""
        self._library = Library(model)
        with _listener(port) as listener:
            self.port: int = listener.getsockname()[1]
            self._server = make_server(
                HOST,
                self.port,
                Request.application(self._respond),
                threaded=True,
                request_handler=_Handler,
                fd=listener.fileno(),
            )
        self._calculator, self._worker = Calculator(self._library), Worker()

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}/"

    def run(self) -> None:
        """Until Ctrl-C, or until another thread calls `stop`."""
        self._server.serve_forever()

    def stop(self) -> None:
        self._server.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.server_close()
        self._worker.close()
        self._library.close()

    def _respond(self, request: Request) -> Response:
        try:
            self._expect_own(request)
            response = self._route(request)
        except exceptions.HTTPException as refusal:
            response = Response(refusal.description, refusal.code, mimetype="text/plain")
        policy = f"default-src 'none'; script-src 'sha256-{render.script_hash(self._script)}'"
        policy += "; style-src 'unsafe-inline'; img-src data:; connect-src 'self'"
        response.headers["Content-Security-Policy"] = f"{policy}; frame-ancestors 'none'"
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Cache-Control"] = "no-store"
        return response

    def _expect_own(self, request: Request) -> None:
        host, origin = request.headers.get("Host", "").lower(), request.headers.get("Origin")
        port = "" if self.port == 80 else f":{self.port}"
        if host not in (f"{HOST}{port}", f"localhost{port}"):
            raise exceptions.Forbidden(f"This calculator answers only at {self.url}")
        if origin not in (None, f"http://{host}"):
            raise exceptions.Forbidden("This calculator answers only its own page.")

    def _route(self, request: Request) -> Response:
        calculator = self._calculator
        works = {"/answer": calculator.answer, "/page": calculator.page, "/fit": calculator.fit}
        if (request.method, request.path) == ("GET", "/"):
            return Response(self._page, mimetype="text/html")
        if (request.method, request.path) == ("GET", "/shrunk"):
            shrinker = calculator.shrinker
            if shrinker.path is None or request.args.get("key") != shrinker.key:
                raise exceptions.NotFound("That file is no longer kept. Press Make it fit again.")
            return send_file(shrinker.path, request.environ, as_attachment=True)
        if (request.method, request.path) == ("POST", "/file"):
            _expect_body(request, "application/octet-stream", MAX_FILE_BYTES)
            try:
                key = self._library.add_file(request.args.get("name", ""), request.stream)
            except OSError as error:
                raise exceptions.InternalServerError(
                    f"No copy could be kept: {error.strerror}."
                ) from None
            return _lines([{"file": key}])
        if request.method != "POST" or request.path not in works:
            raise exceptions.NotFound(f"The calculator is at {self.url}")
        _expect_body(request, "application/json", MAX_REQUEST_BYTES)
        page, serial, texts = _read(request)
        work = works[request.path]
        return _lines(self._worker.stream(page, serial, lambda to: work(Settings.read(texts), to)))

    @cached_property
    def _script(self) -> str:
        views = (render.asset(f"{name}.js") for name in render.VIEWS)
        return "\n".join([*views, *(_asset(f"{name}.js") for name in _SCRIPTS)])

    @cached_property
    def _page(self) -> str:
        setup = {
            "modes": {name: form_json(mode) for name, mode in modes().items()},
            "searches": {name: search_json(name) for name in SEARCH_FIELDS},
            "models": list(self._library.configs),
            "start": self._library.start,
            "fresh": FRESH,
            "largest_config": MAX_REQUEST_BYTES // 2,
            "pasted": PASTED,
            "numbers": NUMBERS,
            "largest_file": MAX_FILE_BYTES,
        }
        styles = [*map(render.asset, render.STYLES), _asset("calculator.css")]
        return (
            render.environment()
            .from_string(_asset("calculator.html"))
            .render(
                style=Markup("\n".join(styles)),
                script=Markup(self._script),
                setup=Markup(json.dumps(setup).replace("<", "\\u003c")),
            )
        )


def _listener(port: int | None) -> socket.socket:
    try:
        return socket.create_server((HOST, USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listener(0)
        cause = (error.strerror or "").partition(" (")[0].lower()
        raise UsageError(f"cannot listen on port {port}: {cause}. Choose another --port.") from None


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text("utf-8")


def _expect_body(request: Request, kind: str, limit: int) -> None:
    """Another site's form can send neither of these types without asking, which is refused."""
    if request.mimetype != kind:
        raise exceptions.UnsupportedMediaType(f"Send {kind}.")
    if request.content_length is None:
        raise exceptions.LengthRequired("Say how long the request is.")
    if request.content_length > limit:
        raise exceptions.RequestEntityTooLarge(f"A request may have up to {format_size(limit)}.")


def _read(request: Request) -> tuple[str, int, dict[str, str]]:
    try:
        asked = json.loads(request.get_data())
        asker, serial, texts = asked["asker"], asked["serial"], asked["settings"]
        if (
            type(asker) is str
            and type(serial) is int
            and all(type(v) is str for v in texts.values())
        ):
            return asker, serial, texts
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise exceptions.BadRequest("Send an asker, a serial number and settings of text, as JSON.")


def _lines(messages: Iterable[object]) -> Response:
    lines = (json.dumps(message, separators=(",", ":")) + "\n" for message in messages)
    return Response(lines, mimetype="application/x-ndjson")
