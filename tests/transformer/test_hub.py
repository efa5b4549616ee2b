"""The real client against a hub of our own on this machine."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

import liverange as lr
from liverange.frontends.transformer.config import presets, read_architecture

TINY = presets()["tiny"]
FP8 = {"quantization": {"quant_algo": "FP8"}}
REPOSITORIES = {
    "lab/plain": {"main": {"config.json": TINY}, "v2": {"config.json": TINY | {"vocab_size": 7}}},
    "lab/fp8": {"main": {"config.json": TINY, "hf_quant_config.json": FP8}},
    "lab/exported": {"main": {"config.json": TINY, "onnx/model.onnx": {}}},
    "lab/packed": {"main": {"model-Q4_K_M.gguf": {}}},
    "lab/adapters": {"main": {"adapter_config.json": {}}},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        is_listing = path.startswith("/api/models/")
        owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/")
        revision, file = rest[1] if rest else "main", "/".join(rest[2:])
        files = REPOSITORIES.get(f"{owner}/{name}", {}).get(revision)
        if owner == "gated":
            self.answer(401, error="GatedRepo")
        elif f"{owner}/{name}" not in REPOSITORIES:
            self.answer(401, error="RepoNotFound")
        elif files is None:
            self.answer(404, error="RevisionNotFound")
        elif is_listing:
            self.answer(200, {"id": name, "siblings": [{"rfilename": f} for f in files]})
        elif file not in files:
            self.answer(404, error="EntryNotFound")
        else:
            self.answer(200, files[file], revision=revision)

    do_HEAD = do_GET

    def answer(self, status, content=None, error="", revision=""):
        body = json.dumps(content or {}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Error-Code", error)
        if revision:
            self.send_header("X-Repo-Commit", revision.encode().hex().ljust(40, "0"))
            self.send_header("ETag", f'"{abs(hash(body)):x}"')
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture(autouse=True)
def hub(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(
        "huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}"
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def go_offline(monkeypatch):
    """The endpoint becomes a port of ours on which nothing listens."""
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        yield lambda: monkeypatch.setenv("HF_ENDPOINT", address)


@pytest.mark.parametrize(
    ("name", "vocab"),
    [
        ("lab/plain", 512),
        ("lab/plain@v2", 7),
        ("https://huggingface.co/lab/plain", 512),
        ("hf.co/lab/plain/tree/v2?tab=files", 7),
        ("https://huggingface.co/lab/plain/blob/v2/config.json", 7),
    ],
)
def test_an_id_a_revision_and_a_pasted_address_are_read(name, vocab):
    assert read_architecture(name).vocab == vocab
    assert lr.plan(name).weight_bytes == lr.plan(TINY | {"vocab_size": vocab}).weight_bytes


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("gated/Llama-3.1-8B-Instruct", "Accept its terms.*preset llama-3.1-8b"),
        ("lab/absent", "no such model. Check the spelling"),
        ("lab/plain@v9", "no revision 'v9'"),
        ("lab/adapters", "base model"),
        ("lab/packed", "GGUF"),
        ("https://huggingface.co/lab/exported/blob/main/onnx/model.onnx", "ONNX file"),
    ],
)
def test_each_failure_has_its_own_remedy(name, remedy):
    with pytest.raises(lr.FileError, match=remedy) as caught:
        lr.serve(name)
    assert "401" not in str(caught.value)


def test_without_a_network_the_cache_serves_and_the_rest_is_explained(go_offline):
    assert lr.serve("lab/fp8").settings["weights"] == "fp8"
    go_offline()
    assert lr.serve("lab/fp8").settings["weights"] == "fp8"
    with pytest.raises(lr.FileError, match=r"no file or folder lab/plain.*cannot be reached"):
        lr.serve("lab/plain")


def test_a_mistyped_path_is_no_connection_error(tmp_path, go_offline):
    (tmp_path / "models/mine").mkdir(parents=True)
    go_offline()
    for typed, message in (("modles/mine", "mean models/mine"), ("models/mien", "Check the path")):
        with pytest.raises(lr.FileError, match=message) as caught:
            lr.serve(typed)
        assert "hub" not in str(caught.value)


def test_a_repository_of_onnx_files_is_not_planned_as_pytorch_in_silence():
    assert "onnx/model.onnx" in " ".join(lr.plan("lab/exported").warnings)
