"""Reading users' files and writing ours."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from int8doctor.errors import InputError

Content = TypeVar("Content")

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def open_input(path: Path, role: str) -> Iterator[BinaryIO]:
    """Open a file that must exist and hold data. `role` names it in errors, such as "model"."""
    try:
        with path.open("rb") as stream:
            start = stream.peek(len(_LFS_POINTER))
            if not start:
                raise InputError(f"the {role} {path.name} is empty; copy or write it again")
            if start.startswith(_LFS_POINTER):
                raise InputError(f"the {role} {path.name} is a Git LFS pointer; run `git lfs pull`")
            yield stream
    except OSError as error:
        raise InputError(f"cannot read the {role} {path}: {error.strerror or error}; check the path") from error


def decode_text(content: bytes, path: Path) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path.name} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error


def read_text(path: Path, role: str, *, may_be_empty: bool = False) -> str:
    if may_be_empty and path.is_file() and not path.stat().st_size:
        return ""
    with open_input(path, role) as stream:
        return decode_text(stream.read(), path)


def read_json(path: Path, role: str, kind: type[Content]) -> Content:
    """Raises `msgspec.ValidationError` for JSON that is not of this kind."""
    try:
        return msgspec.json.decode(read_text(path, role), type=kind, strict=False)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError as error:
        raise InputError(f"{path.name} is not valid JSON: {error}; copy or write it again") from error


def read_yaml(path: Path, role: str) -> object:
    try:
        return msgspec.yaml.decode(read_text(path, role))
    except msgspec.DecodeError as error:
        raise InputError(f"{path.name} is not valid YAML: {error}") from error


def sha256(path: Path) -> str:
    """The digest of a file. Of a folder, which may be a whole data set, that of its files' names and sizes."""
    digest = hashlib.sha256()
    if path.is_dir():
        for file in sorted(filter(Path.is_file, path.rglob("*"))):
            digest.update(os.fsencode(f"{file.relative_to(path).as_posix()} {file.stat().st_size}\n"))
        return digest.hexdigest()
    with open_input(path, "file") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


@contextmanager
def atomic_output(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content appears at `path` whole, or not at all."""
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    try:
        if path.is_char_device() or path.is_fifo():  # /dev/null must not be replaced by a file
            with path.open("wb") as stream:
                yield stream
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                yield stream
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}; choose another path") from error


def write_output(path: Path, content: str | bytes) -> None:
    with atomic_output(path) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


def refuse_overwrite(outputs: list[Path], inputs: list[Path]) -> None:
    for output in outputs:
        if output.exists() and any(source.exists() and output.samefile(source) for source in inputs):
            raise InputError(f"{output} is one of the inputs and would be overwritten; choose another path")
