"""When two spellings count as the same column name, or as the same category."""

import re
import unicodedata

PLAIN_MARKS = str.maketrans("‘’“”–—", "''\"\"--")


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip().strip("\u200b\ufeff")


def name_key(name: str) -> str:
    """Column names match whatever their letter case, and whether a space or _ parts the words."""
    return re.sub(r"[\s_]+", "_", tidy(name).casefold())


def word_key(word: str) -> str:
    """Categories match whatever their letter case, spaces, shape of quotes or final full stop."""
    word = " ".join(unicodedata.normalize("NFKC", word).translate(PLAIN_MARKS).split())
    word = word.rstrip(".") or word
    return word.casefold() if len(word) > 1 else word  # single letters may differ by case alone
