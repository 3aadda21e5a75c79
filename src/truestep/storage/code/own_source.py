"""Edits to truestep's own source: against git's HEAD in a checkout, else against the wheel."""

import base64
import difflib
import hashlib
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path

from truestep.storage.code.meaning import meaning_of
from truestep.storage.provenance import git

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
