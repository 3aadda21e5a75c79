"""One writer per folder. The system releases the lock when its process dies."""

import errno
import fcntl
import logging
import os
import socket
from contextlib import suppress
from pathlib import Path

from truestep.errors import UsageError
from truestep.storage.files import WriteFailed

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
