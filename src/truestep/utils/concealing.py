"""Keeping secrets out of all that truestep writes or prints.

As a secret arrives, a reference takes its place: `${oc.env:NAME}` if it came from a variable, and
`${secret:KEY}` if it was typed. Configs hold only references, and only the user's code gets values.
"""

import hashlib
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from truestep.errors import UsageError
from truestep.utils.keys import key_of, map_leaves

# Hydra's sweeper puts a backslash before each brace and colon.
REFERENCE = re.compile(r"\$\\?\{(oc\.env|secret)\\?:([\w.-]+)\\?\}")
INTERPOLATION = re.compile(r"\$\\?\{")
MASK = "***"
PASSWORD = re.compile(r"(password|passwd|passphrase|secret|apikey|authorization)$|_(pwd|auth)$")
OF_A_SERVICE = r"api|access|auth|secret|private|license|subscription|account|bearer|db|hf|hub|wandb"
OF_A_MODEL = (
    r"pad|padding|cls|class|sep|bos|eos|sos|eot|eod|unk|unknown|mask|start|end|stop|special|first"
    r"|last|next|blank|null|image|video|audio|prefix|suffix|sentinel|placeholder|register|per"
)
SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")
NO_TEXT = re.compile(r"null|true|false|~|\?\?\?|[\[{|>].*", re.IGNORECASE)
URL_PASSWORD = re.compile(r"(?<=://)((?:[^\s/:@{]|\{[^}]*\})*:)([^\s/]+)(?=@)")
QUOTED = r"'(?:[^'\\]|\\.)*'|\"(?:[^\"\\]|\\.)*\""
# A name and its value in YAML or in a dict, but not in a reference.
ASSIGNMENT = re.compile(
    rf"(?<![\w-])(?<!\$\{{)(?<!\$\\\{{)([\w-]+)(=|: *)({QUOTED}|[^\s,\]}}&'\"{{\[]+)"
)

_references: dict[str, str] = {}  # by secret
_typed: dict[str, str] = {}  # secrets, by the name in their reference


def is_secret(name: str, value: Any) -> bool:
    """Tell from the name of a key or a variable whether its value is a secret."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name.rpartition(".")[2])
    name = "_".join(words).lower()
    if PASSWORD.search(name):
        return (isinstance(value, str) and bool(value)) or (type(value) is int and "pass" in name)
    if not isinstance(value, str) or SPECIAL_TOKEN.fullmatch(value) or len(value) < 5:
        return False
    if re.search(rf"(^|_)({OF_A_SERVICE})_(key|token|pass)$|^token$", name):
        return True
    is_of_a_model = re.search(rf"(^|_)({OF_A_MODEL})_token$", name)
    return name.endswith("_token") and not is_of_a_model and len(value) >= 8


def _refer_to_typed(key: str, secret: str, *, is_swept: bool = False) -> str:
    """Keep a typed secret for this command, and return its reference."""
    if _references.get(secret, "").startswith("${secret:") and not is_swept:
        return _references[secret]
    name = re.sub(r"[^\w.]", "_", key)
    if is_swept:  # its trials must be known again, so a few bits of a slow digest name it
        name += (
            "." + hashlib.scrypt(secret.encode(), salt=key.encode(), n=2**14, r=8, p=1).hex()[:6]
        )
    elif name in _typed:
        name += f".{len(_typed)}"
    keep({name: secret})
    return _references[secret]


def keep(typed: Mapping[str, str]) -> None:
    _typed.update(typed)
    _references.update({secret: f"${{secret:{name}}}" for name, secret in typed.items()})


def forget() -> None:
    _typed.clear()
    _references.clear()


def typed_in(value: Any) -> dict[str, str]:
    """Return the typed secrets that a config refers to, as far as this command has them."""
    names = [name for kind, name in REFERENCE.findall(str(value)) if kind == "secret"]
    return {name: _typed[name] for name in names if name in _typed}


def conceal(value: Any, key: str = "") -> Any:
    """Replace the secrets in a config by references. A text with an interpolation stays."""
    if isinstance(value, dict):
        return {name: conceal(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list):
        return [conceal(item, key) for item in value]
    if isinstance(value, str) and INTERPOLATION.search(value):
        return _conceal_in_urls(value, key)
    if is_secret(key, value):
        return _refer_to_typed(key, str(value))
    return _conceal_in_urls(value, key) if isinstance(value, str) else value


def _conceal_in_urls(text: str, key: str) -> str:
    def conceal_password(found: re.Match[str]) -> str:
        is_plain = not INTERPOLATION.search(found[2])
        return found[1] + _refer_to_typed(key, found[2]) if is_plain else found[0]

    def conceal_parameter(found: re.Match[str]) -> str:
        is_plain = not INTERPOLATION.search(found[2]) and is_secret(found[1], found[2])
        return f"{found[1]}={_refer_to_typed(key, found[2])}" if is_plain else found[0]

    if "://" not in text:
        return text
    text = URL_PASSWORD.sub(conceal_password, text)
    return re.sub(r"(?<=[?&])(\w+)=([^&\s'\"]+)", conceal_parameter, text)


def conceal_resolved(key: str, written: str, resolved: Any) -> Any:
    """Put references back into the result of an interpolation, where it has read a secret."""
    if not isinstance(resolved, str):
        return resolved
    passwords = [password for _, password in URL_PASSWORD.findall(resolved)]
    for kind, name in re.findall(r"\$\{(oc\.env|secret):\s*([\w.-]+)", written):
        value = _typed.get(name) if kind == "secret" else os.environ.get(name)
        if not value or value not in resolved:
            continue
        is_named_so = kind == "secret" or is_secret(name, value) or is_secret(key, resolved)
        if is_named_so or any(password in value for password in passwords):
            _references[value] = f"${{{kind}:{name}}}"
            resolved = resolved.replace(value, _references[value])
    return hide(resolved)


def conceal_text(text: str, key: str = "") -> str:
    """Conceal what stands after a secret's name, in YAML or in a dict that an override gives."""

    def conceal_value(found: re.Match[str]) -> str:
        name, sign, value = found.groups()
        if NO_TEXT.fullmatch(value) or "$" in value[:2] or not is_secret(name, _unquoted(value)):
            return found[0]
        return f"{name}{sign}'{_refer_to_typed(f'{key}.{name}'.lstrip('.'), _unquoted(value))}'"

    return ASSIGNMENT.sub(conceal_value, _conceal_in_urls(text, key or "url"))


