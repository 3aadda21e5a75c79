"""The user's source files as they were at one moment, and their place in a run or a sweep.

The first copy is `code/`. If a later start went on with other code, that is `code-2/`, and so on.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from truestep.errors import UsageError, listed
from truestep.storage import files
from truestep.storage.code.meaning import meaning_of
from truestep.storage.migrate import FORMAT_VERSION
from truestep.storage.provenance import OwnEdits, own_edits
from truestep.storage.run_folder import RunFolder, read_versioned
from truestep.utils.concealing import conceal_file
from truestep.utils.console import log
from truestep.utils.environment import CONF

MOST_BYTES = 5 * 2**20
MANIFEST, OWN_DIFF = "code.json", "truestep.diff"
CONFIGS = "conf"  # the folder in a copy that holds config files, from wherever they came
BY_PATH = "by-path"  # the folder for files that are loaded by their path, and not imported


class SourceFile(NamedTuple):
    origin: str  # where it was, as an absolute path
    content: bytes


@dataclass(frozen=True)
class CodeCopy:
    """The user's source and config files, as they were at one moment."""

    files: Mapping[str, SourceFile]  # by name in the copy, which follows the import path
    own: OwnEdits = field(default_factory=own_edits)
    left_out: tuple[str, ...] = ()  # the files that were too large
    folder: Path | None = None  # where it is kept
    unused: frozenset[str] = frozenset()  # in a trial's copy: files that only other trials need

    def extended(self, other: "CodeCopy") -> "CodeCopy":
        """Return this copy plus those files of the other that it lacks."""
        left_out = {*self.left_out, *other.left_out} - {*self.files, *other.files}
        return replace(self, files={**other.files, **self.files}, left_out=tuple(sorted(left_out)))

    def differing_files(self, other: "CodeCopy") -> list[str]:
        """Return the files that both copies have, and whose meaning differs."""
        shared = sorted(self.files.keys() & other.files.keys())
        return [name for name in shared if self._meaning(name) != other._meaning(name)]

    def _meaning(self, name: str) -> str:
        return meaning_of(name, self.files[name].content)

    def write(self, folder: Path) -> None:
        """Write the copy. The manifest comes last, so that a copy that has one is complete."""
        contents = {name: file.content for name, file in self.files.items()}
        if self.own.diff:
            contents[OWN_DIFF] = self.own.diff.encode()
        listed = {
            name: {
                "origin": file.origin,
                "meaning": self._meaning(name),
                "without_seeds": meaning_of(name, file.content, with_seeds=False),
                "used": name not in self.unused,
            }
            for name, file in sorted(self.files.items())
        }
        own = {"commit": self.own.commit, "edited": self.own.meanings, "digest": self.own.digest}
        manifest = {"files": listed, "left_out": self.left_out, "truestep": own}
        text = files.strict_json({"format_version": FORMAT_VERSION, **manifest}, indent=2)
        contents[MANIFEST] = f"{text}\n".encode()
        for name, content in contents.items():
            if not (folder / name).is_file() or (folder / name).read_bytes() != content:
                with files.atomic_write(folder / name, durable=name == MANIFEST) as file:
                    file.write(content)


def module_name(name_in_copy: str) -> str:
    return name_in_copy.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def copies_in(owner: Path) -> list[Path]:
    """Return the folders of a run's or a sweep's copies, the oldest first."""
    found: list[Path] = []
    while ((folder := _copy_folder(owner, len(found) + 1)) / MANIFEST).is_file():
        found.append(folder)
    return found


def next_copy_in(owner: Path) -> Path:
    return _copy_folder(owner, len(copies_in(owner)) + 1)


def _copy_folder(owner: Path, number: int) -> Path:
    return owner / ("code" if number == 1 else f"code-{number}")


def remove_copies(owner: Path) -> None:
    """Remove the files that the manifests list. What else lies there is the user's."""
    for folder in reversed(copies_in(owner)):
        names = {MANIFEST, OWN_DIFF, *files.read_json(folder / MANIFEST).get("files", ())}
        (folder / MANIFEST).unlink()
        for path in sorted([folder, *folder.rglob("*")], reverse=True):  # a folder after its files
            if path.relative_to(folder).as_posix() in names:
                path.unlink()
            elif path.is_dir() and not any(path.iterdir()):
                path.rmdir()


