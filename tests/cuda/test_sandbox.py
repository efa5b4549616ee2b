"""What a confined command can and cannot do. Its targets are scratch files and loopback servers."""

import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from liverange import LiverangeError
from liverange.frontends.dry_run import gateway
from liverange.frontends.dry_run.confinement import run_confined

CONFINE = """
import sys
from liverange import LiverangeError
from liverange.frontends.dry_run.confinement import run_confined, scratch_folder
with scratch_folder() as scratch:
    try:
        sys.exit(run_confined([sys.executable, "-c", sys.argv[1]], scratch, {}, 60)[0])
    except LiverangeError as error:
        sys.exit(f"{error.code}: {error}")
"""

WRITES = """
import ctypes, mmap, os, shutil, subprocess
open("kept.txt", "w").write("junk")
assert open("kept.txt").read() == "junk"
open("link", "a").write("junk")
with open("mapped.bin", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
    memory[:4] = b"junk"
assert ctypes.CDLL(None).unlink(b"native.txt") == 0
subprocess.check_call("echo > child.txt && chmod 000 mode.txt && mv moved.txt new", shell=True)
shutil.rmtree("out")
os.makedirs("out/again")
assert os.listdir("out") == ["again"]
open("/dev/stderr", "w").write("printed")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    work = tmp_path / "my work, 1:2"
    (work / "out").mkdir(parents=True)
    for name in ("kept.txt", "mapped.bin", "native.txt", "mode.txt", "moved.txt", "out/last.pt"):
        (work / name).write_text("weeks of training")
    (tmp_path / "elsewhere.txt").write_text("weeks of training")
    (work / "link").symlink_to(tmp_path / "elsewhere.txt")
    monkeypatch.chdir(work)
    return tmp_path


@pytest.fixture
def confined(folder, tmp_path_factory):
    def run(source, timeout=60):
        scratch = tmp_path_factory.mktemp("scratch")
        return run_confined([sys.executable, "-c", source], scratch, {}, timeout).status

    return run


def state(folder):
    files = {path: path.lstat() for path in folder.rglob("*")}
    return {p: (s.st_mode, s.st_mtime_ns, p.is_file() and p.read_bytes()) for p, s in files.items()}


@pytest.mark.parametrize("drops_privileges", [False, True])
def test_writes_seem_to_succeed_and_change_nothing(folder, drops_privileges, tmp_path_factory):
    """Without CAP_SYS_ADMIN, root takes the way of any other user."""
    is_root = os.geteuid() == 0 and shutil.which("setpriv")
    if drops_privileges and not is_root:
        pytest.skip("the other case is already without privileges")
    prefix = ["setpriv", "--bounding-set=-sys_admin"] if drops_privileges else []
    before, log = state(folder), tmp_path_factory.mktemp("logs") / "log"
    log.write_text("earlier lines\n")
    with log.open("a") as stderr:
        done = subprocess.run([*prefix, sys.executable, "-c", CONFINE, WRITES], stderr=stderr)
    assert (done.returncode, log.read_text()) == (0, "earlier lines\nprinted")
    assert state(folder) == before


def test_where_it_cannot_confine_it_refuses(confined, capsys):
    """Within the sandbox, no other can be made."""
    inner = "print('it ran')"
    assert confined(f"import sys; sys.argv = ['', {inner!r}]\n{CONFINE}") == 1
    said = capsys.readouterr().err
    assert "no-sandbox: dry-run did not start the script" in said
    assert "it ran" not in said


def test_servers_of_this_machine_cannot_be_reached(confined):
    with socket.create_server(("127.0.0.1", 0)) as tracker, socket.socket(socket.AF_UNIX) as local:
        local.bind("daemon.sock")
        local.listen()
        source = f"""