def conceal_file(text: str, key: str) -> str:
    """Conceal a YAML file, with references that don't depend on this command's other secrets."""
    typed, references = dict(_typed), dict(_references)
    forget()
    text = conceal_text(text, key)
    forget()
    _typed.update(typed)
    _references.update(references)
    return text


def conceal_variable(name: str, value: str) -> str:
    """Return a reference to an environment variable if it holds a secret, and else its value."""
    if is_secret(name, value) or URL_PASSWORD.search(value):
        _references[value] = f"${{oc.env:{name}}}"
        return _references[value]
    return value


def conceal_override(override: str) -> str:
    """Conceal an override's value, or each one of a sweep."""
    start, equals, text = override.partition("=")
    key = key_of(override)
    if INTERPOLATION.search(text) or not is_secret(key, "a long enough text"):
        return start + equals + conceal_text(text, key)
    inner = found[1] if (found := re.fullmatch(r"choice\((.*)\)", text)) else text
    items = re.findall(rf"{QUOTED}|(?:[^,\\]|\\.)+", inner)
    secrets = [not NO_TEXT.fullmatch(one) and is_secret(key, _unquoted(one)) for one in items]
    if not any(secrets) or NO_TEXT.fullmatch(text):
        return start + equals + conceal_text(text, key)
    values = [
        _refer_to_typed(key, _unquoted(item), is_swept=len(items) > 1) if secret else item
        for item, secret in zip(items, secrets, strict=True)
    ]
    return start + equals + ",".join(values)


def conceal_command(command: str) -> str:
    with suppress(ValueError):  # its quotes don't match
        words = shlex.split(command)
        if (concealed := list(map(conceal_override, words))) != words:
            return shlex.join(concealed)
    return hide(command)


def _unquoted(text: str) -> str:
    if re.fullmatch(QUOTED, text):
        return text[1:-1].replace(f"\\{text[0]}", text[0])
    return re.sub(r"\\([\\()\[\]{}:=, ])", r"\1", text)


def hide(text: str) -> str:
    """Replace the known secrets in any text, except those that may be words or folders."""
    for secret in sorted(_references, key=len, reverse=True):
        if len(secret) >= (9 if secret.isalpha() else 6) and secret not in str(Path.cwd()):
            text = text.replace(secret, _references[secret])
    return text


def masked(value: Any) -> Any:
    """Make all references alike, since a secret is no part of an experiment."""
    return map_leaves(lambda v: REFERENCE.sub(MASK, v) if isinstance(v, str) else v, value)


def holds_only_a_secret(key: str, value: Any) -> bool:
    """Tell whether a key holds a reference, or has a secret's name and holds nothing."""
    return masked(value) == MASK or (value is None and is_secret(key, "a long enough text"))


def reveal(value: Any) -> Any:
    """Replace each reference by its secret, for the user's code. Raise if one isn't at hand."""

    def revealed(text: Any) -> Any:
        is_text = isinstance(text, str)
        return REFERENCE.sub(lambda found: look_up(*found.groups()), text) if is_text else text

    return map_leaves(revealed, value)


def key_of_typed(name: str) -> str:
    """Return the config key in the name of a typed secret."""
    return re.sub(r"\.(\d+|[0-9a-f]{6})$", "", name)


def look_up(kind: str, name: str) -> str:
    if kind == "secret" and name in _typed:
        return _typed[name]
    key = key_of_typed(name)
    variable = name if kind == "oc.env" else f"TRUESTEP_{key.replace('.', '_').upper()}"
    if variable in os.environ:
        _references[os.environ[variable]] = f"${{{kind}:{name}}}"
        return os.environ[variable]
    if kind == "oc.env":
        raise UsageError(f"The config takes a secret from the variable {name}, which is not set.")
    raise UsageError(
        f"{key} was typed as a secret, and so was not saved. To train, give it as "
        f"'+{key}=${{oc.env:NAME}}', with the secret in the variable NAME. Any command also "
        f"takes it from the variable {variable}."
    )
