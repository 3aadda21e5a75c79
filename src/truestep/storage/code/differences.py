"""How the code as it is now differs from a copy."""

from dataclasses import replace
from pathlib import Path

from truestep.errors import UsageError, listed
from truestep.storage.code.code_copy import BY_PATH, CodeCopy, SourceFile, module_name
from truestep.storage.code.discovery import modules_along
from truestep.storage.code.meaning import meaning_of
from truestep.storage.code.own_source import own_edits, own_file


def changed_modules(saved: CodeCopy) -> list[str]:
    """Each as it would be imported now, since the checkout may have moved."""
    changed = []
    for name, file in sorted(saved.files.items()):
        if not name.endswith(".py"):
            continue
        if (now := _module_now(name, file)) is None:
            changed.append(f"{name} (gone)")
        elif now != file.content and meaning_of(name, now) != meaning_of(name, file.content):
            changed.append(name)
    return changed


def refuse_changed_paths(copy: CodeCopy) -> None:
    """For a copy that is to be run. Only an import can be led to it."""
    own = {n: f for n, f in copy.files.items() if n.startswith(BY_PATH) and n not in copy.unused}
    if changed := changed_modules(replace(copy, files=own)):
        names = listed([name.removeprefix(f"{BY_PATH}/") for name in changed])
        raise UsageError(
            f"The saved code can't be run: {names} has changed, and is loaded by its path. "
            f"Put back what is in {(copy.folder or Path()) / BY_PATH}, or use the current code."
        )


def changed_configs(saved: CodeCopy, current: CodeCopy) -> list[str]:
    """Of those that are used again."""
    return [name for name in saved.differing_files(current) if not name.endswith(".py")]


def changed_in_truestep(saved: CodeCopy) -> list[str]:
    """Its user's edits. A newer truestep is no change, and nor is an edit that was committed."""
    then = saved.own.meanings
    names = sorted({*then, *own_edits().meanings})
    differing = [name for name in names if then.get(name) != meaning_of(name, own_file(name))]
    # A new option changes no run that doesn't choose it, and one that does has another config.
    return [name for name in differing if name.endswith(".py")]


def _module_now(name: str, file: SourceFile) -> bytes | None:
    dotted = module_name(name)
    found = [module.path for module in modules_along(dotted) if module.name == dotted]
    if name.startswith(f"{BY_PATH}/"):
        found = [Path(name).relative_to(BY_PATH)]
    paths = [path for path in [*found, Path(file.origin)] if path.is_file()]
    return paths[0].read_bytes() if paths else None