def read_copy(folder: Path) -> CodeCopy:
    manifest = read_versioned(folder / MANIFEST)
    try:
        names = [PurePosixPath(name) for name in manifest["files"]]
        if any(name.is_absolute() or ".." in name.parts for name in names):
            raise ValueError("a file lies outside it")
        sources = {
            name: SourceFile(entry["origin"], (folder / name).read_bytes())
            for name, entry in manifest["files"].items()
        }
        diff = (folder / OWN_DIFF).read_text("utf-8") if (folder / OWN_DIFF).exists() else ""
        about = manifest["truestep"]
        own = OwnEdits(about["commit"], diff, about["edited"], about.get("digest"))
        unused = {name for name, entry in manifest["files"].items() if not entry.get("used", True)}
        return CodeCopy(sources, own, tuple(manifest["left_out"]), folder, frozenset(unused))
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            raise files.ReadFailed(folder, error) from error
        raise UsageError(
            f"The copy of the code in {folder} is damaged ({error!r}). "
            "Remove that folder to go on with the current code."
        ) from error


def latest_copy(owner: Path) -> CodeCopy | None:
    folders = copies_in(owner)
    return read_copy(folders[-1]) if folders else None


def copy_at_step(run: Path, step: float) -> CodeCopy | None:
    """Read the copy of the code that made the checkpoint of this step, if there is one."""
    starts = RunFolder(run).record().get("starts", [])
    names = [start.get("code") for start in starts if start["step"] < step]
    found = [folder for folder in copies_in(run) if names and folder.name == names[-1]]
    return read_copy(found[0]) if found else latest_copy(run)


def saved_code(folder: Path, step: float = math.inf) -> CodeCopy:
    """Read the copy that `code=saved` asks for. Raise if the run has none."""
    if (copy := copy_at_step(folder, step)) is None:
        raise UsageError(
            f"{folder} has no copy of its code, so there is no saved code to run. "
            "Its run.json names the git commit, if there was one."
        )
    return copy


def saved_options(owner: Path) -> Path | None:
    """Return the folder with the config files of the latest copy, if it has any."""
    folders = [copy / CONFIGS for copy in copies_in(owner)[-1:]]
    return next(filter(Path.is_dir, folders), None)


def manifests_in(owner: Path) -> list[dict[str, Any]]:
    return [files.read_json(folder / MANIFEST) for folder in copies_in(owner)]


def config_files(hydra: Mapping[str, Any]) -> CodeCopy:
    """Collect the user's config files that Hydra composed, given its node as plain values."""
    runtime = hydra.get("runtime", {})
    sources = [one for one in runtime.get("config_sources") or () if one["schema"] == "file"]
    folders = [Path(source["path"]) for source in sources]
    choices = runtime.get("choices", {}).items()
    waiting = [f"{group.partition('@')[0]}/{name}" for group, name in choices if name]
    waiting.append(str(hydra.get("job", {}).get("config_name")))
    found: dict[str, SourceFile] = {}
    while waiting:
        name = PurePosixPath(waiting.pop().removesuffix(".yaml") + ".yaml")
        folder = next((folder for folder in folders if (folder / name).is_file()), None)
        is_visible = not any(part.startswith(".") for part in name.parts)
        if folder is None or folder == CONF or not is_visible or f"{CONFIGS}/{name}" in found:
            continue
        if (folder / name).stat().st_size <= MOST_BYTES:
            text = (folder / name).read_bytes().decode(errors="surrogateescape")
            content = conceal_file(text, name.parts[0]).encode(errors="surrogateescape")
            found[f"{CONFIGS}/{name}"] = SourceFile(str(folder / name), content)
            waiting += _included_by(name, content)
    return CodeCopy(found)


def _included_by(name: PurePosixPath, content: bytes) -> Iterator[str]:
    """Yield the entries of a file's defaults list that Hydra doesn't count among the choices."""
    with suppress(yaml.YAMLError, AttributeError):
        for entry in yaml.safe_load(content).get("defaults") or ():
            paths = [entry.partition("@")[0]] if isinstance(entry, str) else []
            for group, options in entry.items() if isinstance(entry, dict) else ():
                if isinstance(options, list):
                    paths += [f"{group.split()[-1].partition('@')[0]}/{one}" for one in options]
            yield from (str(name.parent / path).lstrip("/") for path in paths)


def warn_of_uncopied(names: list[str]) -> None:
    """Warn of modules that a run imported, but its copy lacks."""
    log.warning(
        f"The saved code lacks {listed(names)}, so that came from the checkout. "
        "Name it in an import statement, and it is copied."
    )
