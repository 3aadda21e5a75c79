"""The user's own YAML files from which Hydra composed a config."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from truestep.snapshot.code_copy import CONFIGS, CodeCopy, SourceFile
from truestep.snapshot.discovery import MOST_BYTES
from truestep.snapshot.own_source import PACKAGE

BUILT_IN = (PACKAGE / "conf", PACKAGE.parents[1] / "conf")


def config_files(hydra: Mapping[str, Any]) -> CodeCopy:
    """`hydra` is Hydra's own node, as plain values."""
    runtime = hydra.get("runtime", {})
    sources = [one for one in runtime.get("config_sources") or () if one["schema"] == "file"]
    folders = [Path(source["path"]) for source in sources]
    waiting = [f"{group.partition('@')[0]}/{name}" for group, name in _choices(runtime)]
    waiting.append(str(hydra.get("job", {}).get("config_name")))
    found: dict[str, SourceFile] = {}
    while waiting:
        name = PurePosixPath(waiting.pop().removesuffix(".yaml") + ".yaml")
        folder = next((folder for folder in folders if (folder / name).is_file()), None)
        is_visible = not any(part.startswith(".") for part in name.parts)
        if folder is None or folder in BUILT_IN or not is_visible or f"{CONFIGS}/{name}" in found:
            continue
        if (folder / name).stat().st_size <= MOST_BYTES:
            content = (folder / name).read_bytes()
            found[f"{CONFIGS}/{name}"] = SourceFile(str(folder / name), content)
            waiting += _included_by(name, content)
    return CodeCopy(found)


def _choices(runtime: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(group, name) for group, name in runtime.get("choices", {}).items() if name]


def _included_by(name: PurePosixPath, content: bytes) -> Iterator[str]:
    """The entries of its defaults list that Hydra doesn't count among the choices."""
    with suppress(yaml.YAMLError, AttributeError):
        for entry in yaml.safe_load(content).get("defaults") or ():
            lists = entry.items() if isinstance(entry, dict) else ()
            paths = [f"{g.split()[-1].partition('@')[0]}/{o}" for g, v in lists for o in _all(v)]
            for path in [entry.partition("@")[0]] if isinstance(entry, str) else paths:
                yield str(name.parent / path).lstrip("/")


def _all(options: Any) -> list[Any]:
    return options if isinstance(options, list) else []
