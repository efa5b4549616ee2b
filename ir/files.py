"""Text files as people save them, and writes that are whole or not at all."""

import codecs
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from liverange.ir.errors import FileError, LimitError

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 256 * 2**20

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: PathLike, limit: int = MAX_TEXT_BYTES) -> str:
    """A file's text with `\\n` line ends, whatever its byte-order mark."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise LimitError(f"{path} is larger than {limit:,} bytes, the limit for this kind of file.")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise FileError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def atomic_file(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".{secrets.token_hex(8)}.part")
    try:
        if Path(path).exists() and not Path(path).is_file():  # A pipe or a device stays what it is.
            with open(path, "wb") as stream:
                yield stream
            return
        try:
            with open(draft, "xb") as file:
                yield file
            os.replace(draft, final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}. Choose another path.") from None


def write_text(path: PathLike, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode("utf-8", "replace"))
