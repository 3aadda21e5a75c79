"""The text in a file: all of it, or a field of each of its records."""

import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pyarrow import parquet

from truestep.data import encodings, records
from truestep.data.source import refuse_if_too_large, unpacked_size
from truestep.data.spec import DataSpec
from truestep.errors import listed
from truestep.storage.migrate import ReadingRules

BYTES_PER_CHARACTER = 12  # while a text is being turned into ids
BLOCK = 2**16  # characters
END_OF_DOCUMENT = "\n\n"  # after each record, unless a tokenizer has a token for that


@dataclass(frozen=True)
class TextFiles:
    """How a run reads text from its files."""

    field: str | None
    encoding_of: Callable[[Path], str]
    rules: ReadingRules

    @classmethod
    def like_training(cls, spec: DataSpec) -> "TextFiles":
        """Return the reader of a file that a trained model is to score or continue."""
        return cls(
            spec.encoding.get("field"), partial(encodings.new_file_encoding, spec), spec.rules
        )

    def has_records(self, path: Path) -> bool:
        is_json = records.is_named_json(path) and self.rules.reads_json_lines
        return (
            is_json
            or records.is_parquet(path)
            or (bool(self.field) and self._starts_an_object(path))
        )

    def _starts_an_object(self, path: Path) -> bool:
        with encodings.open_text(path, self.encoding_of(path)) as file:
            return file.read(100).lstrip("\ufeff \n").startswith("{")

    def documents(self, path: Path) -> Iterator[str]:
        return map(plain_text, records.texts_in(path, self.field, self.encoding_of))

    def whole(self, path: Path) -> str:
        if self.has_records(path):
            return "".join(document + END_OF_DOCUMENT for document in self.documents(path))
        text = encodings.decode_file(path, self.encoding_of(path))
        encodings.refuse_nul(text, path)
        return plain_text(text)

    def blocks(self, path: Path) -> Iterator[str]:
        """Yield a plain file's text a little at a time. It still needs `plain_text`."""
        with encodings.open_text(path, self.encoding_of(path)) as file:
            block, lines = file.read(BLOCK).removeprefix("\ufeff"), 0
            while block:
                encodings.refuse_nul(block, path, lines)
                lines += block.count("\n")
                yield block
                block = file.read(BLOCK)


def plain_text(text: str) -> str:
    """Normalise line ends and accented letters, whichever system wrote them."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def refuse_too_much_text(paths: list[Path]) -> None:
    fix = "Name a tokenizer in data.tokenizer, whose ids stay on the disk."
    size = sum(map(_size_of_content, paths))
    refuse_if_too_large(size * BYTES_PER_CHARACTER, f"The text {listed(paths, 2)}", fix)


def _size_of_content(path: Path) -> float:
    if not records.is_parquet(path):
        return unpacked_size(path)
    with records.reading_parquet(path):
        about = parquet.read_metadata(path)
        return sum(about.row_group(n).total_byte_size for n in range(about.num_row_groups))
