"""Digests of what a source file says, which ignore its comments, docstrings and layout."""

import ast
import hashlib
import re
import warnings
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import yaml

from truestep.utils.keys import map_leaves, with_exponent_read

HAS_DOCSTRING = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def digest(content: bytes | str) -> str:
    raw = content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
    return hashlib.sha256(raw).hexdigest()[:12]


def parsed(content: bytes | str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # importing the file will show them
        return ast.parse(content)


@lru_cache(maxsize=4096)
def meaning_of(name: str, content: bytes | str, *, with_seeds: bool = True) -> str:
    """Return the digest of a Python or YAML file. One that can't be parsed counts by its bytes."""
    try:
        text = _bare_code(content, with_seeds) if name.endswith(".py") else _bare_yaml(content)
    except (SyntaxError, ValueError, RecursionError, yaml.YAMLError):
        text = repr(content)
    return digest(text)


def _bare_code(content: bytes | str, with_seeds: bool) -> str:
    tree = parsed(content)
    for node in ast.walk(tree):
        if isinstance(node, HAS_DOCSTRING) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
        for seed in () if with_seeds else _seeds_in(node):
            for constant in ast.walk(seed):
                if isinstance(constant, ast.Constant) and type(constant.value) is int:
                    constant.value = 0
    return ast.unparse(tree)


def _seeds_in(node: ast.AST) -> list[ast.expr]:
    """Return the values in `SEED = 1`, `for seed in …`, `seed=1`, `manual_seed(1)` and the like."""
    pairs: Iterable[tuple[Any, ast.expr]] = ()
    match node:
        case ast.Assign(targets=[name], value=value) | ast.For(target=name, iter=value):
            pairs = [(name, value)]
        case ast.Call(func=name, args=values, keywords=keywords):
            pairs = [(name, value) for value in values] + [(k.arg, k.value) for k in keywords]
        case ast.Dict(keys=names, values=values):
            pairs = zip(names, values, strict=True)
    named = [(ast.unparse(n) if isinstance(n, ast.AST) else str(n), v) for n, v in pairs]
    return [value for name, value in named if re.search(r"(?i)(\b|_)seeds?'?$", name)]


def _bare_yaml(content: bytes | str) -> str:
    values = yaml.safe_load(content)
    if isinstance(values, dict):
        values.pop("hydra", None)  # it says which trials a sweep has, not what one of them does
    return yaml.safe_dump(map_leaves(_normalised_number, values), sort_keys=True)


def _normalised_number(value: Any) -> Any:
    value = with_exponent_read(value)  # 1e-3 is 0.001, and 1.0 is 1
    return int(value) if isinstance(value, float) and value.is_integer() else value
