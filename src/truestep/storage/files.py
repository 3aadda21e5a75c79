"""Safe access to files: atomic writes, strict JSON, and a lock against a second writer."""

import errno
import fcntl
import json
import os
import re
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date
from itertools import count
from pathlib import Path
from typing import IO, Any

from truestep.errors import UsageError
from truestep.utils.concealing import hide
from truestep.utils.console import log
from truestep.utils.environment import expanded

# A POSIX lock is not inherited by forked loader workers, which may outlive a killed run. But it
# doesn't exclude its own process, and closing any descriptor of the file would drop it.
_held_here: dict[Path, os.stat_result] = {}  # each locked folder, and what identifies it
TEMPORARY = re.compile(r"\.(.+)\.\d+\.tmp")  # the names that `temporary_for` gives


class WriteFailed(UsageError):
    def __init__(self, path: Path, error: BaseException) -> None:
        super().__init__(
            f"Could not write {path}: {getattr(error, 'strerror', None) or error}. "
            "What was saved before is intact. "
            "Free some space or fix the permissions, then try again."
        )


class ReadFailed(UsageError):
    def __init__(self, path: Path, error: OSError) -> None:
        super().__init__(
            f"Could not read {path}: {error.strerror or error}. That says nothing of its content, "
            "so it is left as it is. Check the disk and the permissions, then try again."
        )


def output_file(out: Path, *sources: str | Path) -> Path:
    """Return a command's --out as an absolute path. Raise if it is a folder or an input."""
    out = expanded(out)
    if out.is_dir():
        raise UsageError(f"--out must name a file, but {out} is a folder.")
    for source in sources if out.exists() else ():
        if os.path.exists(source) and out.samefile(source):  # noqa: PTH110 (which never raises)
            raise UsageError(f"--out would overwrite the input, {out}.")
    return out


def temporary_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.tmp")


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` once it is complete and on disk."""
    temporary = temporary_for(path)
    try:
        refuse_if_moved(path)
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
    """Make a folder, and remove it again if it was new and stays empty."""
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


def refuse_if_moved(path: Path) -> None:
    """Raise if the path lies in a locked folder that has been renamed or deleted since."""
    with suppress(OSError):  # the usual case, for each line of metrics
        if any(os.path.samestat(path.parent.stat(), one) for one in _held_here.values()):
            return
    inside = Path(os.path.realpath(path))
    for folder in _held_here.keys() & inside.parents:
        with suppress(FileNotFoundError):
            if os.path.samestat(folder.stat(), _held_here[folder]):
                continue
        raise UsageError(
            f"{folder} was moved or deleted while truestep was writing it. "
            "If it was moved, all that was saved is there: resume it under its new name."
        )


def set_aside(path: Path) -> None:
    """Rename a damaged file, in case something can be rescued from it."""
    names = (path.with_name(f"{path.name}.damaged-{number}") for number in count(1))
    aside = next(name for name in names if not name.exists())
    path.rename(aside)
    log.info(f"{path.name} is damaged, and was set aside as {aside.name}.")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def duplicate(source: Path, target: Path) -> None:
    """Copy a file atomically, by a hard link where the file system has those."""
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
        file.write(hide(text).encode(errors="replace"))


def write_json(path: Path, value: Any, *, durable: bool = True, indent: int | None = 2) -> None:
    write_text(path, strict_json(value, indent) + "\n", durable=durable)


def strict_json(value: Any, indent: int | None = None) -> str:
    """Format a value as JSON, with null for a number that is not finite."""
    with suppress(ValueError):
        return json.dumps(value, indent=indent, allow_nan=False, default=_date_as_text)
    finite = json.loads(json.dumps(value, default=_date_as_text), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent)


def _date_as_text(value: Any) -> str:
    if not isinstance(value, date):  # which YAML has, and JSON doesn't
        raise TypeError(f"A {type(value).__name__} can't be written as JSON.")
    return value.isoformat()


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, or return {} if the file is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return {}
    except OSError as error:
        raise ReadFailed(path, error) from error
    return value if isinstance(value, dict) else {}


class FolderInUse(UsageError):
    def __init__(self, folder: Path, holder: str) -> None:
        super().__init__(
            f"{folder} is in use by {holder or 'another process'}. "
            "Wait for it to end or stop it, or choose another folder."
        )


class FolderLock:
    """Keeps other writers out of a folder. Until `sign` is called, it leaves no trace there."""

    def __init__(self, folder: Path) -> None:
        self._path = folder.resolve() / ".lock"

    def __enter__(self) -> "FolderLock":
        if self._path.parent in _held_here:
            raise FolderInUse(self._path.parent, "this process")
        self._ours_to_remove = not self._path.exists()
        while not self._try_to_acquire():
            pass
        _held_here[self._path.parent] = self._path.parent.stat()
        return self

    def _try_to_acquire(self) -> bool:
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
            if self._is_in_place():
                return True
        os.close(self._descriptor)  # the last holder removed this file while it was being opened
        return False

    def sign(self) -> None:
        """Write this process's name into the lock file, for whoever is refused."""
        with suppress(OSError):
            if os.pread(self._descriptor, 8, 0) in (b"", b"process "):  # or else it is another's
                self._ours_to_remove = True
                name = f"process {os.getpid()} on {socket.gethostname()}"
                os.ftruncate(self._descriptor, 0)
                os.write(self._descriptor, name.encode())

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # a lock file that stays behind locks nothing
            if self._ours_to_remove and self._is_in_place():
                self._path.unlink()
        os.close(self._descriptor)
        del _held_here[self._path.parent]

    def _is_in_place(self) -> bool:
        return os.path.samestat(os.fstat(self._descriptor), self._path.stat())


def is_locked(folder: Path) -> bool:
    """Tell whether a living process is writing the folder."""
    path = folder.resolve() / ".lock"
    if path.parent in _held_here:
        return True
    with suppress(OSError), path.open("rb") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
    return False
