"""Writing so that a crash leaves either the old state or the new."""

import hashlib
import os
import uuid
from pathlib import Path

import xxhash


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def share_like_its_folder(file: Path) -> None:
    """safetensors ignores the umask, and lets only the owner read."""
    file.chmod(file.parent.stat().st_mode & 0o666)


def replace_file(file: Path, content: bytes) -> None:
    partial = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content)
        publish(partial, file)
    finally:
        partial.unlink(missing_ok=True)


def publish(partial: Path, final: Path) -> None:
    """Give a file or folder its real name, once all of it is on the disk."""
    sync(*partial.rglob("*"), partial)
    partial.replace(final)
    sync(final.parent)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def checksum(file: Path) -> str:
    """What `xxh128sum` prints."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # pyright: ignore[reportArgumentType]
