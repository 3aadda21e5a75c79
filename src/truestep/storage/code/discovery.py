"""Finding the user's modules that a config leads to, by reading them. None is imported."""

import ast
import os
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from truestep.errors import UsageError, listed
from truestep.storage.code.code_copy import BY_PATH, MOST_BYTES, CodeCopy, SourceFile, module_name
from truestep.storage.code.meaning import meaning_of, parsed
from truestep.storage.provenance import own_edits, own_file

OURS = ("truestep", "hydra_plugins")
STANDARD_LIBRARY = Path(sysconfig.get_paths()["stdlib"])
DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)+")
IMPORTS_BY_NAME = {"import_module", "__import__", "get_object", "get_class", "get_method"}
LOADS_BY_PATH = {"spec_from_file_location", "SourceFileLoader", "load_source", "run_path", "exec"}
COMPUTED_IMPORT, LOADING_BY_PATH = "<a name that is computed>", "<a file is loaded by its path>"


class Module(NamedTuple):
    name: str
    path: Path

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"

    @property
    def package(self) -> str:
        return self.name if self.is_package else self.name.rpartition(".")[0]

    @property
    def name_in_copy(self) -> str:
        if self.name == BY_PATH:
            is_near = self.path.is_relative_to(Path.cwd())
            return f"{BY_PATH}/{self.path.relative_to(Path.cwd() if is_near else self.path.anchor)}"
        if self.name == "__main__":
            return self.path.name
        return self.name.replace(".", "/") + ("/__init__.py" if self.is_package else ".py")


def dotted_names(value: Any) -> Iterator[str]:
    """Yield the text in a config that may name code: a `_target_`, or any argument."""
    if isinstance(value, str) and (DOTTED_NAME.fullmatch(value) or value.endswith(".py")):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from dotted_names(item)


def collect(names: Iterable[str], imported: Iterable[str] = ()) -> CodeCopy:
    """Copy the modules on the way to these names, and all they import, the nearest first.

    `imported` names further modules that are in `sys.modules`.
    """
    names = list(dict.fromkeys(names))
    waiting = deque(module for name in names for module in _modules_along(name))
    waiting += (module for name in imported for module in _loaded_module(name))
    sources: dict[str, SourceFile] = {}
    left_out: list[str] = []
    room = MOST_BYTES
    while waiting:
        module = waiting.popleft()
        name = module.name_in_copy
        if name in sources or name in left_out or not module.path.is_file():
            continue
        if module.path.stat().st_size > room:
            left_out.append(name)
            continue
        content = module.path.read_bytes()
        sources[name] = SourceFile(str(module.path), content)
        room -= len(content)
        waiting += _imported_by(module, content)
        waiting += _loaded_by_path(module, content, names)
    return CodeCopy(sources, left_out=tuple(left_out))


def _modules_along(name: str) -> list[Module]:
    """For `a.b.C`, return the user's modules `a` and `a.b`, as the import path has them."""
    top, _, rest = name.partition(".")
    if top == "__main__":
        return _loaded_module(top)
    try:
        spec = None if top in OURS else find_spec(top)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return []
    file = Path(spec.origin or "").absolute()
    found = [Module(top, file)] if file.suffix == ".py" and _is_users(file) else []
    folders = [Path(folder).absolute() for folder in spec.submodule_search_locations or ()]
    return found + _modules_in(list(filter(_is_users, folders)), rest, top)


def _modules_in(folders: list[Path], name: str, package: str = "") -> list[Module]:
    """For `a.b.C`, return the modules `a` and `a.b` that lie in these folders of a package."""
    found = []
    for part in name.split(".") if name else ():
        package = f"{package}.{part}".lstrip(".")
        files = [f for at in folders for f in (at / part / "__init__.py", at / f"{part}.py")]
        found += [Module(package, file) for file in files if file.is_file()][:1]
        folders = [folder / part for folder in folders if (folder / part).is_dir()]
    return found


def _loaded_module(name: str) -> list[Module]:
    """Return the module of this name in `sys.modules`, if it is the user's."""
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or name.partition(".")[0] in OURS:
        return []
    return [Module(name, Path(file).absolute())] if _can_be_copied(name, file) else []


@cache  # each trial of a sweep asks about every module
def _can_be_copied(name: str, file: str) -> bool:
    path = Path(file)
    is_named = all(part.isidentifier() for part in name.split("."))
    is_visible = (path.is_absolute() or name == "__main__") and not path.name.startswith(".")
    return is_named and is_visible and _is_users(path.absolute())


def is_users_module(name: str | None) -> bool:
    return name == "__main__" or bool(_loaded_module(name or ""))


def _is_users(path: Path) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_generated = path.name == "_remote_module_non_scriptable.py"  # by torch 2.9, on import
    return not (is_installed or is_generated or path.is_relative_to(STANDARD_LIBRARY))


def checkout_of(run: Path, began: Path, config: Mapping[str, Any]) -> Path:
    """Return where a run's current code is: where it began, or where both have gone."""
    here, run = Path.cwd(), run.resolve()
    if not began.is_dir():  # it has moved, most likely with the run in it
        names = list(dotted_names(config))
        found = (p for p in (*run.parents, here) if any(_modules_in([p], n) for n in names))
        return next(found, began)
    if run.is_relative_to(began) or not run.is_relative_to(here):
        return began
    own = [name for name in dotted_names(config) if _modules_in([began], name)]
    return here if own and all(_modules_in([here], name) for name in own) else began


