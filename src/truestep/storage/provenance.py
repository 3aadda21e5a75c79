"""What is needed to tell, later, how a run was made."""

import platform
import subprocess
import sys
from datetime import datetime, timezone
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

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
