"""A calculator of the tests' own on a free port, and requests to it.

As a script it starts the `liverange` that its argument names, and asks that for one answer.
"""

import http.client
import itertools
import json
import re
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

JSON = {"Content-Type": "application/json"}
_serials = itertools.count()
TENSORS = "allocator=none&overhead=0"
PHONE = {"width": 390, "height": 760}
DROP = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  const event = new Event("drop", { bubbles: true, cancelable: true });
  document.body.dispatchEvent(Object.assign(event, { dataTransfer }));
}"""


@contextmanager
def running(model=None):
    from liverange.ui.server import Server

    with Server(model, port=0) as server:
        threading.Thread(target=server.run, daemon=True).start()
        yield server
        server.stop()


def request(port, method, path, body=None, headers=JSON):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def ask(port, settings, path="/answer"):
    """The last message of each kind."""
    body = json.dumps({"asker": "test", "serial": next(_serials), "settings": settings})
    status, lines = request(port, "POST", path, body)
    assert status == 200, lines
    return {k: v for line in lines.splitlines() for k, v in json.loads(line).items()}


def send_file(port, name, contents):
    headers = {"Content-Type": "application/octet-stream"}
    return json.loads(request(port, "POST", f"/file?name={name}", contents, headers)[1])["file"]


def use_command(*program):
    """Gives its exit status after it has been told to end."""
    line = [*program, "ui", "tiny", "--port", "0", "--no-open"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)/", process.stdout.readline())[1])
            status, page = request(port, "GET", "/")
            assert status == 200
            assert "class Calculator" in page
            answer = ask(port, {"mode": "train", "model": "tiny", "device": "t4-16gb"})["answer"]
            assert answer["data"]["answers"][""]["verdict"]["fits"]
        finally:
            process.terminate()
    return process.returncode


if __name__ == "__main__":
    sys.exit(use_command(*sys.argv[1:]))
