"""What a source file says, without its comments and its layout."""

import ast
import hashlib
import warnings
from functools import lru_cache

import yaml

HAS_DOCSTRING = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def parsed(content: bytes | str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # importing it shows those
        return ast.parse(content)


@lru_cache(maxsize=4096)
def meaning_of(name: str, content: bytes | str) -> str:
    """A digest. A file that can't be parsed counts by its bytes."""
    try:
        text = _python(content) if name.endswith(".py") else _config(content)
    except (SyntaxError, ValueError, RecursionError, yaml.YAMLError):
        text = repr(content)
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


def _python(content: bytes | str) -> str:
    tree = parsed(content)
    for node in ast.walk(tree):
        if isinstance(node, HAS_DOCSTRING) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return ast.unparse(tree)


def _config(content: bytes | str) -> str:
    """Hydra's own node says which trials a sweep has, and not what one of them does."""
    values = yaml.safe_load(content)
    if isinstance(values, dict):
        values.pop("hydra", None)
    return yaml.safe_dump(values, sort_keys=True)
