"""Write docs/api.md from the docstrings. It is committed, so that it reads without the site."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import truestep
from truestep.run.saved_run import LoadedRun

PAGE = Path(__file__).resolve().parents[1] / "docs/api.md"
INTRODUCTION = """# Python reference

<!-- scripts/write_api_page.py writes this page from the docstrings. -->

These names keep working in later releases, as do the commands, flags and config keys.
All else may change.
[Porting a script](porting.md) and [writing a task](tasks.md) show them in use."""
FIRST = ["fit", "Result", "load", "LoadedRun", "Task", "Batch"]


def signature_of(name: str, function: Any) -> str:
    """Return the call without types, which the docstrings give in words."""
    parameters = [
        one.replace(annotation=one.empty)
        for one in inspect.signature(function).parameters.values()
        if one.name != "self"
    ]
    lines = textwrap.wrap(f"{name}{inspect.Signature(parameters)}", 88, subsequent_indent="    ")
    return "\n".join(["```python", *lines, "```"])


def paragraphs_of(documented: Any) -> Iterator[str]:
    for paragraph in (inspect.getdoc(documented) or "").split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if title in ("Args:", "Attributes:"):
            entries = re.split(r"(?m)^    (\w+): ", body)[1:]
            pairs = zip(entries[::2], entries[1::2], strict=True)
            rows = [f"| `{name}` | {' '.join(text.split())} |" for name, text in pairs]
            kind = "Argument" if title == "Args:" else "Attribute"
            yield "\n".join([f"| {kind} | Meaning |", "| --- | --- |", *rows])
        elif title == "Example:":
            yield f"```python\n{textwrap.dedent(body)}\n```"
        else:
            yield paragraph


def section_of(name: str, documented: Any) -> Iterator[str]:
    yield f"## {name}"
    if inspect.isfunction(documented):
        yield signature_of(f"truestep.{name}", documented)
    yield from paragraphs_of(documented)
    has_public_methods = inspect.isclass(documented) and name != "Batch"  # its own serve the loop
    for method, function in vars(documented).items() if has_public_methods else ():
        if inspect.isfunction(function) and not method.startswith("_"):
            yield from (f"### {name}.{method}", signature_of(method, function))
            yield from paragraphs_of(function)


def page() -> str:
    public = {name: getattr(truestep, name) for name in truestep.__all__} | {"LoadedRun": LoadedRun}
    names = dict.fromkeys([*FIRST, *public])
    sections = (part for name in names for part in section_of(name, public[name]))
    return "\n\n".join([INTRODUCTION, *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
