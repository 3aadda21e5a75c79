"""Writing files so that a kill or a full disk never leaves half of one."""

import errno
import fcntl
import json
import logging
import math
import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import IO, Any

from truestep.errors import UsageError
from truestep.utils.environment import expanded


class WriteFailed(UsageError):
    def __init__(self, path: Path, error: BaseException) -> None:
        super().__init__(
            f"Could not write {path}: {getattr(error, 'strerror', None) or error}. "
            "What was saved before is whole. "
            "Free some space or fix the permissions, then try again."
        )


def output_file(out: Path, source: str | Path) -> Path:
    """A command's --out, unless writing it would do harm."""
    out = expanded(out)
    if out.is_dir():
        raise UsageError(f"--out must name a file, but {out} is a folder.")
    if out.exists() and os.path.exists(source) and out.samefile(source):  # noqa: PTH110
        raise UsageError(f"--out would overwrite the input, {out}.")
    return out


def temporary_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.tmp")


def remove_temporaries(folder: Path) -> None:
    """Clear away what a killed writer left."""
    for leftover in folder.rglob(".*.tmp"):
        leftover.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """A temporary file that, once complete and on disk, takes the place of `path`."""
    temporary = temporary_for(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        temporary.replace(path)
        if durable:
            with suppress(OSError):  # some network file systems can't sync a folder
                sync(path.parent)
    except OSError as error:
        raise WriteFailed(path, error) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def made_if_used(folder: Path) -> Iterator[None]:
    """Make a folder, and take it away again if it was new and stays empty."""
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WriteFailed(folder, error) from error
    try:
        yield
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def duplicate(source: Path, target: Path) -> None:
    """Atomically make `target` hold what `source` holds, by a hard link where there are such."""
    temporary = temporary_for(target)
    try:
        os.link(source, temporary)
        temporary.replace(target)
        temporary.unlink(missing_ok=True)  # renaming does nothing if both were one file already
    except OSError:
        with atomic_write(target) as file, source.open("rb") as original:
            shutil.copyfileobj(original, file)


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    with atomic_write(path, durable=durable) as file:
        file.write(text.encode(errors="replace"))


def write_json(path: Path, value: Any, *, durable: bool = True, indent: int | None = 2) -> None:
    write_text(path, strict_json(value, indent) + "\n", durable=durable)


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON in which a number that is not finite is null."""
    try:
        return json.dumps(value, allow_nan=False, indent=indent, default=_as_text)
    except ValueError:
        return json.dumps(_finite(value), allow_nan=False, indent=indent, default=_as_text)


def _as_text(value: Any) -> str:
    """YAML has dates, and JSON doesn't."""
    if not isinstance(value, date):
        raise TypeError(f"A {type(value).__name__} can't be written as JSON.")
    return value.isoformat()


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file; empty if the file is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


log = logging.getLogger(__name__)

# A POSIX lock is not inherited by forked loader workers, which may outlive a killed run. But it
# doesn't exclude its own process, and closing any descriptor of the file would drop it.
_held_here: set[Path] = set()


class FolderInUse(UsageError):
    def __init__(self, folder: Path, holder: str) -> None:
        super().__init__(
            f"{folder} is in use by {holder or 'another process'}. "
            "Wait for it to end or stop it, or choose another folder."
        )


class FolderLock:
    """Taking and releasing it leaves the folder as it was, unless it was signed."""

    def __init__(self, folder: Path) -> None:
        self._path = folder.resolve() / ".lock"

    def __enter__(self) -> "FolderLock":
        if self._path in _held_here:
            raise FolderInUse(self._path.parent, "this process")
        self._ours_to_remove = not self._path.exists()
        while not self._acquire():
            pass
        _held_here.add(self._path)
        return self

    def _acquire(self) -> bool:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise WriteFailed(self._path.parent, error) from error
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                holder = os.read(self._descriptor, 200).decode(errors="replace")
                os.close(self._descriptor)
                raise FolderInUse(self._path.parent, holder) from None
            log.warning(f"{self._path.parent} can't be locked, so a second writer goes unnoticed.")
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(self._descriptor), self._path.stat()):
                return True
        os.close(self._descriptor)  # the last holder removed this file while it was being opened
        return False

    def sign(self) -> None:
        """Leave this process's name, for whoever is refused."""
        self._ours_to_remove = True
        with suppress(OSError):
            os.ftruncate(self._descriptor, 0)
            os.write(self._descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())

    def __exit__(self, *_: object) -> None:
        if self._ours_to_remove:
            self._path.unlink(missing_ok=True)
        os.close(self._descriptor)
        _held_here.discard(self._path)


def is_locked(folder: Path) -> bool:
    """Whether a living process is writing the folder."""
    path = folder.resolve() / ".lock"
    if path in _held_here:
        return True
    with suppress(OSError), path.open("rb") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
    return False
