"""Importing the user's modules from a copy, in place of the checkout."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from truestep.storage.code.code_copy import CodeCopy, SourceFile, module_name


class CopyLoader(SourceLoader):
    """Tracebacks show the copy. `__file__` stays where the module was, beside its data."""

    def __init__(self, file: SourceFile, path_of_copy: str) -> None:
        self.file, self._path = file, path_of_copy

    def get_filename(self, fullname: str) -> str:
        return self._path

    def get_resource_reader(self, name: str) -> Any:
        return SourceFileLoader(name, self.file.origin).get_resource_reader(name)

    def get_data(self, path: str) -> bytes:
        return self.file.content if path == self._path else Path(path).read_bytes()


class CopyFinder(MetaPathFinder):
    def __init__(self, copy: CodeCopy) -> None:
        self._folder = copy.folder or Path()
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
            loader = CopyLoader(file, str(self._folder / name))
            inside = [str(Path(file.origin).parent)] if name.endswith("/__init__.py") else None
            return spec_from_file_location(
                fullname, file.origin, loader=loader, submodule_search_locations=inside
            )
        if any(name.startswith(f"{fullname}.") for name in self.modules):  # it has no __init__.py
            found = PathFinder.find_spec(fullname, path)
            return found or ModuleSpec(fullname, None, is_package=True)
        return None


class EditFinder(CopyFinder):
    """It steps in only for a module whose file has been edited since."""

    def __init__(self, copy: CodeCopy) -> None:
        super().__init__(copy)
        self.served: list[str] = []

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        _, file = self.modules.get(fullname, (None, None))
        if file is None or _read(file.origin) == file.content:
            return None
        self.served.append(fullname)
        return super().find_spec(fullname, path, target)


@contextmanager
def ignoring_edits(copy: CodeCopy) -> Iterator[None]:
    """A module that a run imports late is what it was when the run began."""
    sys.meta_path.insert(0, finder := EditFinder(copy))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for package, _, name in (served.rpartition(".") for served in finder.served):
            sys.modules.pop(f"{package}.{name}".lstrip("."), None)
            getattr(sys.modules.get(package), "__dict__", {}).pop(name, None)


@contextmanager
def running(copy: CodeCopy | None) -> Iterator[None]:
    """A module that is imported already stays, if it is the same: it may register things once."""
    if copy is None:
        yield
        return
    finder = CopyFinder(copy)
    aside: dict[str, ModuleType] = {}
    if _has_other_modules(finder):
        aside = _take_out(finder)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        is_outermost = not any(isinstance(other, CopyFinder) for other in sys.meta_path)
        if aside or (is_outermost and _differs_from_checkout(finder)):
            _take_out(finder)  # whoever imports next means the checkout
            sys.modules.update(aside)


def _has_other_modules(finder: CopyFinder) -> bool:
    imported = [name for name in finder.modules if name in sys.modules]
    return any(
        _source_of(sys.modules[name]) != finder.modules[name][1].content for name in imported
    )


def _differs_from_checkout(finder: CopyFinder) -> bool:
    return any(_read(file.origin) != file.content for _, file in finder.modules.values())


def _take_out(finder: CopyFinder) -> dict[str, ModuleType]:
    """With the packages that they lie in, which hold them as attributes."""
    tops = {name.partition(".")[0] for name in finder.modules}
    names = [name for name in list(sys.modules) if name.partition(".")[0] in tops]
    return {name: sys.modules.pop(name) for name in names}


def _source_of(module: Any) -> bytes | None:
    loader = getattr(module, "__loader__", None)
    if isinstance(loader, CopyLoader):
        return loader.file.content
    return _read(getattr(module, "__file__", None) or "")


def _read(path: str) -> bytes | None:
    return Path(path).read_bytes() if Path(path).is_file() else None