def _loaded_by_path(module: Module, content: bytes, in_config: list[str]) -> Iterator[Module]:
    """Yield the files that a module may load by path, going by its strings and the config's."""
    _, words = _scan(content, module.package)
    if LOADING_BY_PATH not in words:
        return
    texts = [text for text in sorted({*words, *in_config}) if re.fullmatch(r"[^\0\n]{1,255}", text)]
    bases = list(dict.fromkeys([Path.cwd(), module.path.parent]))
    # Path.is_dir raises for a name that is too long.
    inner = [b / t.strip("/") for b in bases for t in texts if os.path.isdir(b / t.strip("/"))]  # noqa: PTH112
    inner = [folder for folder in inner if folder not in bases and ".." not in folder.parts]
    for folder in dict.fromkeys([*bases, *inner]):
        named = [folder / text for text in texts if text.endswith(".py")]
        if not {".py", "*.py"}.isdisjoint(words):  # a name that is computed
            named += sorted(folder.glob("*.py")) if folder in inner or not inner else []
        for path in (Path(os.path.normpath(path)) for path in named):
            is_visible = not path.name.startswith(".") and _is_users(path)
            if is_visible and path != module.path and os.path.isfile(path):  # noqa: PTH113
                yield Module(BY_PATH, path)


def _imported_by(module: Module, content: bytes) -> Iterator[Module]:
    package, folder = module.package, module.path.parent
    names, words = _scan(content, package)
    for name in names:
        found = _modules_along(name)
        if not found and "sys.path" in words and not _is_importable(name):
            found = _modules_beside(folder, name)
        yield from found
    if COMPUTED_IMPORT in words:  # any of its neighbours may be meant
        for path in sorted([*folder.glob("*.py"), *folder.glob("*/*.py")]):
            parts = [package, *path.relative_to(folder).with_suffix("").parts]
            is_near = len(parts) == 2 or (path.parent / "__init__.py").exists() or parts[1] in words
            if is_near and all(part.isidentifier() for part in parts[1:]):
                yield from _modules_along(".".join(filter(None, parts)).removesuffix(".__init__"))


def _is_importable(name: str) -> bool:
    with suppress(ImportError, ValueError):
        return find_spec(name.partition(".")[0]) is not None
    return True


def _modules_beside(folder: Path, name: str) -> list[Module]:
    """Look for a module in the folders around a file that adds to `sys.path`. It must be unique."""
    places = [folder.parent]
    with suppress(OSError):
        places += [path for around in (folder, folder.parent) for path in around.iterdir()]
    found = []
    for place in places:
        with suppress(OSError):  # someone else's folder
            if not place.name.startswith(".") and (modules := _modules_in([place], name)):
                found.append(modules)
    return found[0] if len(found) == 1 else []


@lru_cache(maxsize=1024)
def _scan(content: bytes, package: str) -> tuple[list[str], set[str]]:
    """Return the names that a file imports anywhere, and the words that hint at further ones."""
    try:
        tree = parsed(content)
    except (SyntaxError, ValueError, RecursionError):  # importing it will say so
        return [], set()
    names, words = [], set()
    for node in ast.walk(tree):
        function = node.func if isinstance(node, ast.Call) else None
        called = getattr(function, "attr", None) or getattr(function, "id", None)
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # beyond the top of its package
                base = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{base}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and called in IMPORTS_BY_NAME:
            first = node.args[0] if node.args else None
            if isinstance(first, ast.Constant) and not str(first.value).startswith("."):
                names.append(str(first.value))
            else:
                words.add(COMPUTED_IMPORT)
        elif called in LOADS_BY_PATH:
            words.add(LOADING_BY_PATH)
        elif isinstance(node, ast.Attribute):
            words.add(f"{getattr(node.value, 'id', '')}.{node.attr}")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words |= {node.value, node.value.partition(".")[0]}
    return list(dict.fromkeys(names)), words


def changed_modules(saved: CodeCopy) -> list[str]:
    """Return the modules of a copy that would mean something else if they were imported now."""
    changed = []
    for name, file in sorted(saved.files.items()):
        if not name.endswith(".py"):
            continue
        # The checkout may have moved, so a file's old place comes last.
        dotted = module_name(name)
        paths = [module.path for module in _modules_along(dotted) if module.name == dotted]
        if name.startswith(f"{BY_PATH}/"):
            paths = [Path(name).relative_to(BY_PATH)]
        now = next(filter(Path.is_file, [*paths, Path(file.origin)]), None)
        if now is None:
            changed.append(f"{name} (gone)")
        elif meaning_of(name, now.read_bytes()) != meaning_of(name, file.content):
            changed.append(name)
    return changed


def refuse_changed_paths(copy: CodeCopy) -> None:
    """Raise if a file that is loaded by its path has changed: only imports can use the copy."""
    own = {n: f for n, f in copy.files.items() if n.startswith(BY_PATH) and n not in copy.unused}
    if changed := changed_modules(replace(copy, files=own)):
        names = listed([name.removeprefix(f"{BY_PATH}/") for name in changed])
        raise UsageError(
            f"The saved code can't be run: {names} has changed, and is loaded by its path. "
            f"Put back what is in {(copy.folder or Path()) / BY_PATH}, or use the current code."
        )


def changed_in_truestep(saved: CodeCopy) -> list[str]:
    """Return truestep's modules whose edits have changed. An upgrade or a commit is no change."""
    then = saved.own.meanings
    names = sorted({*then, *own_edits().meanings})
    differing = [name for name in names if then.get(name) != meaning_of(name, own_file(name))]
    # A new option changes no run that doesn't choose it, and one that does has another config.
    return [name for name in differing if name.endswith(".py")]
