"""What a run records of its origin: versions, the git commit, and edits to truestep itself."""

import base64
import difflib
import hashlib
import platform
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from truestep.storage.code.meaning import digest, meaning_of
from truestep.utils.environment import PACKAGE

LIBRARIES = ("truestep", "torch", "numpy", "hydra-core", "omegaconf", "pyarrow")


@dataclass(frozen=True)
class OwnEdits:
    """How truestep's own source differs from its commit or its wheel."""

    commit: str | None = None
    diff: str = ""
    meanings: dict[str, str] = field(default_factory=dict)  # by file, where that has changed
    digest: str | None = None  # of all its modules, which identifies an edit once it is committed


def describe_start(
    command: str, directory: Path, checkout: dict[str, Any] | None
) -> dict[str, Any]:
    return {
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "command": command,
        "directory": str(directory),
        "git": checkout,
        "versions": {"python": platform.python_version()} | {n: _version(n) for n in LIBRARIES},
        "packages": imported_packages(),
    }


def imported_packages() -> dict[str, str]:
    """Return the version of each imported package that has one, by its import name."""
    names = {name for name in list(sys.modules) if "." not in name and not name.startswith("_")}
    versions = {}
    for name in sorted(names - sys.stdlib_module_names):
        stated = getattr(sys.modules[name], "__dict__", {}).get("__version__")
        versions[name] = str(stated) if isinstance(stated, str) else _version(name)
    return {name: version for name, version in versions.items() if version != "unknown"}


@cache
def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "unknown"


def git_state() -> dict[str, Any] | None:
    """Return the working directory's commit and changed files, or None outside a repository."""
    commit = git("rev-parse", "HEAD")
    if commit is None:
        return None
    changed = (git("status", "--porcelain", "--untracked-files=no") or "").splitlines()
    return {"commit": commit.strip(), "dirty": bool(changed), "changed": [c[3:] for c in changed]}


def git(*arguments: str, folder: Path | None = None) -> str | None:
    """Run git and return its output, or None if it fails."""
    try:
        command = ["git", "--no-optional-locks", *arguments]
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, cwd=folder, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
    return output.decode(errors="replace")


def unified_diff(name: str, old: bytes, new: bytes) -> str:
    before, after = (text.decode(errors="replace").splitlines() for text in (old, new))
    names = f"a/{name}" if old else "/dev/null", f"b/{name}" if new else "/dev/null"
    return "".join(f"{line}\n" for line in difflib.unified_diff(before, after, *names, lineterm=""))


def own_file(name: str) -> bytes:
    """Read one of truestep's own files by its name in `OwnEdits`, or b"" if it is gone."""
    path = (PACKAGE.parents[1] if name.startswith(("src/", "conf/")) else PACKAGE.parent) / name
    return path.read_bytes() if path.is_file() else b""


@cache  # as the source itself is imported once
def own_edits() -> OwnEdits:
    """Compare truestep's own source with git's HEAD, or with the installed wheel."""
    is_checkout = PACKAGE.parent.name == "src" and git("ls-files", "__init__.py", folder=PACKAGE)
    originals = _originals_in_git() if is_checkout else _originals_in_wheel()
    edited = {name: own_file(name) for name in sorted(originals)}
    modules = sorted(PACKAGE.rglob("[!.]*.py"))
    return OwnEdits(
        commit=(git("rev-parse", "HEAD", folder=PACKAGE) or "").strip() if is_checkout else None,
        diff="".join(unified_diff(name, originals[name], now) for name, now in edited.items()),
        meanings={
            name: meaning_of(name, now)
            for name, now in edited.items()
            if meaning_of(name, now) != meaning_of(name, originals[name])
        },
        digest=digest(b"".join(map(Path.read_bytes, modules))),
    )


def _originals_in_git() -> dict[str, bytes]:
    """Return HEAD's content of each source file that differs from it."""
    root, places = PACKAGE.parents[1], ("--", "src/truestep", "src/hydra_plugins", "conf")
    changed = git("diff", "-z", "--name-only", "--relative", "HEAD", *places, folder=root)
    new = git("ls-files", "-z", "--others", "--exclude-standard", *places, folder=root)
    names = filter(_is_source, f"{changed or ''}{new or ''}".split("\0"))
    return {name: (git("show", f"HEAD:./{name}", folder=root) or "").encode() for name in names}


def _originals_in_wheel() -> dict[str, bytes]:
    """Return b"" for each installed source file that was edited, since its original is gone."""
    originals = {}
    for wheel in metadata.distributions(name="truestep", path=[str(PACKAGE.parent)]):
        for file in wheel.files or ():
            if file.hash and _is_source(name := str(file)):
                now = base64.urlsafe_b64encode(hashlib.sha256(own_file(name)).digest())
                if now.decode().rstrip("=") != file.hash.value:
                    originals[name] = b""
    return originals


def _is_source(name: str) -> bool:
    return name.endswith((".py", ".yaml")) and "/." not in name