import socket
assert socket.socket().connect_ex({tracker.getsockname()})
assert socket.socket(socket.AF_UNIX).connect_ex("daemon.sock")
assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
"""
        assert confined(source) == 0


def test_it_sees_no_gpu_and_no_other_process(confined, capsys):
    assert confined("import os; print(*sorted(os.listdir('/dev')), *os.listdir('/proc'))") == 0
    names = capsys.readouterr().err.split()
    devices = "fd full null random shm stderr stdin stdout urandom zero"
    assert " ".join(names[:10]) == devices
    assert [name for name in names if name.isdigit()] == ["1", "2"]


def test_its_children_end_with_it(confined, tmp_path):
    mark = f"sleeper-{tmp_path.name}-{os.getpid()}"
    child = [sys.executable, "-c", "import time; time.sleep(60)", mark]
    source = f"import subprocess, time; subprocess.Popen({child}, start_new_session=True)"
    start = time.monotonic()
    assert (confined(source), confined(f"{source}; time.sleep(60)", 1)) == (0, None)
    assert time.monotonic() - start < 50
    assert subprocess.run(["grep", "-qs", f"{mark[:-1]}[{mark[-1]}]", *_command_lines()]).returncode


def _command_lines():
    return list(Path("/proc").glob("[0-9]*/cmdline"))


class Server(HTTPServer):
    """It stands for the Hub, or with no `files_at`, for the host of its large files."""

    def __init__(self, files_at=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.files_at, self.seen = f"http://127.0.0.1:{self.server_port}", files_at, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.server.seen.append((self.command, self.path, self.headers["Authorization"]))
        self.send_response(302 if self.server.files_at else 200)
        if self.server.files_at:
            self.send_header("Location", f"{self.server.files_at}/blob")
            self.send_header("X-Linked-Size", "7")
        self.end_headers()
        self.wfile.write(b"" if self.server.files_at else b"weights")

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


CLIENT = """
import os, urllib.error, urllib.request
def ask(method, path):
    data = b"junk" if method in ("POST", "PUT") else None
    url = os.environ["HF_ENDPOINT"] + path
    request = urllib.request.Request(url, data, {"Authorization": "token"}, method=method)
    try:
        return urllib.request.urlopen(request)
    except urllib.error.HTTPError as error:
        return error
assert ask("HEAD", "/a/b/resolve/main/w").headers["X-Linked-Size"] == "7"
assert ask("GET", "/a/b/resolve/main/w").read() == b"weights"
for method, path in [("POST", "/api/models/a/b/commit/main"), ("POST", "/api/repos/create"),
        ("PUT", "/a/b/resolve/main/w"), ("DELETE", "/api/models/a/b"), ("HEAD", "/api/telemetry/x"),
        ("POST", "/api/models/a/b/commit/paths-info/main"), ("GET", "/log?loss=1"),
        ("GET", "/-/" + FILES + "/resolve/ping"), ("HEAD", "/-/" + FILES + "/resolve/ping")]:
    assert ask(method, path).status in (403, 501), (method, path)
"""


def test_the_hub_gets_downloads_only_and_its_file_host_no_token(confined, monkeypatch):
    with Server() as files, Server(files.url) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert confined(f"FILES = {files.url!r}\n{CLIENT}") == 0
    assert hub.seen == [(method, "/a/b/resolve/main/w", "token") for method in ("HEAD", "GET")]
    assert files.seen == [("GET", "/blob", None)]


DOWNLOADS = """
import sys, torch, urllib.request
torch.hub.download_url_to_file(sys.argv[1] + "resnet.pth", "resnet.pth", progress=False)
assert open("resnet.pth").read() == "weights"
for url, data in ((sys.argv[1] + "log?loss=1", None), (sys.argv[1] + "log", b"junk")):
    try:
        urllib.request.urlopen(url, data)
    except OSError as error:
        assert error.code == 403
torch.ones(9).cuda() @ torch.ones(8, 2).cuda()
"""


def test_a_script_downloads_from_a_listed_host_and_has_no_verdict_if_it_fails(dry_run, monkeypatch):
    with Server() as files:
        host = f"http://localhost:{files.server_port}/"
        monkeypatch.setattr(gateway, "FILE_HOSTS", (host,))
        monkeypatch.setenv("no_proxy", "localhost")
        with pytest.raises(LiverangeError, match=r"failed: RuntimeError at train\.py:9: .*shapes"):
            dry_run(DOWNLOADS, host, budget="8GiB")
    assert files.seen == [("GET", "/resnet.pth", None)]
