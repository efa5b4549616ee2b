"""A model's small files from the Hugging Face hub, and a remedy for each way that this fails."""

import os
import re
from dataclasses import dataclass
from types import ModuleType
from urllib.parse import unquote

from liverange.support.errors import FileError, UsageError

_NAME = r"(?P<name>[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*)"
_ID = re.compile(rf"{_NAME}(@(?P<revision>[\w./-]+))?", re.ASCII)
_ADDRESS = re.compile(
    rf"(https?://)?(www\.)?(huggingface\.co|hf\.co)/{_NAME}"
    r"(/(tree|blob|resolve|raw|commit)/(?P<revision>[\w.%-]+)(/(?P<file>[^?#]*))?)?/?([?#].*)?",
    re.ASCII,
)
_SECONDS = 10


class Unavailable(FileError):
    """The hub did not give what was asked of it."""


@dataclass
class Repository:
    name: str
    revision: str | None = None
    is_offline: bool = False
    """Once one request has had no answer, the client's many retries are spared."""

    def files(self) -> list[str] | None:
        """None if the hub does not say. A download then finds the cause, or a cached copy."""
        api = _library(self.name).HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
        try:
            info = api.model_info(self.name, revision=self.revision, timeout=_SECONDS)
        except Exception as error:  # The library passes on whatever its HTTP client raises.
            self.is_offline = _status(error) is None
            return None
        return [file.rfilename for file in info.siblings or ()]

    def download(self, file: str) -> str:
        library, endpoint = _library(self.name), os.environ.get("HF_ENDPOINT")
        try:
            return str(
                library.hf_hub_download(
                    self.name,
                    file,
                    revision=self.revision,
                    endpoint=endpoint,
                    local_files_only=self.is_offline,
                )
            )
        except Exception as error:
            raise Unavailable(self._explained(error, file)) from None

    def optional(self, file: str, files: list[str] | None) -> str | None:
        """Without a list of the files, only a copy in the cache is found."""
        if files is not None:
            return self.download(file) if file in files else None
        cached = _library(self.name).try_to_load_from_cache(self.name, file, revision=self.revision)
        return cached if isinstance(cached, str) else None

    def _explained(self, error: Exception, file: str) -> str:
        kinds = {kind.__name__ for kind in type(error).__mro__}
        status = _status(error) or _status(error.__cause__)
        login = "log in with `hf auth login` or set HF_TOKEN"
        if "GatedRepoError" in kinds:
            return f"{self.name} is gated. Accept its terms on its page of the hub, and {login}."
        if "RepositoryNotFoundError" in kinds:
            return (
                f"there is no file or folder {self.name}, and the hub shows no such model. "
                f"Check the spelling. If it is private, {login}."
            )
        if "RevisionNotFoundError" in kinds:
            return f"{self.name} has no revision {self.revision!r}. Name a branch, tag or commit."
        if "EntryNotFoundError" in kinds and "LocalEntryNotFoundError" not in kinds:
            return f"{self.name} has no {file}. If it holds adapters, name their base model."
        if status in (401, 403):
            return f"the hub refused to give {self.name}. Check your token's rights, or {login}."
        cause = f"answered with status {status}" if status else "cannot be reached"
        return (
            f"there is no file or folder {self.name}. Check the path. If it is a hub id: the hub "
            f"{cause}, and no copy is cached. Try again online, or give its config.json."
        )


def repository(source: str) -> Repository | None:
    """From `owner/name`, `owner/name@revision`, or the address of one of its pages."""
    address = _ADDRESS.fullmatch(source.strip())
    if address and (address["file"] or "").lower().endswith((".onnx", ".gguf")):
        kind = "an ONNX" if address["file"].lower().endswith(".onnx") else "a GGUF"
        raise FileError(f"{source} is the address of {kind} file. Only configs are downloaded.")
    found = address or _ID.fullmatch(source)
    if found is None:
        return None
    return Repository(found["name"], found["revision"] and unquote(found["revision"]))


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _library(name: str) -> ModuleType:
    try:
        import huggingface_hub
    except ImportError:
        raise UsageError(
            f"there is no file or folder {name}. If that is a hub id, install the package that "
            "downloads configs: pip install huggingface_hub.",
            option="model",
        ) from None
    return huggingface_hub
