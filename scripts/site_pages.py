"""A hook of MkDocs. It gives a page to the README, and to each linked file outside docs/."""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"(?<=\]\()(?!https:|#)[^)#]+")


def _place_of(path: str) -> str:
    """Return where a file of the repository lies in the site."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return PAGES.get(path) or f"source-{path.replace('/', '-')}.md"


def _source_page(path: str) -> str:
    source = ROOT / path
    files = sorted(source.glob("*.py")) if source.is_dir() else [source]
    shown = (
        f"## {one.name}\n\n````{one.suffix[1:]}\n{one.read_text('utf-8')}````" for one in files
    )
    return "\n\n".join([f"# {path}", *shown])


def on_files(files: Files, config: Any) -> Files:
    linked = set()

    def relinked(path: str) -> str:
        def moved(link: re.Match[str]) -> str:
            linked.add(
                target := posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0]))
            )
            return _place_of(target)

        return LINK.sub(moved, (ROOT / path).read_text("utf-8"))

    for file in files.documentation_pages():
        file.content_string = relinked(f"docs/{file.src_uri}")
    for path, place in PAGES.items():
        files.append(File.generated(config, place, content=relinked(path)))
    for path in sorted(linked - PAGES.keys()):
        if not path.startswith("docs/") and (ROOT / path).exists():  # or MkDocs names the link
            files.append(File.generated(config, _place_of(path), content=_source_page(path)))
    return files
