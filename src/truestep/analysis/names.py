"""Short names for keys, values and settings, as tables and figures show them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from truestep.analysis.differences import shown_key
from truestep.utils.keys import show


def short_keys(keys: Iterable[str]) -> dict[str, str]:
    """Return each key's last part, or as many parts as tell it from the others."""
    parts = {key: shown_key(key).split(".") for key in keys}
    endings = Counter(tuple(own[start:]) for own in parts.values() for start in range(len(own)))
    names = {}
    for key, own in parts.items():
        fewest = 2 if own[-1] in ("_target_", "name", "path") else 1
        counts = (n for n in range(fewest, len(own)) if endings[tuple(own[-n:])] == 1)
        names[key] = ".".join(own[-next(counts, len(own)) :])
    return names


class Names:
    """The shortest names that still tell these settings' keys and values apart."""

    def __init__(self, keys: Sequence[str], settings: Iterable[Mapping[str, Any]]) -> None:
        self.keys = short_keys(keys)
        self._values: dict[tuple[str, str], str] = {}
        settings = list(settings)
        for key in (key for key in keys if key.endswith(("_target_", "path", "init_from"))):
            texts = {show(values[key]) for values in settings}
            ends = {text: _last_part(text, key) for text in texts}
            if len(set(ends.values())) == len(texts):
                self._values |= {(key, text): end for text, end in ends.items()}

    def value(self, key: str, value: Any) -> str:
        return self._values.get((key, show(value)), show(value))

    def label(self, values: Mapping[str, Any]) -> str:
        return " ".join(f"{self.keys[key]}={self.value(key, one)}" for key, one in values.items())


def _last_part(text: str, key: str) -> str:
    return text.rstrip("/").rpartition("." if key.endswith("_target_") else "/")[2]
