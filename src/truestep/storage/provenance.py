"""What is needed to tell, later, how a run was made."""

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

from truestep.storage.code.meaning import meaning_of

LIBRARIES = ("truestep", "torch", "numpy", "hydra-core", "omegaconf", "pyarrow")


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
    """The version of each that has one, by the name under which it is imported."""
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
    """The working directory's commit and changed files; None outside a repository."""
    commit = git("rev-parse", "HEAD")
    if commit is None:
        return None
    changed = (git("status", "--porcelain", "--untracked-files=no") or "").splitlines()
    return {"commit": commit.strip(), "dirty": bool(changed), "changed": [c[3:] for c in changed]}


def git(*arguments: str, folder: Path | None = None) -> str | None:
    """Its output; None if it fails."""
    try:
        command = ["git", "--no-optional-locks", *arguments]
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, cwd=folder, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
    return output.decode(errors="replace")


PACKAGE = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class OwnEdits:
    commit: str | None = None
    diff: str = ""
    meanings: dict[str, str] = field(default_factory=dict)  # of the files that say something else
    digest: str | None = None  # of all its modules, by which an edit is known once it is committed


def unified_diff(name: str, old: bytes, new: bytes) -> str:
    before, after = (text.decode(errors="replace").splitlines() for text in (old, new))
    names = f"a/{name}" if old else "/dev/null", f"b/{name}" if new else "/dev/null"
    return "".join(f"{line}\n" for line in difflib.unified_diff(before, after, *names, lineterm=""))


def own_file(name: str) -> bytes:
    """By its name in `OwnEdits`."""
    path = (PACKAGE.parents[1] if name.startswith(("src/", "conf/")) else PACKAGE.parent) / name
    return path.read_bytes() if path.is_file() else b""


@cache  # as the source itself is imported once
def own_edits() -> OwnEdits:
    is_checkout = PACKAGE.parent.name == "src" and git("ls-files", "__init__.py", folder=PACKAGE)
    originals = _in_git(PACKAGE.parents[1]) if is_checkout else _in_wheel()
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
        digest=hashlib.sha256(b"".join(map(Path.read_bytes, modules))).hexdigest()[:12],
    )


def _in_git(root: Path) -> dict[str, bytes]:
    """What HEAD has of the files that differ from it."""
    places = ("--", "src/truestep", "src/hydra_plugins", "conf")
    changed = git("diff", "-z", "--name-only", "--relative", "HEAD", *places, folder=root)
    new = git("ls-files", "-z", "--others", "--exclude-standard", *places, folder=root)
    names = [name for name in f"{changed or ''}{new or ''}".split("\0") if _is_source(name)]
    return {name: (git("show", f"HEAD:./{name}", folder=root) or "").encode() for name in names}


def _in_wheel() -> dict[str, bytes]:
    """An installed file's first text is gone, so the difference holds all of it."""
    found = next(iter(metadata.distributions(name="truestep", path=[str(PACKAGE.parent)])), None)
    files = [file for file in (found.files or () if found else ()) if _is_source(str(file))]
    return {str(f): b"" for f in files if f.hash and f.hash.value != _as_in_record(str(f))}


def _as_in_record(name: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(own_file(name)).digest()).decode().rstrip("=")


def _is_source(name: str) -> bool:
    return name.endswith((".py", ".yaml")) and "/." not in name
