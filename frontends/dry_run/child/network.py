"""Downloads go through the gateway, the Hub's weights are skipped, and uploads seem to succeed.

Nothing here is needed for safety, since the gateway refuses every upload.
"""

import json
import os
import struct
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future
from typing import IO, Any
from urllib.parse import urlsplit

from liverange.frontends.dry_run.child.patching import after_import, do_nothing, wrap

_SMALL_FILE = 2**22
_SMALL_TENSOR = 2**16
_UPLOADS = ("create_commit", "upload_file", "upload_folder", "upload_large_folder", "delete_file")
_CHANGES = ("create_branch", "create_tag", "preupload_lfs_files", "update_repo_settings")


class _ThroughGateway(urllib.request.BaseHandler):
    """torchvision and `torch.hub` download with urllib."""

    handler_order = 100

    def __init__(self) -> None:
        self._gateway = os.environ["HF_ENDPOINT"]

    def default_open(self, request: urllib.request.Request) -> Any:
        if request.type not in ("http", "https") or request.host.startswith("127.0.0.1"):
            return None
        url = f"{self._gateway}/-/{request.full_url}"
        return urllib.request.urlopen(urllib.request.Request(url, method=request.get_method()))


def install() -> None:
    urllib.request.install_opener(urllib.request.build_opener(_ThroughGateway()))
    after_import("huggingface_hub.file_download", _skip_weights)
    after_import("huggingface_hub.hf_api", _skip_uploads)
    after_import("huggingface_hub.repocard", lambda m: setattr(m.RepoCard, "validate", do_nothing))


def _skip_weights(module: Any) -> None:
    wrap(module, "http_get", _download)
    module._check_disk_space = do_nothing


def _download(download: Callable[..., None], url: str, file: IO[bytes], **options: Any) -> None:
    """Of a large safetensors file it fetches the header and the small tensors of integers."""
    size, path = options.get("expected_size") or 0, urlsplit(url).path
    if size < _SMALL_FILE or not path.endswith(".safetensors") or path.startswith("/datasets/"):
        return download(url, file, **options)

    def fetch(start: int, end: int) -> bytes:
        headers = {**(options.get("headers") or {}), "Range": f"bytes={start}-{end - 1}"}
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as response:
            if response.status != 206:  # This server sends the file from its start.
                for skipped in range(0, start, _SMALL_FILE):
                    response.read(min(_SMALL_FILE, start - skipped))
            data: bytes = response.read(end - start)
        file.seek(start)
        file.write(data)
        return data

    data_start = 8 + struct.unpack("<Q", fetch(0, 8))[0]
    header = json.loads(fetch(8, data_start))
    header.pop("__metadata__", None)
    for tensor in header.values():
        start, end = tensor["data_offsets"]
        if 0 < end - start < _SMALL_TENSOR and not tensor["dtype"].startswith(("F", "BF")):
            fetch(data_start + start, data_start + end)
    file.truncate(size)


def _skip_uploads(module: Any) -> None:
    def create_repo(_: Any, repo_id: str, **__: Any) -> Any:
        owner = "" if "/" in repo_id else "dry-run/"
        return module.RepoUrl(f"{module.constants.ENDPOINT}/{owner}{repo_id}")

    def upload(*_: Any, run_as_future: bool = False, **__: Any) -> Any:
        url = f"{module.constants.ENDPOINT}/dry-run/nothing/commit/0"
        commit = module.CommitInfo(
            commit_url=url, commit_message="", commit_description="", oid="0"
        )
        future = Future[Any]()
        future.set_result(commit)
        return future if run_as_future else commit

    methods: dict[str, Callable[..., Any]] = {"create_repo": create_repo}
    methods |= dict.fromkeys(_UPLOADS, upload) | dict.fromkeys(_CHANGES, do_nothing)
    for name, method in methods.items():
        setattr(module.HfApi, name, method)
        setattr(module, name, getattr(module.api, name))
