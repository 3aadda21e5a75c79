"""What a source file says, without its comments and its layout."""

import ast
import hashlib
import re
import warnings
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import yaml

from truestep.utils.keys import with_exponent_read

HAS_DOCSTRING = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def parsed(content: bytes | str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # importing it shows those
        return ast.parse(content)


@lru_cache(maxsize=4096)
def meaning_of(name: str, content: bytes | str, *, with_seeds: bool = True) -> str:
    """A digest. A file that can't be parsed counts by its bytes."""
    try:
        text = _python(content, with_seeds) if name.endswith(".py") else _config(content)
    except (SyntaxError, ValueError, RecursionError, yaml.YAMLError):
        text = repr(content)
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


def _python(content: bytes | str, with_seeds: bool) -> str:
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
    """As in `SEED = 1`, `for seed in (1, 2)`, `seed=1`, `{"seed": 1}` and `manual_seed(1)`."""
    pairs: Iterable[tuple[Any, ast.expr]] = ()
    match node:
        case ast.Assign(targets=[name], value=value) | ast.For(target=name, iter=value):
            pairs = [(name, value)]
        case ast.Call(func=name, args=values, keywords=keywords):
            pairs = [(name, value) for value in values] + [(k.arg, k.value) for k in keywords]
        case ast.Dict(keys=names, values=values):
            pairs = zip(names, values, strict=True)
    spelled = [(ast.unparse(n) if isinstance(n, ast.AST) else str(n), v) for n, v in pairs]
    return [value for name, value in spelled if re.search(r"(?i)(\b|_)seeds?'?$", name)]


def _config(content: bytes | str) -> str:
    """Hydra's own node says which trials a sweep has, and not what one of them does."""
    values = yaml.safe_load(content)
    if isinstance(values, dict):
        values.pop("hydra", None)
    return yaml.safe_dump(_by_value(values), sort_keys=True)


def _by_value(value: Any) -> Any:
    """1e-3 is 0.001, and 1.0 is 1."""
    if isinstance(value, dict):
        return {key: _by_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_by_value(item) for item in value]
    value = with_exponent_read(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value
