"""What is needed to tell, later, how a run was made."""

import platform
import subprocess
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

LIBRARIES = ("truestep", "torch", "numpy", "hydra-core", "omegaconf", "pyarrow")


def describe_start(command: str, directory: Path) -> dict[str, Any]:
    return {
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "command": command,
        "directory": str(directory),
        "git": _git_state(),
        "versions": {"python": platform.python_version()} | {n: _version(n) for n in LIBRARIES},
    }


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "unknown"


def _git_state() -> dict[str, Any] | None:
    """The working directory's commit and changed files; None outside a repository."""
    commit = _git("rev-parse", "HEAD")
    if commit is None:
        return None
    changed = (_git("status", "--porcelain", "--untracked-files=no") or "").splitlines()
    return {"commit": commit.strip(), "dirty": bool(changed), "changed": [c[3:] for c in changed]}


def _git(*arguments: str) -> str | None:
    try:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
