"""The sandbox's only way out: it relays downloads from a few known hosts, and nothing else.

The script's libraries are told that this server is the Hugging Face Hub. Requests that read files
or listings go on to the real one. A file on another host is asked for as `/-/URL`. All other
requests are refused here. Even a GET can report to a tracker, so the hosts are listed.
"""

import os
import re
import shutil
import socket
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

FILE_HOSTS = (
    "https://download.pytorch.org/",
    "https://ossci-datasets.s3.amazonaws.com/",
    "https://raw.githubusercontent.com/",
    "https://www.cs.toronto.edu/",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
)
"""Where torchvision has its weights, MNIST and CIFAR, and where examples keep their text."""
_READS = re.compile(r"/api/(models|datasets|resolve-cache)/|/api/whoami-v2$|/[^?]+/resolve/")
_READS_BY_POST = re.compile(r"/api/(models|datasets)/[^/]+(/[^/]+)?/paths-info/[^/]+$")
_SENT = ("Authorization", "Range", "Accept", "Accept-Encoding", "Content-Type", "User-Agent")
_NOT_RETURNED = ("connection", "transfer-encoding", "keep-alive", "location", "date", "server")
_TIMEOUT = 60


def _hub() -> str:
    return os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Large files lie on other hosts, which must not get the user's token."""

    def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:
        request, url = arguments[0], arguments[-1]
        is_same_host = urlsplit(url).netloc == urlsplit(request.full_url).netloc
        if request.method == "HEAD" and not is_same_host:
            return None  # The Hub's own answer has the file's size and version.
        headers = {k: v for k, v in request.header_items() if k in request.headers}
        if not is_same_host:
            headers.pop("Authorization", None)
        return urllib.request.Request(url, request.data, headers, method=request.method)


class _Relay(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        url = self.path.removeprefix("/-/")
        if url == self.path:
            self._to_hub(_READS)
        elif url.startswith(FILE_HOSTS) and "?" not in url:
            self._relay(urllib.request.Request(url, method="GET"))
        else:
            self.send_error(403, "A dry run cannot reach this host. Download the file first")

    def do_HEAD(self) -> None:
        self._to_hub(_READS)

    def do_POST(self) -> None:
        self._to_hub(_READS_BY_POST)

    def _to_hub(self, allowed: re.Pattern[str]) -> None:
        if not allowed.match(self.path) or "/../" in self.path or self.path.startswith("/-/"):
            self.send_error(403, "A dry run only downloads")
            return
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length) if self.command == "POST" else None
        headers = {name: self.headers[name] for name in _SENT if name in self.headers}
        self._relay(urllib.request.Request(_hub() + self.path, body, headers, method=self.command))

    def _relay(self, request: urllib.request.Request) -> None:
        try:
            response = urllib.request.build_opener(_Redirects).open(request, timeout=_TIMEOUT)
        except HTTPError as error:
            response = error
        except (OSError, HTTPException):
            return  # The client sees a broken connection, and falls back on its cache.
        with response, suppress(OSError, HTTPException):
            self._answer(response)

    def _answer(self, response: Any) -> None:
        is_elsewhere = "Location" in response.headers and 300 <= response.status < 400
        self.send_response(200 if is_elsewhere else response.status)
        for name, value in response.headers.items():
            is_wrong_length = is_elsewhere and name.lower() == "content-length"
            if name.lower() not in _NOT_RETURNED and not is_wrong_length:
                self.send_header(name, value.replace(_hub(), f"http://{self.headers['Host']}"))
        self.end_headers()
        if self.command != "HEAD":
            shutil.copyfileobj(response, self.wfile)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged."""


@contextmanager
def serving(listener: socket.socket) -> Iterator[None]:
    """Answers on a socket that is already listening, and closes it afterwards."""
    with ThreadingHTTPServer(listener.getsockname(), _Relay, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
