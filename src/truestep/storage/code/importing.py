"""Importing the user's modules from a copy, in place of the checkout."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from truestep.storage.code.code_copy import CodeCopy, SourceFile, module_name


class _CopyLoader(SourceLoader):
    """Loads a module from its copy. `__file__` stays where the module was, beside its data."""

    def __init__(self, file: SourceFile, path_of_copy: str) -> None:
        self.file, self._path = file, path_of_copy

    def get_filename(self, fullname: str) -> str:
        return self._path

    def get_resource_reader(self, name: str) -> Any:
        return SourceFileLoader(name, self.file.origin).get_resource_reader(name)

    def get_data(self, path: str) -> bytes:
        return self.file.content if path == self._path else Path(path).read_bytes()


class _CopyFinder(MetaPathFinder):
    def __init__(self, copy: CodeCopy, *, only_edited: bool = False) -> None:
        self._folder, self._only_edited = copy.folder or Path(), only_edited
        self.served: list[str] = []
        self.modules = {
            module_name(name): (name, file)
            for name, file in copy.files.items()
            if name.endswith(".py")
        }

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in self.modules:
            name, file = self.modules[fullname]
            if self._only_edited and _read(file.origin) == file.content:
                return None
            self.served.append(fullname)
            loader = _CopyLoader(file, str(self._folder / name))
            inside = [str(Path(file.origin).parent)] if name.endswith("/__init__.py") else None
            return spec_from_file_location(
                fullname, file.origin, loader=loader, submodule_search_locations=inside
            )
        is_namespace = any(name.startswith(f"{fullname}.") for name in self.modules)
        if is_namespace and not self._only_edited:  # a package without an __init__.py
            found = PathFinder.find_spec(fullname, path)
            return found or ModuleSpec(fullname, None, is_package=True)
        return None


@contextmanager
def ignoring_edits(copy: CodeCopy) -> Iterator[None]:
    """Make a module that a run imports late be what it was when the run began."""
    finder = _CopyFinder(copy, only_edited=True)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for served in finder.served:
            package, _, name = served.rpartition(".")
            sys.modules.pop(served, None)
            getattr(sys.modules.get(package), "__dict__", {}).pop(name, None)


@contextmanager
def importing_from_copy(copy: CodeCopy | None) -> Iterator[None]:
    """Import from this copy, if one is given, and from the checkout again afterwards."""
    if copy is None:
        yield
        return
    finder = _CopyFinder(copy)
    files = {name: file for name, (_, file) in finder.modules.items()}
    # Modules that are imported already stay if they are the same, since they may register things.
    imported = files.keys() & sys.modules.keys()
    is_same = all(_source_of(sys.modules[name]) == files[name].content for name in imported)
    aside = {} if is_same else _unload(files)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        is_outermost = not any(isinstance(other, _CopyFinder) for other in sys.meta_path)
        if aside or (is_outermost and any(_read(f.origin) != f.content for f in files.values())):
            _unload(files)
            sys.modules.update(aside)


def _unload(modules: Iterable[str]) -> dict[str, ModuleType]:
    """Pop these modules from `sys.modules` with their whole packages, which refer to them."""
    tops = {name.partition(".")[0] for name in modules}
    names = [name for name in list(sys.modules) if name.partition(".")[0] in tops]
    return {name: sys.modules.pop(name) for name in names}


def _source_of(module: Any) -> bytes | None:
    loader = getattr(module, "__loader__", None)
    if isinstance(loader, _CopyLoader):
        return loader.file.content
    return _read(getattr(module, "__file__", None) or "")


def _read(path: str) -> bytes | None:
    return Path(path).read_bytes() if Path(path).is_file() else None
